"""What an earlier release stored must open whole. The archives in stored/ are never made again.

Each holds a tiny base and its text, a finished run, the same run killed in stage 2, and a sweep.
Those from version 2 on also hold a profile.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import iptx_jax
from iptx_jax.adapt.step import Trainer
from iptx_jax.tokenizer.expansion import Expansion
from tests import builders


@pytest.fixture(params=sorted(Path(__file__).parent.glob("stored/*.tar.xz")), ids=lambda path: path.name)
def config(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return {key: value for key, value in builders.read(Path("finished/config.json")).items() if key != "format_version"}


def test_a_finished_run_and_a_sweep_are_recognised(config, monkeypatch):
    monkeypatch.delattr(Trainer, "__init__")  # So that nothing can train again.
    results, table = (builders.read(Path(folder) / "results.json") for folder in ("finished", "swept"))
    assert iptx_jax.run("finished", config) == results
    assert iptx_jax.sweep("sweep.py", "swept", config)["arms"] == table["arms"]
    assert iptx_jax.score(["finished/model"], config["data"], max_bytes=500, health=True)["finished/model"]["writing"]


def test_a_command_that_relied_on_the_defaults_still_finds_its_run(config, monkeypatch):
    monkeypatch.delattr(Trainer, "__init__")
    config |= {stage: {"steps": config[stage]["steps"]} for stage in ("stage1", "stage2")} | {"init": {}}
    assert iptx_jax.run("finished", config) == builders.read(Path("finished/results.json"))
    assert not Path("finished/previous").exists()


def test_a_killed_run_goes_on_from_its_checkpoint(config):
    (log,) = Path("killed").glob("steps/stage2-*/metrics.jsonl")
    before = log.read_text().splitlines()[:2]
    iptx_jax.run("killed", config)
    iptx_jax.run("killed", config)  # The folder keeps its defaults once its config.json is rewritten, too.
    assert log.read_text().splitlines()[:2] == before
    for name, tensor in builders.tensors(Path("finished/model")).items():
        np.testing.assert_allclose(builders.tensors(Path("killed/model"))[name], tensor, atol=1e-4)


def test_a_stored_model_extends_and_exports_and_a_stored_profile_is_replaced(config):
    assert Expansion.read(Path("finished/model")).size == 297
    assert iptx_jax.extend("finished/model", "more", config["data"], new_tokens=3).size == 300
    assert iptx_jax.profile("base", config["data"], out="profile", new_tokens=9).curve
