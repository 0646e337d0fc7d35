"""The tuned kernels, interpreted on the CPU, against the plain ones; and those against JAX's own."""

import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas.mosaic_gpu import force_gpu_interpret_mode
from jax.pallas.tpu import force_tpu_interpret_mode

from iptx_jax.models import kernels
from iptx_jax.models.kernels import plain
from iptx_jax.models.spec import Compute
from scripts.compile_full_size import KERNEL_CALLS, stand_in_gpu

DRAW = np.random.default_rng(0)
POSITIONS = np.concatenate([np.arange(100), np.arange(1), np.arange(155)], dtype=np.int32)[None]
SIZES = np.array([30, 0, 150, 40], np.int32)


def normal(*shape):
    return DRAW.normal(size=shape).astype(np.float32)


def with_gradients(function, *inputs):
    output, pull_back = jax.vjp(function, *inputs)
    return output, *pull_back(jnp.cos(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))


def assert_same_values_and_gradients(ours, theirs, *inputs, tolerance=1e-5):
    results = (jax.jit(partial(with_gradients, each))(*inputs) for each in (ours, theirs))
    for found, expected in zip(*jax.tree.map(np.float32, list(results)), strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def product_within_groups(function, x, weights):
    return function(jnp.where(jnp.arange(len(x))[:, None] < SIZES.sum(), x, 0), weights, jnp.asarray(SIZES))[
        : SIZES.sum()
    ]


@pytest.fixture
def tpu():
    with force_tpu_interpret_mode():
        yield importlib.import_module("iptx_jax.models.kernels.tpu")


@pytest.fixture
def gpu():
    pytest.importorskip("tokamax", reason="needs the `reference` extra")
    return importlib.import_module("iptx_jax.models.kernels.gpu")


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_tuned_attention_keeps_to_documents_and_windows(request, platform, window):
    """JAX cannot interpret the GPU's kernel, so there our masks go to tokamax's reference."""
    q, k, v = normal(1, 256, 4, 64), normal(1, 256, 2, 64), normal(1, 256, 2, 64)
    tuned = request.getfixturevalue(platform)
    ours, theirs = (partial(each.attend, positions_BL=POSITIONS, window=window) for each in (tuned, plain))
    assert_same_values_and_gradients(ours, theirs, q, k, v)


def test_the_tpus_grouped_product_matches_the_plain_one(tpu):
    products = (partial(product_within_groups, each.grouped_product) for each in (tpu, plain))
    assert_same_values_and_gradients(*products, normal(256, 128), normal(4, 128, 256))


def test_hoppers_grouped_product_matches_the_plain_one(gpu):
    products = (partial(product_within_groups, each.grouped_product) for each in (gpu, plain))
    with stand_in_gpu("9.0", cores=2), force_gpu_interpret_mode():
        inputs = jnp.bfloat16(normal(256, 128)), jnp.bfloat16(normal(4, 128, 256))
        assert_same_values_and_gradients(*products, *inputs, tolerance=0.01)


@pytest.mark.parametrize(
    ("capability", "dtype", "length", "tuned_attention", "tuned_product"),
    [
        ("7.5", "bfloat16", 256, False, False),
        ("8.0", "bfloat16", 256, True, False),
        ("9.0", "bfloat16", 256, True, True),
        ("9.0", "bfloat16", 250, False, False),
        ("9.0", "float32", 256, False, False),
        ("10.0", "bfloat16", 256, True, False),
        ("12.0", "bfloat16", 256, False, False),
    ],
)
def test_each_gpu_gets_the_kernels_that_it_has(
    gpu, caplog, monkeypatch, capability, dtype, length, tuned_attention, tuned_product
):
    def calls_a_kernel(function, *shapes):
        traced = jax.jit(partial(with_gradients, function)).trace(*(jnp.zeros(shape, dtype) for shape in shapes))
        return KERNEL_CALLS["cuda"] in traced.lower(lowering_platforms=("cuda",)).as_text()

    monkeypatch.setattr(kernels, "on_each_device", lambda kernel, *_: kernel)  # A mesh would name the CPU.
    compute = Compute(dtype=dtype, kernels="gpu")
    attend = partial(kernels.attend, positions_BL=POSITIONS[:, :length], window=70, compute=compute)
    product = partial(product_within_groups, partial(kernels.grouped_product, compute=compute))
    with stand_in_gpu(capability):
        assert calls_a_kernel(attend, *((1, length, heads, 64) for heads in (4, 2, 2))) == tuned_attention
        assert calls_a_kernel(product, (length, 256), (4, 256, 384)) == tuned_product
    assert not caplog.records


def test_the_plain_kernels_match_jaxs_own():
    documents = np.cumsum(POSITIONS[0] == 0)
    theirs = partial(jax.nn.dot_product_attention, mask=documents[:, None] == documents, is_causal=True)
    ours = partial(plain.attend, positions_BL=POSITIONS, window=None)
    assert_same_values_and_gradients(ours, theirs, normal(1, 256, 4, 8), normal(1, 256, 2, 8), normal(1, 256, 2, 8))
    products = (partial(product_within_groups, each) for each in (plain.grouped_product, jax.lax.ragged_dot))
    assert_same_values_and_gradients(*products, normal(230, 5), normal(4, 5, 7))
