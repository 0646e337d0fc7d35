"""A gs:// work folder, on an in-memory stand-in for the bucket.

Orbax reaches the real service through TensorStore, which cannot be given the stand-in, so here its
checkpoints go to a local folder.
"""

import csv
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import iptx_jax
from iptx_jax import locks
from iptx_jax.adapt import loop
from iptx_jax.adapt.checkpoints import Checkpoints
from iptx_jax.workdir import locate
from tests import builders
from tests.test_sweep import RATES, write_sweep


class Bucket(MemoryFileSystem):
    protocol = ("gs", "gcs")
    _writing = threading.Lock()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://").removeprefix("gcs://"))

    def mkdir(self, path, **options):
        """A bucket has no empty folders."""

    def pipe_file(self, *arguments, **options):
        """Of two that create one file, only one succeeds."""
        with self._writing:
            super().pipe_file(*arguments, **options)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    from etils.epath import backend

    bucket = Bucket()
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(
        type(backend.fsspec_backend),
        "_get_filesystem",
        lambda _, name: fsspec.filesystem("file") if name == "file" else bucket,
    )
    monkeypatch.setattr(fsspec, "url_to_fs", lambda path: (bucket, path))
    monkeypatch.setattr(loop, "Checkpoints", lambda folder: Checkpoints(locate(tmp_path / folder.parent.name)))
    return bucket


def test_a_run_in_a_bucket_gives_the_local_result_and_keeps_earlier_ones(bucket, tiny_config, finished_run):
    results = iptx_jax.run("gs://bucket/run", tiny_config())
    weights = (finished_run / "model/model.safetensors").read_bytes()
    assert bucket.cat("bucket/run/model/model.safetensors") == weights
    assert results["sources"] == builders.read(finished_run / "results.json")["sources"]
    assert bucket.glob("bucket/run/steps/stage2-*/events.out.tfevents.*")
    assert iptx_jax.run("gs://bucket/run", tiny_config()) == results

    shorter = iptx_jax.run("gs://bucket/run", tiny_config(stage2={"steps": 0}))
    assert shorter["stages"] == {"stage1": results["stages"]["stage1"]}
    assert bucket.cat(f"bucket/run/previous/{results['key']}/model/model.safetensors") == weights
    assert bucket.cat("bucket/run/model/model.safetensors") != weights


@pytest.fixture
def lock(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.02)
    return locate(f"gs://bucket/{tmp_path.name}/.lock")


def test_a_bucket_folder_in_use_is_refused_and_not_written_to(bucket, lock, tiny_config):
    with locks.holding(lock), pytest.raises(iptx_jax.UserError, match="another run is using gs://bucket/"):
        iptx_jax.run(lock.parent, tiny_config())
    assert [path.name for path in lock.parent.iterdir()] == [".lock"]
    with locks.alone_in(lock.parent, lock):
        assert sorted(path.name for path in lock.iterdir()) == ["1", "2", "3"]


def test_jobs_take_turns_at_a_lock_that_a_killed_run_left(bucket, lock, monkeypatch):
    monkeypatch.setattr(locks, "_LAPSE_SECONDS", 2)
    bucket.pipe_file(f"{lock}/1", b"taken")
    events = []

    def job(number):
        with locks.holding(lock):
            events.append(number)
            time.sleep(2.5 if len(events) == 1 else 0.05)  # The first outlasts a lapse, by renewing.
            events.append(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))
    assert events[::2] == events[1::2]
    assert sorted(events[::2]) == [0, 1, 2, 3]


def test_a_run_that_has_lost_its_lock_exits_and_leaves_the_lock_alone(bucket, lock, monkeypatch, capsys):
    exits = queue.Queue()
    monkeypatch.setattr(locks.os, "_exit", exits.put)
    with locks.holding(lock):
        bucket.pipe_file(f"{lock}/2", b"taken")
        assert exits.get(timeout=60) == 1
    assert "another has taken" in capsys.readouterr().err
    assert bucket.cat(f"{lock}/2") == b"taken"


def test_the_jobs_of_a_sweep_run_at_once_in_a_bucket(bucket, lock, tiny_config, tmp_path):
    file = write_sweep(tmp_path / "rates.py", tiny_config(), RATES)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda index: iptx_jax.sweep(file, lock.parent, index=index), range(2)))
    with (lock.parent / "results.csv").open() as table:
        assert [row["status"] for row in csv.DictReader(table)][:2] == ["done", "done"]
    assert len(bucket.glob(f"{lock.parent}/steps/stage1-*/events.out.tfevents.*")) == 1
