"""On a real GPU, against the CPU. They run with `JAX_PLATFORMS=cuda,cpu pytest tests/test_gpu.py`."""

import os
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import iptx_jax
from iptx_jax.models import kernels
from iptx_jax.models.kernels import plain
from iptx_jax.models.spec import Compute
from tests import builders
from tests.test_kernels import POSITIONS, normal, product_within_groups, with_gradients

pytestmark = pytest.mark.skipif("cuda" not in os.environ["JAX_PLATFORMS"], reason="needs JAX_PLATFORMS=cuda,cpu")

# Wide enough for the tuned kernels.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
TUNED = Compute(dtype="bfloat16", kernels="gpu")


def assert_near_the_cpu(ours, theirs, *inputs):
    found = jax.jit(partial(with_gradients, ours))(*map(jnp.bfloat16, inputs))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(partial(with_gradients, theirs))(*inputs)
    for one, other in zip(found, expected, strict=True):
        assert np.linalg.norm(np.asarray(one, np.float32) - np.asarray(other)) < 0.015 * np.linalg.norm(other)


@pytest.mark.parametrize(("width", "window"), [(64, None), (128, 70), (80, None)])
def test_attention_keeps_to_documents_and_windows(width, window):
    on_gpu = partial(kernels.attend, compute=TUNED)
    ours, theirs = (partial(each, positions_BL=POSITIONS, window=window) for each in (on_gpu, plain.attend))
    assert_near_the_cpu(ours, theirs, *(normal(1, 256, heads, width) for heads in (6, 2, 2)))


def test_the_grouped_product_matches_the_plain_one():
    on_gpu = partial(kernels.grouped_product, compute=TUNED)
    products = (partial(product_within_groups, each) for each in (on_gpu, plain.grouped_product))
    assert_near_the_cpu(*products, normal(256, 128), normal(4, 128, 256))


@pytest.mark.parametrize("family", ["llama", "lfm2-moe"])
def test_a_run_gives_the_cpus_losses_and_resumes(tiny_config, tmp_path, family):
    base = builders.write_model(tmp_path / "base", family, dtype="bfloat16", **WIDE)
    rates = {"stage1": {"learning_rate": 4e-3}, "stage2": {"learning_rate": 3e-4}}
    config = tiny_config(model=str(base), seq_len=128, export_dtype="float32", **rates)
    command = "run", "--config", builders.write_config(tmp_path / "config.py", config), "--workdir"
    gpu, cpu, resumed = tmp_path / "gpu", tmp_path / "cpu", tmp_path / "resumed"
    builders.iptx(*command, gpu)
    builders.iptx(*command, cpu, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    np.testing.assert_allclose(builders.losses(gpu), builders.losses(cpu), rtol=0.01)
    scores = [builders.read(each / "results.json")["sources"]["hi"]["bits_per_byte"] for each in (gpu, cpu)]
    assert scores[0] == pytest.approx(scores[1], rel=0.01)

    shutil.copytree(gpu / "steps", resumed / "steps")
    shutil.copy(gpu / "workdir.json", resumed)
    shutil.rmtree(builders.only(resumed, "steps/stage2-*/checkpoints/6"))
    builders.iptx(*command, resumed)
    np.testing.assert_allclose(builders.losses(resumed), builders.losses(gpu), rtol=1e-3)


def test_generation_repeats_with_a_seed(tmp_path):
    base = builders.write_model(tmp_path / "base", **WIDE)
    first, second = (iptx_jax.generate(base, "The", max_tokens=8, temperature=1, seed=3) for _ in range(2))
    assert first and first == second
