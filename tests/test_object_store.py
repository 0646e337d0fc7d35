"""A gs:// work folder, on an in-memory stand-in for the bucket.

Orbax reaches the real service through TensorStore, which cannot be given the stand-in, so here its
checkpoints go to a local folder.
"""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import iptx_jax
from iptx_jax.adapt import loop
from iptx_jax.adapt.checkpoints import Checkpoints
from iptx_jax.workdir import locate
from tests import builders


class Bucket(MemoryFileSystem):
    protocol = ("gs", "gcs")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://").removeprefix("gcs://"))

    def mkdir(self, path, **options):
        """A bucket has no empty folders."""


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
