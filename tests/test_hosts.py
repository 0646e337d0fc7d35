"""Meshes of simulated devices, and two real processes on loopback, against one device."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import iptx_jax
from iptx_jax.adapt import cache
from iptx_jax.adapt.checkpoints import Checkpoints
from iptx_jax.corpus.sources import open_sources
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.workdir import locate
from tests import builders
from tests.builders import only, write_config

THREE_AXES = {"data": 2, "expert": 2, "tensor": 2}
NO_CHECKS = ["--config.checks.samples=0", "--config.checks.cloze_items=0"]


@pytest.fixture(scope="module")
def single(tiny_config, tmp_path_factory):
    """The config file and work folder of a mixture of experts trained on one device."""
    folder = tmp_path_factory.mktemp("single")
    model = builders.write_model(
        folder / "model", "lfm2-moe", num_hidden_layers=2, layer_types=["conv", "full_attention"]
    )
    config = tiny_config(
        model=str(model),
        batch_size=6,
        stage1={"trains": "lora_body", "lora_rank": 2, "validate_every": 3},
        stage2={"steps": 12},
        checkpoint_every=6,
        checks={"samples": 2, "cloze_items": 8},
    )
    iptx_jax.run(folder / "run", config)
    return write_config(folder / "config.py", config), folder / "run"


def with_devices(count):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(count)}


def assert_same_training(workdir, expected, checked=True):
    np.testing.assert_allclose(builders.losses(workdir), builders.losses(expected), rtol=2e-5)
    ours, theirs = (builders.read(each / "results.json") for each in (workdir, expected))
    assert ours["sources"]["hi"]["bits_per_byte"] == pytest.approx(theirs["sources"]["hi"]["bits_per_byte"], rel=2e-5)
    if checked:
        assert ours["cloze"]["hi"] == theirs["cloze"]["hi"]
        assert ours["writing"]["en"]["base"] == theirs["writing"]["en"]["base"]
    exported = builders.tensors(workdir / "model")
    for name, tensor in builders.tensors(expected / "model").items():
        np.testing.assert_allclose(exported[name], tensor, atol=5e-4, err_msg=name)


def rewind(workdir):
    """Leaves a run as if it had died half way through stage 2."""
    for path in [
        workdir / "model",
        only(workdir, "steps/stage2-*/checkpoints/12"),
        *workdir.glob("steps/score-stage2-*"),
    ]:
        shutil.rmtree(path)
    (workdir / "results.json").unlink()


@pytest.mark.parametrize(
    ("mesh", "checked"),
    [
        (THREE_AXES, False),
        pytest.param(THREE_AXES, True, marks=pytest.mark.exhaustive),
        pytest.param({"fsdp": 8}, True, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_eight_devices_give_the_losses_of_one_and_their_checkpoint_resumes_on_one(single, tmp_path, mesh, checked):
    config, expected = single
    flags = [f"--config.mesh.{axis}={size}" for axis, size in mesh.items()] + ["--config.micro_batch_tokens=32"]
    flags += [] if checked else NO_CHECKS
    builders.iptx("run", "--workdir", tmp_path, "--config", config, *flags, env=with_devices(8))
    assert_same_training(tmp_path, expected, checked)
    rewind(tmp_path)
    assert "from step 6" in builders.iptx("run", "--workdir", tmp_path, "--config", config).stderr
    assert_same_training(tmp_path, expected)


def start_two_hosts(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2]
    return [
        subprocess.Popen(
            builders.command("run", *arguments, *cluster, "--process-id", index),
            env=with_devices(2),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]


def finish(hosts, status):
    try:
        logs = [host.communicate(timeout=240)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [status, status], logs
    return logs


def test_two_processes_resume_the_checkpoint_of_one_and_give_its_losses(single, tmp_path):
    config, expected = single
    rewind(resumed := shutil.copytree(expected, tmp_path / "resumed"))
    assert "from step 6" in finish(start_two_hosts("--workdir", resumed, "--config", config), 0)[0]
    assert_same_training(resumed, expected)


def test_a_signal_to_one_host_makes_both_save_and_exit(tiny_config, tmp_path):
    config = write_config(tmp_path / "config.py", tiny_config(stage1={"steps": 20_000}, checkpoint_every=50_000))
    hosts = start_two_hosts("--workdir", tmp_path / "run", "--config", config)
    builders.wait_until(lambda: any(tmp_path.glob("run/steps/stage1-*/metrics.jsonl")), hosts)
    hosts[1].send_signal(signal.SIGTERM)
    logs = finish(hosts, 143)
    step = only(tmp_path, "run/steps/stage1-*/checkpoints/[0-9]*").name
    assert all(f"stage1 step {step};" in log for log in logs)


def test_e6_two_hosts_give_the_losses_of_one_and_when_one_dies_the_other_says_so(single, tmp_path):
    config, expected = single
    flags = ["--config", config, "--config.checkpoint_every=3", "--config.mesh.expert=2"]
    hosts = start_two_hosts("--workdir", tmp_path, *flags, *NO_CHECKS)
    builders.wait_until(lambda: any(tmp_path.glob("steps/stage2-*/checkpoints/6*")), hosts)  # As that save begins.
    hosts[1].kill()
    hosts[1].communicate()
    log = hosts[0].communicate(timeout=240)[1]
    assert hosts[0].returncode != 0
    assert re.search("another (host|task) died", log), log  # JAX may end the process first, in its own words.
    assert re.search(
        "stage2: 12 steps.*from step [36]", builders.iptx("run", "--workdir", tmp_path, "--config", config).stderr
    )
    assert_same_training(tmp_path, expected)


@pytest.mark.parametrize("call", ["save_async", "wait", "load"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_host_lost_in_a_save_or_a_load_is_not_blamed_on_the_disk(tmp_path, monkeypatch, call, wrapped):
    def lose_a_host(*_, **__):
        error = jax.errors.JaxRuntimeError("UNKNOWN: Gloo AllGather failed: [pair.cc:547] Connection closed by peer")
        if wrapped:
            raise TimeoutError("Timed out while waiting for a barrier.") from error
        raise error

    state = {"rows": jax.numpy.ones(3)}
    with Checkpoints(locate(tmp_path)) as checkpoints:
        checkpoints.save(1, state)
    monkeypatch.setattr("iptx_jax.hosts.has_other_hosts", lambda: True)
    with pytest.raises(iptx_jax.UserError, match="another host died"), Checkpoints(locate(tmp_path)) as checkpoints:
        monkeypatch.setattr(checkpoints._orbax, call, lose_a_host)
        checkpoints.save(2, checkpoints.restore(state))


def test_a_mistake_that_only_the_first_host_finds_ends_both(tiny_config, corpus, tmp_path):
    (broken := tmp_path / "hi.jsonl").write_text(corpus["hi"].read_text() + "{")
    config = write_config(tmp_path / "config.py", tiny_config(data={"hi": str(broken)}))
    hosts = start_two_hosts("--workdir", tmp_path / "run", "--config", config)
    first, second = (host.communicate(timeout=120)[1] for host in hosts)
    assert "broken JSON" in first.splitlines()[-1]
    assert "another task died" in second
    assert all(host.returncode for host in hosts)


@pytest.mark.parametrize("hosts", [2, 3])
def test_hosts_share_the_token_cache_and_write_what_one_would(small_tokenizer, corpus, tmp_path, monkeypatch, hosts):
    class OthersNeeded(Exception):
        pass

    def insist(path):
        if not path.exists():
            raise OthersNeeded

    def build(name):
        sources = open_sources({"hi": corpus["hi"], "th": corpus["th"]})
        return cache.build_caches(
            {locate(tmp_path / name / each.name): each for each in sources}, Tokenizer(small_tokenizer)
        )

    monkeypatch.setattr(cache, "_SHARD_CHARACTERS", 3000)
    monkeypatch.setattr(cache, "wait_for", insist)
    alone = build("alone")
    monkeypatch.setattr(cache.jax, "process_count", lambda: hosts)
    for host in range(1, hosts):
        monkeypatch.setattr(cache.jax, "process_index", lambda host=host: host)
        with pytest.raises(OthersNeeded):
            build("shared")
    monkeypatch.setattr(cache.jax, "process_index", lambda: 0)
    for one, other in zip(alone, build("shared"), strict=True):
        np.testing.assert_array_equal(other.read(5, len(one)), np.roll(one.read(0, len(one)), -5))


def test_devices_on_several_nodes_make_one_mesh_and_a_tensor_axis_of_three_scores(tmp_path, corpus):
    model = builders.write_model(tmp_path / "model", hidden_size=48, num_attention_heads=3, num_key_value_heads=3)
    program = f"""
from iptx_jax.models import sharding
import iptx_jax
sharding._slice_of = lambda device: device.id % 2
config = dict(model={str(model)!r}, data=dict(hi={str(corpus["hi"])!r}), mesh=dict(tensor=3), seq_len=48, eval_bytes=99)
checks = dict(samples=0, cloze_items=0)
iptx_jax.run({str(tmp_path / "run")!r}, config | dict(stage1=dict(steps=0), stage2=dict(steps=0), checks=checks))
print(sharding.make_mesh(iptx_jax.settings.MeshShape(tensor=3)).device_ids.ravel().tolist())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=with_devices(6), text=True)
        == "[0, 2, 4, 1, 3, 5]\n"
    )
