"""`run` and `eval` end to end, on a tiny model."""

import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import iptx_jax
from iptx_jax.adapt.cache import BOUNDARY
from iptx_jax.adapt.stopping import judge
from iptx_jax.cli import main
from iptx_jax.corpus.sources import Source
from iptx_jax.settings import PLAIN_STAGE, Stage
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose
from tests.builders import only
from tests.test_families import our_logits, their_logits


def test_a_run_scores_four_points_and_each_stage_helps(finished_run):
    results = builders.read(finished_run / "results.json")
    scores = results["sources"]["hi"]["bits_per_byte"]
    assert scores["base"] > scores["swap"] > scores["stage1"] > scores["stage2"]
    assert results["sources"]["hi"]["times_fewer_tokens"] > 2
    assert results["sources"]["en"]["times_fewer_tokens"] == 1
    assert builders.read(finished_run / "config.json")["stage1"]["steps"] == 6
    records = builders.metrics(finished_run)
    assert [(each["stage"], each["step"]) for each in records] == [
        (s, n) for s in ("stage1", "stage2") for n in range(1, 7)
    ]
    assert all(each["tokens_per_second"] > 0 and each["mfu"] > 0 for each in records)
    assert b"gradient_norm" in only(finished_run, "steps/stage2-*/events.out.tfevents.*").read_bytes()


def test_r10_the_mixture_is_in_shares_of_tokens_and_is_reported(tiny_config, corpus, tmp_path):
    long_documents = prose.write_jsonl(tmp_path / "th.jsonl", [text * 9 for text in prose.documents("th", 30)])
    config = tiny_config(
        data={"hi": str(corpus["hi"]), "th": str(long_documents)},
        weights={"th": 3},
        stage1={"steps": None, "passes": 0.5, "keep_share": 0.2},
        stage2={"steps": None, "tokens": 1000},
    )
    stages = iptx_jax.run(tmp_path / "run", config)["stages"]
    sizes = {name: only(tmp_path, f"run/steps/tokens-*/{name}/*.bin").stat().st_size / 4 for name in ("hi", "th", "en")}
    assert stages["stage1"]["shares"] == pytest.approx({"hi": 0.2, "th": 0.6, "en": 0.2}, abs=0.01)
    seen = {name: passes * sizes[name] for name, passes in stages["stage1"]["passes"].items()}
    assert sum(seen.values()) == pytest.approx(stages["stage1"]["steps"] * 4 * 32)
    assert seen["hi"] + seen["th"] == pytest.approx(0.5 * (sizes["hi"] + sizes["th"]), rel=0.03)
    assert stages["stage2"]["steps"] == math.ceil(1000 / (4 * 32))


def test_r8_t13_the_cache_holds_every_training_document_as_text_and_no_held_out_one(tiny_config, tmp_path):
    texts = [f"{text} {builders.END}" for text in prose.documents("hi", 60)]
    data, given = prose.write_jsonl(tmp_path / "hi.jsonl", texts * 2), prose.documents("en")[:5]
    held_out = {"en": str(prose.write_jsonl(tmp_path / "en.jsonl", given))}
    iptx_jax.run(tmp_path / "run", tiny_config(data={"hi": str(data)}, held_out=held_out, stage2={"steps": 0}))
    evaluation = builders.read(only(tmp_path, "run/steps/held-out-*/texts.json"))["evaluation"]
    assert (len(evaluation["hi"]), set(evaluation["en"])) == (6, set(given))
    tokenizer = Tokenizer(tmp_path / "run/model")
    for name, documents in {"hi": texts * 2, "en": prose.documents("en")}.items():
        ids = np.fromfile(only(tmp_path, f"run/steps/tokens-*/{name}/*.bin"), "<i4")
        cached = [tokenizer.decode(each[1:].tolist()) for each in np.split(ids, np.flatnonzero(ids == BOUNDARY)[1:])]
        assert cached == [text for text in documents if text not in evaluation[name]]
        assert tokenizer.end_id not in ids


