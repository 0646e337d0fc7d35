"""`sweep` end to end, on a tiny model."""

import csv
import json
import subprocess
from statistics import fmean, stdev

import pytest

import iptx_jax
from iptx_jax.adapt.step import Trainer
from iptx_jax.cli import main
from iptx_jax.sweeps.arms import SweepFile
from tests import builders

RATES = '{"slow": {"stage2.learning_rate": 1e-4}, "=1+1": {"stage2.learning_rate": 3e-3}}'


def write_sweep(path, config, arms, more=""):
    path.write_text(f"ARMS = {arms}\n{more}\ndef get_config():\n    return {config!r}\n")
    return path


def read_csv(folder):
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return {row["arm"]: row for row in csv.DictReader(file)}


def count_steps(folder, *names):
    return [len(list(folder.glob(f"steps/{name}-*"))) for name in names]


@pytest.fixture(scope="module")
def swept(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    file = write_sweep(folder / "rates.py", tiny_config(), RATES, "SEEDS = [0, 1]")
    assert main(["sweep", str(file), "--workdir", str(folder / "work")]) == 0
    return file, folder / "work"


def test_arms_that_vary_only_stage_2_share_all_before_it_and_equal_a_plain_run(swept, finished_run):
    _, work = swept
    assert count_steps(work, "counts", "tokenizer", "tokens", "score-base", "score-swap") == [1] * 5
    assert count_steps(work, "stage1", "stage2") == [2, 4]
    arms = builders.read(work / "results.json")["arms"]
    slow, fast = (work / each["seeds"][0]["folder"] for each in arms.values())
    assert builders.metrics(slow)[:6] == builders.metrics(fast)[:6]  # With the same times, so not trained again.
    assert (fast / "model/model.safetensors").read_bytes() == (finished_run / "model/model.safetensors").read_bytes()


def test_the_table_has_each_arms_mean_and_spread_and_no_formula(swept):
    _, work = swept
    table, rows = builders.read(work / "results.json"), read_csv(work)
    assert list(rows) == ["slow", "'=1+1", "(base model)"]
    folders = [work / seed["folder"] for seed in table["arms"]["slow"]["seeds"]]
    scores = [builders.read(each / "results.json")["sources"]["hi"]["bits_per_byte"]["stage2"] for each in folders]
    assert table["arms"]["slow"]["figures"]["hi.bits_per_byte"] == {"mean": fmean(scores), "sd": stdev(scores)}
    assert float(rows["slow"]["hi.bits_per_byte_sd"]) == pytest.approx(stdev(scores), rel=1e-5)
    assert table["verdict"]["headline"].startswith("=1+1 is best")
    assert table["verdict"]["headline"] in (work / "report.html").read_text(encoding="utf-8")
    assert (work / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_list_gives_costs_that_the_runs_bear_out_and_runs_nothing(swept, tmp_path, capsys):
    file, work = swept
    assert main(["sweep", str(file), "--workdir", str(tmp_path / "new"), "--list"]) == 0
    assert "4 of 4 jobs are left" in capsys.readouterr().out
    assert not (tmp_path / "new").exists()
    jobs = iptx_jax.list_sweep(file, work)
    assert [(job["status"], job["stages"]["stage1"]["shared"]) for job in jobs[:2]] == [("done", False), ("done", True)]
    spent = builders.read(work / "results.json")["arms"]["slow"]["figures"]["training_flops"]["mean"]
    assert sum(stage["flops"] for stage in jobs[0]["stages"].values()) == spent
    assert {job["status"] for job in iptx_jax.list_sweep(file, work, flags={"batch_size": 2})} == {"not run"}


def test_a_killed_sweep_redoes_no_finished_arm(swept, tmp_path, monkeypatch):
    file, unbroken = swept
    arguments = ["sweep", str(file), "--workdir", str(tmp_path), "--seeds", "0"]
    with subprocess.Popen(builders.command(*arguments), stderr=subprocess.PIPE) as process:
        builders.wait_until((tmp_path / "arms/slow-seed0/results.json").exists, [process])
        process.kill()
    started, start = [], Trainer.__init__
    monkeypatch.setattr(Trainer, "__init__", lambda *each: started.append(each[2].learning_rate) or start(*each))
    assert main(arguments) == 0
    assert 1e-4 not in started
    again, first = (builders.read(each / "results.json")["arms"]["=1+1"]["seeds"][0] for each in (tmp_path, unbroken))
    assert again["figures"]["hi.bits_per_byte"] == first["figures"]["hi.bits_per_byte"]


def test_the_jobs_of_an_array_run_at_once_and_fill_one_table(swept, tmp_path):
    command = builders.command("sweep", swept[0], "--workdir", tmp_path, "--index")
    processes = [subprocess.Popen([*command, index], stderr=subprocess.PIPE, text=True) for index in "01"]
    assert [(each.communicate(timeout=600)[1], each.returncode)[1] for each in processes] == [0, 0]
    assert [row["status"] for row in read_csv(tmp_path).values()] == ["partly done", "partly done", ""]
    slow, fast = (builders.metrics(path) for path in tmp_path.glob("arms/*"))
    assert slow[:6] == fast[:6]


def test_failing_arms_leave_the_others_alone_and_a_measurement_is_made_once(tiny_config, tmp_path, capsys):
    arms = {
        "diverges": {"stage1.learning_rate": 1e38},
        "typo": {"stage1.lerning_rate": 1},
        "no file": {"data.hi": str(tmp_path / "none")},
        "fine": {"tokenizer.new_tokens": 50},
    }
    measure = (
        f"def measure(model, settings):\n    open({str(tmp_path / 'calls')!r}, 'a').write('x')\n    return {{'x': 7}}"
    )
    file = write_sweep(tmp_path / "sweep.py", tiny_config(stage2={"steps": 0}), arms, measure)
    assert main(["sweep", str(file), "--workdir", str(tmp_path / "work"), "--json"]) == 1
    printed = capsys.readouterr()
    assert "diverges, typo, no file failed" in printed.err.splitlines()[-1]
    errors = [each["seeds"][0]["error"] for each in json.loads(printed.out)["arms"].values()]
    assert all(words in error for words, error in zip(["not finite", "did you mean", "no file"], errors, strict=False))
    assert count_steps(tmp_path / "work", "counts", "tokenizer") == [1, 2]
    assert main(["sweep", str(file), "--workdir", str(tmp_path / "work"), "--only", "fine"]) == 0
    rows = read_csv(tmp_path / "work")
    assert [(row["status"], row["x"]) for row in rows.values()][:4] == [("failed", "")] * 3 + [("done", "7")]
    assert (tmp_path / "calls").read_text() == "x"


def test_a_mistake_that_concerns_every_arm_is_one_line(swept, finished_run, tmp_path, capsys):
    file, work = swept
    (tmp_path / "empty.py").write_text("")
    for words, arguments in {
        "no file matches": [file, "--data", "hi=none"],
        "unknown config key": [file, "--config.sed=1"],
        "jobs are 0 to 3": [file, "--index", "4"],
        "no arm 'x'": [file, "--only", "x"],
        "no ARMS": [tmp_path / "empty.py"],
        "not a work folder": [file, "--workdir", finished_run],
    }.items():
        assert main(["sweep", "--workdir", str(tmp_path / "work"), *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line
    assert main(["run", "--workdir", str(work)]) == 1


def test_flags_beat_arms_and_functions_see_the_flags(tiny_config, tmp_path):
    arms = '{"a": {"batch_size": 2, "stage1.tokens": 64, "seq_len": lambda base: 4 * base.batch_size}}'
    (job,) = SweepFile(write_sweep(tmp_path / "sweep.py", tiny_config(), arms)).jobs(None, {"batch_size": "3"}, None)
    assert (job.settings.batch_size, job.settings.seq_len, job.settings.stage1.steps) == (3, 12, None)
