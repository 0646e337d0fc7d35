"""Whole models in a real llama.cpp, and `iptx speed`."""

import json

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import iptx_jax
from iptx_jax.cli import main
from iptx_jax.evaluate.engines import Programs
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders
from tests.test_families import IDS, our_logits

EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"]
PROMPT = IDS[0].tolist()
# What llama.cpp lacks is turned off, and what the export must make up for is turned on.
CHANGES = {
    "mistral": {"sliding_window": 256, "head_dim": 16},
    "qwen2": {"use_sliding_window": False, "vocab_size": 1024},
    "lfm2": {"conv_bias": False},
    "lfm2-moe": {"routed_scaling_factor": 2.0},
}


def worst_gap(llama_cpp, folder, file):
    """Between the two sides' log-probabilities of every token after the prompt."""
    request = {"prompt": PROMPT, "n_predict": 1, "n_probs": 2000, "grammar": 'root ::= "a"'}
    with Programs(llama_cpp).serve(file, *EXACT) as server:
        (reply,) = server.ask("/completion", request)["completion_probabilities"]
    theirs = [each["logprob"] for each in sorted(reply["top_logprobs"], key=lambda each: each["id"])]
    return np.abs(jax.nn.log_softmax(our_logits(folder, IDS)[0, -1, :1000]) - np.array(theirs)).max()


@pytest.mark.parametrize("family", builders.CONFIGS)
def test_e4_each_family_gives_our_logits_and_no_spare_row(llama_cpp, tmp_path, family):
    folder = builders.write_model(tmp_path / "model", family, scale=0.2, **CHANGES.get(family, {}))
    assert worst_gap(llama_cpp, folder, iptx_jax.export_gguf(folder, tmp_path / "model.gguf", "F32")) < 0.005


def test_that_comparison_notices_one_matrix_laid_out_wrongly(llama_cpp, tmp_path):
    folder = builders.write_model(tmp_path / "model", scale=0.2)
    file, weights = iptx_jax.export_gguf(folder, tmp_path / "model.gguf", "F32"), builders.tensors(folder)
    weights["model.layers.1.self_attn.q_proj.weight"] = weights["model.layers.1.self_attn.q_proj.weight"].T.copy()
    save_file(weights, folder / "model.safetensors")
    assert worst_gap(llama_cpp, folder, file) > 0.1


@pytest.mark.parametrize(("kind", "tolerance"), [("f16", 0.02), ("bf16", 0.15), ("q8_0", 0.5)])
def test_smaller_types_stay_close_and_llama_quantize_takes_them(llama_cpp, tmp_path, kind, tolerance):
    changes = {"intermediate_size": 64, "moe_intermediate_size": 32, "use_expert_bias": False}
    changes["num_experts_per_tok"] = 4  # All of them, so that rounding cannot change the choice.
    folder, file = builders.write_model(tmp_path / "model", "lfm2-moe", scale=0.2, **changes), tmp_path / "model.gguf"
    assert main(["export", str(folder), "--gguf", str(file), "--type", kind]) == 0
    assert worst_gap(llama_cpp, folder, file) < tolerance
    table = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "token_embd.weight")
    expected = gguf.quantize(
        builders.tensors(folder)["model.embed_tokens.weight"], gguf.GGMLQuantizationType[kind.upper()]
    )
    assert table.data.tobytes() == expected.tobytes()
    if kind == "f16":
        Programs(llama_cpp).quantise(file, tmp_path / "q4.gguf", "Q4_0")
        assert worst_gap(llama_cpp, folder, tmp_path / "q4.gguf") < 3


def test_what_llama_cpp_would_compute_differently_is_refused_or_bounded(tiny_model, tmp_path):
    out = tmp_path / "out.gguf"
    with pytest.raises(iptx_jax.UserError, match="no conv_bias"):
        iptx_jax.export_gguf(builders.write_model(tmp_path / "lfm2", "lfm2"), out)
    with pytest.raises(iptx_jax.UserError, match="out of the range of F16; use --type BF16"):
        iptx_jax.export_gguf(builders.write_model(tmp_path / "large", scale=1e6), out)
    with pytest.raises(iptx_jax.UserError, match="never written to"):
        iptx_jax.export_gguf(tiny_model, tiny_model / "out.gguf")
    with pytest.raises(iptx_jax.UserError, match=r"ends in \.gguf"):
        iptx_jax.export_gguf(tiny_model, tmp_path / "notes.txt")
    assert not list(tmp_path.glob("*gguf*"))
    iptx_jax.export_gguf(builders.write_model(tmp_path / "mistral", "mistral"), out)
    assert gguf.GGUFReader(out).fields["llama.context_length"].contents() == 5