def test_r8_a_uniform_model_scores_log_v_bits_a_token_over_the_same_bytes(tiny_model, finished_run, tmp_path):
    texts = ["क", " ".join(prose.documents("hi", 30, seed=1))]  # The second spans several windows.
    data = {"hi": prose.write_jsonl(tmp_path / "hi.jsonl", texts)}
    for rows, folder in {1000: tiny_model, 1100: finished_run / "model"}.items():
        uniform = shutil.copytree(folder, tmp_path / str(rows))
        save_file(
            {name: 0 * tensor for name, tensor in builders.tensors(folder).items()}, uniform / "model.safetensors"
        )
        score = iptx_jax.score([uniform], data)[str(uniform)]["sources"]["hi"]
        tokens, size = sum(map(len, Tokenizer(folder).encode(texts))), len("".join(texts).encode())
        assert (score["tokens"], score["bytes"]) == (tokens, size)
        assert score["bits_per_byte"] == pytest.approx(tokens * math.log2(rows) / size, rel=1e-5)


def test_eval_agrees_with_transformers(transformers, finished_run, tmp_path, capsys):
    import torch

    folder, texts = finished_run / "model", prose.documents("hi", 6, seed=1)
    assert main(["eval", str(folder), "--data", f"hi={prose.write_jsonl(tmp_path / 'hi.jsonl', texts)}", "--json"]) == 0
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    rows = [torch.tensor([[999, *ids]]) for ids in tokenizer(texts).input_ids]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    expected = nats / math.log(2) / len("".join(texts).encode())
    assert json.loads(capsys.readouterr().out)[str(folder)]["sources"]["hi"]["bits_per_byte"] == pytest.approx(
        expected, rel=1e-5
    )


def test_eval_samples_a_large_source_alike_for_every_model(tiny_model, finished_run, corpus):
    scores = iptx_jax.score([tiny_model, finished_run / "model"], {"hi": corpus["hi"]}, max_bytes=2000)
    base, expanded = (each["sources"]["hi"] for each in scores.values())
    assert 2000 <= base["bytes"] == expanded["bytes"] < 3000


def test_e1_e2_e3_a_chat_models_export_works_in_transformers(transformers, tiny_config, tmp_path):
    import torch

    base, out = tmp_path / "base", tmp_path / "run/model"
    builders.write_reference_model(base, "llama-untied", vocab_size=1002, eos_token_id=[999, 1001])
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"})
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    tokenizer.save_pretrained(base)
    for stale in ("vocab.json", "merges.txt", "tokenizer.model"):
        (base / stale).write_text("")
    files = {path: path.read_bytes() for path in base.iterdir()}
    results = iptx_jax.run(tmp_path / "run", tiny_config(model=str(base), export_dtype="bfloat16"))
    assert {path: path.read_bytes() for path in base.iterdir()} == files
    assert not {"vocab.json", "merges.txt", "tokenizer.model"} & {path.name for path in out.iterdir()}

    exported, model = (
        transformers.AutoTokenizer.from_pretrained(out),
        transformers.AutoModelForCausalLM.from_pretrained(out),
    )
    texts = prose.documents("hi", 3, seed=1)
    assert exported(texts).input_ids == Tokenizer(out).encode(texts)
    ids = np.array(exported(texts[:1]).input_ids)
    np.testing.assert_allclose(our_logits(out, ids), their_logits(transformers, out, ids), atol=1e-4)
    assert (model.dtype, model.config.tie_word_embeddings) == (torch.bfloat16, False)
    assert model.config.architectures == ["LlamaForCausalLM"]
    held_out = builders.read(only(tmp_path, "run/steps/held-out-*/texts.json"))["evaluation"]["hi"]
    again = iptx_jax.score([out], {"hi": prose.write_jsonl(tmp_path / "hi.jsonl", held_out)}, max_bytes=1500)[str(out)]
    assert results["sources"]["hi"]["bits_per_byte"]["stage2"] == pytest.approx(
        again["sources"]["hi"]["bits_per_byte"], rel=1e-6
    )

    chat = [{"role": "user", "content": "hello"}]
    prompt = exported.apply_chat_template(chat, return_tensors="pt")
    assert prompt.input_ids[0].tolist() == tokenizer.apply_chat_template(chat).input_ids
    assert model.generation_config.eos_token_id == [999, 1001]
    for end in (999, 1001):
        reply = model.generate(**prompt, max_new_tokens=9, sequence_bias=[[[end], 100.0]])
        assert reply[0, prompt.input_ids.shape[1] :].tolist() == [end]


