"""Kills, signals, full disks, damaged files and divergence. IPTX_KILLS sets the number of random kills."""

import errno
import os
import random
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

import iptx_jax
from iptx_jax.adapt.checkpoints import Checkpoints
from iptx_jax.adapt.step import Trainer
from iptx_jax.cli import main
from tests import builders
from tests.builders import only, weights, write_config

# What appears in the work folder as each phase begins, and about how many seconds it lasts on a tiny model.
PHASES = {
    "saving": ("steps/stage2-*/checkpoints/*tmp*", 0.05),
    "exporting": (".model.partial", 0.2),
    "counting": ("steps/.counts-*.partial", 0.05),
    "stage 2": ("steps/stage2-*/metrics.jsonl", 0.3),
    "caching": ("steps/tokens-*", 0.03),
    "stage 1": ("steps/stage1-*/metrics.jsonl", 0.3),
    "merging": ("steps/counts-*", 0.1),
    "finishing": ("model", 0.3),
}


@pytest.mark.parametrize("trial", range(int(os.environ.get("IPTX_KILLS", "3"))))
def test_a_run_killed_at_a_random_moment_ends_with_the_same_weights(tiny_config, finished_run, tmp_path, trial):
    run, (sign, seconds) = tmp_path / "run", list(PHASES.values())[trial % len(PHASES)]
    arguments = ["run", "--workdir", str(run), "--config", str(write_config(tmp_path / "config.py", tiny_config()))]
    with subprocess.Popen(builders.command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        builders.wait_until(lambda: any(run.glob(sign)) or (run / "model").exists(), [process])
        time.sleep(random.Random(trial).uniform(0, seconds))
        process.kill()
    print("Left:", sorted(str(path.relative_to(run)) for path in run.glob("*/*/*/*")))
    assert main(arguments) == 0
    assert weights(run) == weights(finished_run)
    assert builders.losses(run) == builders.losses(finished_run)
    assert not [path for path in run.rglob("*") if path.name.endswith((".partial", "-tmp"))]


@pytest.mark.parametrize("stage", ["stage1", "stage2"])
def test_a_resumed_run_equals_an_unbroken_one(tiny_config, finished_run, tmp_path, monkeypatch, stage):
    save = Checkpoints.save

    def die_before_the_last_save(self, step, state):
        if step == 6 and f"/{stage}-" in str(self._folder):
            raise KeyboardInterrupt
        save(self, step, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", die_before_the_last_save)
        iptx_jax.run(tmp_path, tiny_config())
    log = only(tmp_path, f"steps/{stage}-*/metrics.jsonl")
    before = log.read_text().splitlines()
    log.write_text(log.read_text() + '{"cut off')
    iptx_jax.run(tmp_path, tiny_config(checkpoint_every=100))
    assert log.read_text().splitlines()[:3] == before[:3]
    assert weights(tmp_path) == weights(finished_run)
    assert builders.losses(tmp_path) == builders.losses(finished_run)


def test_a_preemption_signal_saves_exits_and_resumes_exactly(tiny_config, tmp_path):
    config = tiny_config(stage1={"steps": 400}, stage2={"steps": 0}, checkpoint_every=1000)
    arguments = ["run", "--workdir", tmp_path / "run", "--config", write_config(tmp_path / "config.py", config)]
    with subprocess.Popen(builders.command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        builders.wait_until(lambda: any(tmp_path.glob("run/steps/stage1-*/metrics.jsonl")), [process])
        process.send_signal(signal.SIGTERM)
        message = process.communicate(timeout=300)[1].splitlines()[-1]
    assert process.returncode == 143
    step = int(only(tmp_path, "run/steps/stage1-*/checkpoints/[0-9]*").name)
    assert f"stage1 step {step};" in message
    assert step < 400
    iptx_jax.run(tmp_path / "run", config)
    iptx_jax.run(tmp_path / "unbroken", config)
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


@pytest.fixture
def unfinished(finished_run, tmp_path):
    """A run that died after its last checkpoint."""
    run = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(run / "model")
    (run / "results.json").unlink()
    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # A traceback would bury the message.
@pytest.mark.parametrize("pattern", ["**/d/*", "**/manifest.ocdbt", "**/_METADATA"])
def test_a_truncated_checkpoint_is_named_and_the_one_before_takes_over(tiny_config, finished_run, unfinished, pattern):
    good, damaged = (only(unfinished, f"steps/stage2-*/checkpoints/{step}") for step in (3, 6))
    for path in damaged.glob(pattern):
        os.truncate(path, path.stat().st_size // 2)
    before = contents(good)
    with pytest.raises(iptx_jax.UserError, match=r"checkpoints/6 cannot be read.*move it away"):
        iptx_jax.run(unfinished, tiny_config())
    assert contents(good) == before
    shutil.rmtree(damaged)
    iptx_jax.run(unfinished, tiny_config())
    assert weights(unfinished) == weights(finished_run)


def test_a_kill_as_a_stage_opens_its_checkpoints_does_no_harm(tiny_config, finished_run, unfinished):
    folder = only(unfinished, "steps/stage2-*/checkpoints")
    for step in ("3", "6"):
        shutil.rmtree(folder / step)
    only(folder, "metadata/*").write_text("")
    for _ in range(2):  # The second reads what the first saved.
        (unfinished / "results.json").unlink(missing_ok=True)
        iptx_jax.run(unfinished, tiny_config())
    assert weights(unfinished) == weights(finished_run)


def test_a_truncated_token_cache_is_named(tiny_config, unfinished):
    os.truncate(shard := only(unfinished, "steps/tokens-*/hi/*.bin"), 400)
    with pytest.raises(iptx_jax.UserError, match=r"\.bin is cut off.*delete its folder"):
        iptx_jax.run(unfinished, tiny_config())
    shutil.rmtree(shard.parent)
    iptx_jax.run(unfinished, tiny_config())


def test_each_stage_keeps_its_last_two_checkpoints(tiny_config, tmp_path):
    iptx_jax.run(tmp_path, tiny_config(checkpoint_every=1, stage2={"steps": 0}))
    assert {path.name for path in tmp_path.glob("steps/stage1-*/checkpoints/[0-9]*")} == {"5", "6"}


@pytest.mark.parametrize("failing_step", [5, 6])  # After the last step there is no loss to show it.
def test_divergence_stops_the_run_and_leaves_the_last_good_checkpoint(
    tiny_config, finished_run, tmp_path, monkeypatch, failing_step
):
    build = Trainer.__init__

    def with_an_overflow(self, *arguments):
        build(self, *arguments)
        step = self.step

        def overflow(*inputs):
            state, figures = step(*inputs)
            factor = np.inf if state.steps_taken == failing_step else 1
            return state._replace(trained={name: x * factor for name, x in state.trained.items()}), figures

        self.step = overflow

    with monkeypatch.context() as patch, pytest.raises(iptx_jax.UserError, match="not finite at stage1 step 6"):
        patch.setattr(Trainer, "__init__", with_an_overflow)
        iptx_jax.run(tmp_path, tiny_config())
    assert only(tmp_path, "steps/stage1-*/checkpoints/[0-9]*").name == "3"
    iptx_jax.run(tmp_path, tiny_config())
    assert weights(tmp_path) == weights(finished_run)


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(tiny_config, tmp_path):
    with pytest.raises(iptx_jax.UserError, match=r"not finite.*stage1\.learning_rate"):
        iptx_jax.run(tmp_path, tiny_config(stage1={"learning_rate": 1e38}))
    assert not list(tmp_path.glob("steps/stage1-*/checkpoints/[0-9]*"))


@pytest.mark.parametrize(
    ("stage2", "message"),
    [(1, "checkpoint could not be saved"), pytest.param(0, "model could not be written", marks=pytest.mark.exhaustive)],
)
def test_e7_a_write_that_fails_ends_in_a_clear_message_and_loses_nothing(tiny_config, tmp_path, stage2, message):
    config = write_config(tmp_path / "config.py", tiny_config(stage2={"steps": stage2}))
    arguments = ["run", "--workdir", str(tmp_path / "run"), "--config", str(config)]
    # Stage 1's files are smaller than this, and the whole model's are larger.
    limited = ["bash", "-c", 'ulimit -f 100 && exec "$@"', "bash", *builders.command(*arguments)]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    iptx_jax.run(tmp_path / "run", tiny_config(stage1={"steps": 0}, stage2={"steps": 0}))
    done = subprocess.run(limited, capture_output=True, text=True, env=environment)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert list(tmp_path.glob("run/steps/stage1-*/checkpoints/6"))
    assert main(arguments) == 0


def test_a_full_disk_is_named_and_leaves_the_earlier_output(small_tokenizer, corpus, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    iptx_jax.extend(small_tokenizer, tmp_path / "out", {"hi": corpus["hi"]}, new_tokens=5)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(iptx_jax.UserError, match=r"could not be written \(No space left on device\); free some"):
        iptx_jax.extend(small_tokenizer, tmp_path / "out", {"hi": corpus["hi"]}, new_tokens=9)
    assert contents(tmp_path) == before
