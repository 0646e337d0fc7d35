"""The files in experiments/, and the miniature that they screen on."""

import csv
import gzip
from pathlib import Path

import pytest

import iptx_jax
from iptx_jax.cli import main
from iptx_jax.config import read_config_file
from tests import builders, prose

ROOT = Path(__file__).parent.parent
QUICK = {"stage1.steps": 2, "stage2.steps": 2, "seq_len": 32, "eval_bytes": 1500, "checks.samples": 0}


@pytest.mark.parametrize("name", ["init", "stages", "mixture", "vocab_size", "domain"])
def test_each_experiment_scales_to_the_full_size_config_by_flags(name):
    config = read_config_file(ROOT / "configs/lfm2_8b_a1b.py")
    jobs = iptx_jax.list_sweep(ROOT / f"experiments/{name}.py", config=config, seeds=[0])
    assert not any(job["error"] for job in jobs)
    assert jobs[0]["stages"]["stage1"]["tokens"] == pytest.approx(600e9, rel=1e-4)
    if name in ("stages", "domain"):
        flops = [sum(stage["flops"] for stage in job["stages"].values()) for job in jobs]
        assert flops == pytest.approx([flops[0]] * len(jobs), rel=1e-4)


@pytest.mark.exhaustive
def test_the_miniature_pretrains_and_is_timed_by_size(llama_cpp, corpus, tmp_path):
    flags = ["--config", ROOT / "configs/miniature.py", "--data", f"en={corpus['en']}", "--workdir", tmp_path / "base"]
    assert main(["run", *map(str, flags), *(f"--config.{key}={value}" for key, value in QUICK.items())]) == 0
    flags = {"model": tmp_path / "base/model", "data.hi": corpus["hi"], "tokenizer.new_tokens": 256, "stage2.steps": 0}
    file = ROOT / "experiments/vocab_size.py"
    table = iptx_jax.sweep(file, tmp_path / "sizes", flags=QUICK | flags, seeds=[0], only=["quarter"])
    figures = table["arms"]["quarter"]["figures"]
    assert figures["new_tokens"]["mean"] == 64
    assert figures["hi.characters_per_second"]["mean"] > 0


@pytest.mark.exhaustive
def test_the_domain_arms_sit_one_cloze_test_and_the_control_has_no_new_tokens(tiny_model, corpus, tmp_path):
    words = {word for text in prose.documents("vi") for word in text.split() if word.isalpha()}
    (tmp_path / "terms.txt").write_text("\n".join(sorted(words)[:60]), encoding="utf-8")
    flags = {"model": tiny_model, "data.vi": corpus["vi"], "tokenizer.terms": tmp_path / "terms.txt"}
    table = iptx_jax.sweep(ROOT / "experiments/domain.py", tmp_path / "work", flags=QUICK | flags, seeds=[0])
    assert [each["figures"]["new_tokens"]["mean"] > 0 for each in table["arms"].values()] == [True, True, False]
    assert len(list(tmp_path.glob("work/steps/cloze-*"))) == 1 + 3


@pytest.mark.exhaustive
def test_the_recovery_arms_read_as_much_and_the_baseline_is_the_plain_recipe(tiny_model, corpus, tmp_path):
    flags = {"model": tiny_model, "data.hi": corpus["hi"], "tokenizer.new_tokens": 100, "checks.cloze_items": 0}
    flags |= {"stage1.tokens": 128, "stage2.tokens": 512} | {k: v for k, v in QUICK.items() if "steps" not in k}
    iptx_jax.sweep(ROOT / "experiments/recovery.py", tmp_path, flags=flags, seeds=[0], only=["default", "report"])
    default, report = (builders.metrics(tmp_path / f"arms/{arm}-seed0") for arm in ("default", "report"))
    assert ["soft_share" in line for line in default + report] == [True] * 5 + [False] * 5
    assert [line["stage"] for line in report] == ["stage1"] * 3 + ["stage2"] * 2


@pytest.fixture
def data_folder(corpus, tmp_path):
    for part in ("corpus", "parallel"):
        (tmp_path / part).mkdir()
    for name in ("en", "hi"):
        (tmp_path / f"corpus/{name}.jsonl.gz").write_bytes(gzip.compress(corpus[name].read_bytes()))
        (tmp_path / f"parallel/{name}.txt").write_text("\n".join(prose.documents(name, seed=1)), encoding="utf-8")
    return tmp_path


def test_compression_counts_each_language_by_size_and_rule(small_tokenizer, data_folder, tmp_path):
    flags = ["--model", small_tokenizer, "--new-tokens", "20", "300", "--out", tmp_path]
    builders.script("experiments/languages.py", data_folder, *flags)
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    saved = {(x["language"], x["split"], x["new_tokens"]): float(x["times_fewer_tokens"]) for x in rows}
    assert saved["hi", "auto", "300"] > saved["hi", "keep", "300"] > saved["hi", "keep", "20"] > 1
    assert saved["en", "auto", "300"] == 1
    assert (tmp_path / "results.png").exists()


@pytest.mark.exhaustive
def test_the_race_scores_both_recipes_on_the_same_text(data_folder):
    short = [f"--config.{key}={value}" for key, value in QUICK.items() if key != "eval_bytes"]
    model = builders.write_model(data_folder / "base", max_position_embeddings=256)
    builders.script("experiments/race.py", data_folder, "hi:1024", "--model", model, "--out", data_folder, *short)
    default, report = csv.DictReader((data_folder / "results.csv").read_text().splitlines())
    assert (default["tokens"], report["tokens"]) == ("1024", "512")
    assert float(default["held_out"]) < float(report["held_out"])
    assert len({path.read_bytes() for path in data_folder.glob("*-hi*/model/tokenizer.json")}) == 1
    assert (data_folder / "results.png").exists()


@pytest.mark.exhaustive
def test_the_growth_benchmark_times_a_command_at_two_sizes(data_folder, tiny_model):
    row = builders.script("scripts/benchmark_growth.py", data_folder, tiny_model, "eval").stdout.splitlines()[-1]
    command, usual, seconds, gigabytes, tenfold, *_ = row.strip("| ").split(" | ")
    assert (command, usual, tenfold) == ("`eval`", "0.2 MB", "2 MB")
    assert min(float(seconds), float(gigabytes)) > 0


@pytest.mark.exhaustive
def test_the_training_benchmark_times_both_sides(transformers, tiny_model):
    flags = ["--model", tiny_model, "--tasks", "stage1", "--steps", "1", "--seq-len", "32"]
    row = builders.script("scripts/benchmark_training.py", *flags).stdout.splitlines()[-1]
    task, ours, theirs, ratio, *_ = row.replace(",", "").strip("| ").split(" | ")
    assert task == "stage1"
    assert float(ratio) == pytest.approx(float(ours) / float(theirs), abs=0.02, rel=0.02)
