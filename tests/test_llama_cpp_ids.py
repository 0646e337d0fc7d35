"""A real llama.cpp against our ids, or a refusal."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest

import iptx_jax
from iptx_jax.cli import main
from iptx_jax.hub import model_folder
from iptx_jax.tokenizer import llama_cpp as rules
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.tokenizer.splitting import split_step
from tests import builders, prose

CODE = Path(json.decoder.__file__).read_text()
AWKWARD = [*"aZé'sS09٣ ~$.,-\t\r\n\u00a0\u200d\u3000筹😀कािั่ก", "e\u0301", "'ll", "  ", "\n\n", "12345", " việc"]


def texts(seed=1):
    draw = random.Random(seed)
    written = [text for language in ("hi", "th", "vi", "en") for text in prose.documents(language, 20, seed)]
    return [*written, CODE, "  indented", *("".join(draw.choices(AWKWARD, k=12)) for _ in range(300))]


def assert_same_ids(llama_cpp, folder, texts, tmp_path):
    """One call for all texts: a special token between them makes llama.cpp start afresh."""
    tokenizer, file = Tokenizer(folder), iptx_jax.export_gguf(folder, tmp_path / "vocabulary.gguf")
    command = [llama_cpp / "llama-tokenize", "-m", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
    joined = tokenizer.decode([tokenizer.end_id]).join([*texts, ""])
    theirs = json.loads(subprocess.run(command, input=joined.encode(), capture_output=True, check=True).stdout)
    start = 0 if tokenizer.added_start is None else 1
    assert theirs[:start] == [tokenizer.added_start][:start]
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert theirs[start : start + len(ids) + 1] == [*ids, tokenizer.end_id], text
        start += len(ids) + 1


def base_folder(request, name):
    return model_folder(builders.SMOLLM2) if name == "smollm2" else request.getfixturevalue(name)


@pytest.mark.parametrize("base", ["smollm2", "llama3", "mistral"])
def test_e5_real_tokenizers_extended_for_llama_cpp(request, llama_cpp, corpus, tmp_path, base):
    data, out = {name: corpus[name] for name in ("hi", "th", "vi")}, tmp_path / "out"
    expansion = iptx_jax.extend(
        base_folder(request, base), out, data, {"en": corpus["en"]}, new_tokens=2000, runtime="llama.cpp"
    )
    assert expansion.runtimes == {"transformers": None, "llama.cpp": None}
    assert expansion.split == ("keep" if base == "mistral" else "marks")
    assert expansion.sources["hi"].tokens_before > 1.5 * expansion.sources["hi"].tokens_after
    assert base == "mistral" or any("of the lines of en get other ids" in note for note in expansion.notes)
    assert_same_ids(llama_cpp, out, texts(), tmp_path)
    if base == "llama3":  # Only whole-word lookup reaches it in the base.
        assert Tokenizer(out).encode([" việc"]) == Tokenizer(request.getfixturevalue(base)).encode([" việc"])


@pytest.mark.parametrize("base", ["smollm2", "llama3", "mistral"])
def test_e5_every_line_of_real_news(request, real_data, llama_cpp, tmp_path, base):
    data = {name: real_data / f"corpus/{name}.jsonl.gz" for name in ("hi", "th", "vi", "en")}
    keep = {"en": data.pop("en")}
    iptx_jax.extend(base_folder(request, base), tmp_path / "out", data, keep, new_tokens=32768, runtime="llama.cpp")
    lines = [line for name in data | keep for line in (real_data / f"parallel/{name}.txt").read_text().splitlines()]
    code = [path.read_text() for path in Path(json.__file__).parent.parent.glob("[a-c]*.py")]
    assert_same_ids(llama_cpp, tmp_path / "out", lines + code, tmp_path)


@pytest.mark.parametrize(("cuts", "name"), rules._RULES.items(), ids=rules._RULES.values())
def test_each_named_rule_is_what_llama_cpp_does(llama_cpp, corpus, tmp_path, cuts, name):
    content = builders.small_tokenizer_json(3000)
    steps = [*map(split_step, cuts[0]), content["pre_tokenizer"] | {"use_regex": False}]
    content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    content["model"] |= {"ignore_merges": cuts[1], "vocab": content["model"]["vocab"] | {"Ġindented": 2999}}
    content["added_tokens"][0]["id"] = 3000
    # Merges learned on such text make a wrong cut show in the ids.
    data = {"mixed": prose.write_jsonl(tmp_path / "mixed.jsonl", texts(2) * 2)}
    iptx_jax.extend(
        builders.write_tokenizer(tmp_path / "base", content), tmp_path / "out", data, new_tokens=1500, split="keep"
    )
    assert_same_ids(llama_cpp, tmp_path / "out", texts(), tmp_path)
    assert gguf.GGUFReader(tmp_path / "vocabulary.gguf").fields["tokenizer.ggml.pre"].contents() == name


def test_scores_reproduce_terms_phrases_and_pruning(llama_cpp, mistral, corpus, tmp_path):
    (tmp_path / "terms.txt").write_text("Zorvex\nheart attack\nこんにちは\n", encoding="utf-8")
    options = {"terms": str(tmp_path / "terms.txt"), "split": "phrases", "prune": True, "new_tokens": 600}
    iptx_jax.extend(mistral, tmp_path / "out", {"vi": corpus["vi"]}, runtime="llama.cpp", **options)
    assert_same_ids(llama_cpp, tmp_path / "out", [*texts(), "Zorvex, a heart attack こんにちは"], tmp_path)


def test_e5_our_own_marks_rule_is_refused_with_the_cure(small_tokenizer, corpus, tmp_path, capsys):
    extend = f"extend --model {small_tokenizer} --data {corpus['hi']} --new-tokens 50 --out {tmp_path}/out".split()
    export = f"export {tmp_path}/out --gguf {tmp_path}/out.gguf --inexact".split()
    assert main(extend) == 0
    assert "Reproduced exactly by transformers. Not by llama.cpp" in capsys.readouterr().out
    assert main(export) == 1
    assert "no such split rule; make it with --runtime llama.cpp" in capsys.readouterr().err
    assert not list(tmp_path.glob("*gguf*"))
    assert main([*extend, "--runtime", "llama.cpp", "--split", "phrases"]) == 1
    assert main([*extend, "--runtime", "llama.cpp"]) == main(export) == 0
    assert "Reproduced exactly by transformers and llama.cpp." in capsys.readouterr().out


def test_e5_a_normaliser_is_refused_accepted_or_dropped_aloud(llama_cpp, corpus, tmp_path):
    base = builders.write_tokenizer(
        tmp_path / "base", builders.small_tokenizer_json() | {"normalizer": {"type": "NFC"}}
    )
    with pytest.raises(iptx_jax.UserError, match=r"not NFC; make it with --runtime llama\.cpp, or accept"):
        iptx_jax.export_gguf(base, tmp_path / "base.gguf")
    assert iptx_jax.export_gguf(base, tmp_path / "base.gguf", inexact=True).exists()
    expansion = iptx_jax.extend(base, tmp_path / "out", {"vi": corpus["vi"]}, new_tokens=50, runtime="llama.cpp")
    assert any("not NFC" in note for note in expansion.notes)
    assert_same_ids(llama_cpp, tmp_path / "out", texts(), tmp_path)


def test_e5_a_token_that_only_scores_would_make_is_refused(mistral, tmp_path):
    content = builders.read(mistral / "tokenizer.json")
    content["model"]["vocab"]["▁the▁the"] = len(content["model"]["vocab"])
    builders.write(shutil.copytree(mistral, tmp_path / "base") / "tokenizer.json", content)
    with pytest.raises(iptx_jax.UserError, match="▁the▁the"):
        iptx_jax.export_gguf(tmp_path / "base", tmp_path / "out.gguf", inexact=True)


def test_transformers_follows_a_tokenizer_made_for_llama_cpp(transformers, mistral, small_tokenizer, corpus, tmp_path):
    for index, base in enumerate([mistral, small_tokenizer]):
        out = tmp_path / str(index)
        iptx_jax.extend(base, out, {"hi": corpus["hi"]}, new_tokens=200, runtime="llama.cpp")
        assert transformers.AutoTokenizer.from_pretrained(out)(texts()).input_ids == Tokenizer(out).encode(
            texts(), True
        )