def test_an_expanded_model_expands_again(tiny_config, finished_run, corpus, tmp_path):
    config = tiny_config(model=str(finished_run / "model"), data={"th": str(corpus["th"])}, stage2={"steps": 0})
    assert (
        iptx_jax.run(tmp_path, config)["size"]
        == len(builders.tensors(tmp_path / "model")["model.embed_tokens.weight"])
        == 1200
    )


def test_training_from_a_random_start_needs_no_weights_and_no_new_tokens(tiny_config, tmp_path):
    base = builders.write_tokenizer(tmp_path / "base")
    builders.write(base / "config.json", builders.CONFIGS["lfm2"])
    config = tiny_config(
        model=str(base), random_start=True, tokenizer={"new_tokens": 0}, stage2={"learning_rate": 0.02}
    )
    scores = iptx_jax.run(tmp_path / "run", config)["sources"]["hi"]["bits_per_byte"]
    assert scores["stage1"] is None
    assert scores["stage2"] < 0.8 * scores["base"]


def test_early_stopping_keeps_the_best_step(tiny_config, tmp_path):
    stage = {"steps": 50, "learning_rate": 0.03, "keep_share": 0, "validate_every": 1, "patience": 2, "warmup": 0.2}
    config = tiny_config(stage1={"steps": 0}, stage2=stage | PLAIN_STAGE | {"keep_tolerance": 0.005})
    config["init"] = {"calibrate": False}  # A random model then has something left to learn.
    summary = iptx_jax.run(tmp_path, config)["stages"]["stage2"]
    assert summary["stopped_because"] == "en was more than 0.5% worse"
    assert 0 < summary["kept_step"] == summary["steps"] - 2
    texts = builders.read(only(tmp_path, "steps/held-out-*/texts.json"))
    assert not set(texts["validation"]["hi"]) & set(texts["evaluation"]["hi"])
    logged = {each["step"]: each["validation"] for each in builders.metrics(tmp_path) if "validation" in each}
    data = {"hi": prose.write_jsonl(tmp_path / "hi.jsonl", texts["validation"]["hi"])}
    (scores,) = iptx_jax.score([tmp_path / "model"], data, max_bytes=1500).values()
    assert scores["sources"]["hi"]["bits_per_byte"] == pytest.approx(logged[summary["kept_step"]]["hi"], rel=1e-5)


def test_early_stopping_waits_for_its_patience_when_the_target_stalls():
    records = [{"step": step, "validation": {"hi": score}} for step, score in enumerate([3, 2, 2.5, 1, 1.1, 1.2])]
    stage, sources = Stage("all", 0.1, 1, patience=2), [Source("hi", "")]
    assert judge(records[:5], stage, sources) == (3, None)
    assert judge(records, stage, sources) == (3, "the targets stopped improving")


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral", "lfm2"])
def test_each_familys_export_tokenises_in_transformers_as_it_was_trained(transformers, tiny_config, tmp_path, family):
    config = tiny_config(
        model=str(builders.write_model(tmp_path / "base", family)), stage1={"steps": 0}, stage2={"steps": 0}
    )
    assert iptx_jax.run(tmp_path / "run", config)["split"] == ("keep" if family == "qwen2" else "marks")
    out, texts = tmp_path / "run/model", prose.documents("hi", 5, seed=1)
    if family == "qwen2":
        with pytest.raises(iptx_jax.UserError, match="use --split keep"):
            iptx_jax.run(tmp_path / "other", config | {"tokenizer": {"split": "marks"}})
    else:
        assert transformers.AutoTokenizer.from_pretrained(out)(texts).input_ids == Tokenizer(out).encode(texts)
