"""Flags, config files, and mistakes."""

import subprocess
from pathlib import Path

import pytest

import iptx_jax
from iptx_jax import config
from iptx_jax.cli import main
from tests import builders, prose

CONFIGS = Path(__file__).parent.parent / "configs"


def test_run_with_flags_alone_ends_with_a_table(tiny_model, corpus, tmp_path, capsys):
    (tmp_path / "terms.txt").write_text("Zorvex\n")
    (tmp_path / "en.csv").write_text("body\n" + "\n".join(prose.documents("en")))
    flags = f"""run --workdir {tmp_path}/run --model {tiny_model} --data {corpus["hi"]} --keep en={tmp_path}/en.csv
        --column en=body --new-tokens 100 --terms {tmp_path}/terms.txt --config.stage1.steps=6 --config.stage2.steps 0
        --config.seq_len=32 --config.eval_bytes=1500"""
    assert main(flags.split()) == 0
    scores = builders.read(tmp_path / "run/results.json")["sources"]["hi"]
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("hi "))
    expected = [f"{scores['bits_per_byte'][point]:.3f}" for point in ("base", "swap", "stage1")]
    assert row.split() == ["hi", f"{scores['times_fewer_tokens']:.2f}", *expected, "-"]
    assert builders.read(tmp_path / "run/model/expansion.json")["terms"][0]["status"] == "added"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model no/such/folder", "'no/such/folder' is not a folder"),
        ("--data x=missing.txt", "missing.txt"),
        ("--data x=empty.txt", "empty.txt is empty"),
        ("--data x=one.txt", "--held-out x=PATH"),
        ("--data hi=one.txt", "given twice"),
        ("--keep hi=one.txt", "both --data and --keep"),
        ("--held-out x=one.txt", "--held-out names 'x'"),
        ("--data a.b=one.txt", "source name 'a.b'"),
        ("--weight hi=0", "weight of 'hi'"),
        ("--weight hi=much", "weights.hi"),
        ("--terms missing.txt", "missing.txt"),
        ("--split words", "invalid choice"),
        ("--new-tokens -1", "new_tokens is -1"),
        ("--config missing.py", "missing.py"),
        ("--config typo.py", "'stage1.step'; did you mean 'stage1.steps'?"),
        ("--config one.txt", "one.txt: SyntaxError"),
        ("--config.batchsize=2", "'batchsize'; did you mean 'batch_size'?"),
        ("--config.seed.x=2", "seed.x"),
        ("--config.stage1=2", "is a section"),
        ("--config.stage1.steps=1.5", "whole number"),
        ("--config.stage2.trains=some", "stage2.trains"),
        ("--config.stage2.learning_rate=nan", "stage2.learning_rate"),
        ("--config.seq_len=9999", "512 positions"),
        ("--config.mesh.tensor=3", "does not fit 1 devices"),
        ("--processes 2", "--coordinator"),
    ],
)
def test_a_mistake_is_one_line_before_any_long_work(tiny_model, corpus, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").write_text("\n \n")
    Path("one.txt").write_text("a single line\n")
    Path("typo.py").write_text(
        "import iptx_jax\ndef get_config():\n c = iptx_jax.default_config()\n c.stage1.step = 1\n return c"
    )
    assert main(f"run --workdir run --model {tiny_model} --data hi={corpus['hi']} {flags}".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.glob("run/steps/*-*"))


def test_a_wrong_hub_name_is_one_line_without_a_traceback(corpus, tmp_path):
    command = builders.command(
        "extend", "--model", "distilbert/distilgpt2-typo", "--data", corpus["hi"], "--out", tmp_path
    )
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "distilbert/distilgpt2-typo" in line


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.py")), ids=lambda path: path.name)
def test_config_files_work_from_any_folder_and_flags_beat_them(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = config.resolve(config.read_config_file(str(path)), {"stage1.steps": "7", "model": "other"})
    assert (settings.stage1.steps, settings.model, settings.stage1.trains) == (7, "other", "new_rows")


def test_a_length_in_a_flag_beats_the_files_in_another_unit():
    start = iptx_jax.default_config()
    start.stage1.steps = start.stage2.steps = 5
    settings = config.resolve(start, {"stage1.tokens": "1e6", "stage2.steps": "9", "stage2.passes": "2"})
    assert (settings.stage1.steps, settings.stage1.tokens, settings.stage2.steps) == (None, 1e6, 9)


def test_the_report_config_is_the_published_method():
    settings = config.resolve(config.read_config_file(str(CONFIGS / "report.py")))
    assert settings.tokenizer.split == "keep"
    assert [(each.trains, each.decay, each.new_row_rate) for each in settings.stages.values()] == [
        ("new_rows", "none", None),
        ("all", "none", None),
    ]
    assert settings.stage1.learning_rate > settings.stage2.learning_rate