@pytest.fixture(scope="module")
def expanded_chat_model(tiny_config, chat_model, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("chat-run")
    config = tiny_config(model=str(chat_model), tokenizer={"runtime": "llama.cpp"}, stage2={"steps": 0})
    iptx_jax.run(workdir, config)
    return workdir / "model"


def test_e3_e5_llama_server_renders_a_chat_as_we_do_and_stops_at_both_end_tokens(
    llama_cpp, expanded_chat_model, tmp_path
):
    file = iptx_jax.export_gguf(expanded_chat_model, tmp_path / "model.gguf")
    fields = gguf.GGUFReader(file).fields
    types = fields["tokenizer.ggml.token_type"].contents()
    assert (set(types[999:1002]), set(types[1002:])) == ({gguf.TokenType.CONTROL}, {gguf.TokenType.NORMAL})
    assert fields["general.description"].contents() == (expanded_chat_model / "README.md").read_text()
    messages = [{"role": "user", "content": "काम करो"}]
    with Programs(llama_cpp).serve(file, *EXACT) as server:
        prompt = server.ask("/apply-template", {"messages": messages})["prompt"]
        ids = server.ask("/tokenize", {"content": prompt, "add_special": True})["tokens"]
        assert ids == iptx_jax.generate(expanded_chat_model, messages, 1).prompt_ids
        for end in (999, 1001):
            reply = server.ask(
                "/v1/chat/completions", {"messages": messages, "max_tokens": 9, "logit_bias": {end: 100}}
            )
            assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


def test_the_model_card_has_the_base_the_results_and_the_commands(expanded_chat_model, chat_model, finished_run):
    card, results = (
        (expanded_chat_model / "README.md").read_text(),
        builders.read(expanded_chat_model.parent / "results.json"),
    )
    scores = results["sources"]["hi"]["bits_per_byte"]
    assert f"| {scores['base']:.3f} | {scores['stage1']:.3f} |" in card
    assert "100 tokens, which take the vocabulary from 1,002 to 1,102" in card
    assert "llama-quantize" in card
    assert str(chat_model.parent) not in card
    assert "llama-quantize" not in (finished_run / "model/README.md").read_text()


@pytest.mark.parametrize("engine", ["llama-server", "llama-cpp-python"])
def test_speed_gives_the_trade_off_table(llama_cpp, chat_model, expanded_chat_model, corpus, capsys, engine):
    flags = f"speed {chat_model} {expanded_chat_model} --data {corpus['hi']} --data {corpus['en']} --tokens 200".split()
    if engine == "llama-server":
        flags += ["--llama-cpp", str(llama_cpp)]
    else:
        pytest.importorskip("llama_cpp", reason="needs llama-cpp-python, which takes minutes to compile")
    assert main([*flags, "--threads", "1", "--json"]) == 0
    speed = json.loads(capsys.readouterr().out)
    assert speed["engine"] == engine
    assert speed["instruction_sets"]
    base, expanded = speed["models"].values()
    assert expanded["embedding_and_head_bytes"] == pytest.approx(base["embedding_and_head_bytes"] * 1102 / 1002)
    texts = [json.loads(line)["text"] for line in corpus["hi"].read_text().splitlines()]
    for folder, figures in zip((chat_model, expanded_chat_model), speed["sources"]["hi"].values(), strict=True):
        characters_a_token = len("".join(texts)) / sum(map(len, Tokenizer(folder).encode(texts)))
        assert figures["reference_characters_per_second"] / figures["tokens_per_second"] == pytest.approx(
            characters_a_token
        )
        assert figures["kv_bytes_per_1000_characters"] == pytest.approx(2 * 2 * 2 * 16 * 1000 / characters_a_token)
        assert figures["own_characters_per_second"] > 0
    assert main([*flags, "--threads", "1", "--type", "q8_0"]) == 0
    assert "hi: characters/s, own output" in capsys.readouterr().out


def test_speed_without_llama_cpp_names_the_cure(tiny_model, corpus, tmp_path):
    with pytest.raises(iptx_jax.UserError, match="pip install llama-cpp-python"):
        iptx_jax.speed(tiny_model, tiny_model, {"hi": corpus["hi"]}, llama_cpp=tmp_path)
