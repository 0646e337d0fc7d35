"""The tuned kernels, interpreted on the CPU, against the plain ones; and those against JAX's own."""

import importlib
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

from iptx_jax.models.kernels import plain

DRAW = np.random.default_rng(0)
POSITIONS = np.concatenate([np.arange(100), np.arange(1), np.arange(155)], dtype=np.int32)[None]
SIZES = np.array([30, 0, 150, 40], np.int32)


def normal(*shape):
    return DRAW.normal(size=shape).astype(np.float32)


def assert_same_values_and_gradients(ours, theirs, *inputs):
    def both(function):
        output, pull_back = jax.vjp(function, *map(jnp.asarray, inputs))
        return output, pull_back(jnp.cos(jnp.arange(output.size, dtype=jnp.float32)).reshape(output.shape))

    for found, expected in zip(
        *(jax.tree.leaves(jax.jit(partial(both, each))()) for each in (ours, theirs)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def product_within_groups(function, x, weights):
    return function(jnp.where(jnp.arange(len(x))[:, None] < SIZES.sum(), x, 0), weights, jnp.asarray(SIZES))[
        : SIZES.sum()
    ]


def interpreted_call(real_call, kernel, *args, **options):
    def with_ids_up_front(*refs):  # The interpreter cannot answer program_id inside a loop.
        ids = [pallas.program_id(axis) for axis in range(len(options["grid_spec"].grid))]
        real_id = pallas.program_id
        with mock.patch.object(pallas, "program_id", lambda axis: ids[axis] if axis < len(ids) else real_id(axis)):
            kernel(*refs)

    triton = "Triton" in repr(type(options.get("compiler_params"))).title()
    return real_call(with_ids_up_front if triton else kernel, *args, **options | {"interpret": True})


@pytest.fixture(params=["tpu", "gpu"])
def tuned(request, monkeypatch):
    monkeypatch.setattr(pallas, "pallas_call", partial(interpreted_call, pallas.pallas_call))
    if request.param == "tpu":
        yield importlib.import_module("iptx_jax.models.kernels.tpu")
        return
    tokamax = pytest.importorskip("tokamax", reason="needs the `reference` extra")
    pytest.importorskip("jax.experimental.pallas.triton", reason="this JAX cannot interpret Triton kernels")
    with tokamax.config.cross_compile(True):
        yield importlib.import_module("iptx_jax.models.kernels.gpu")


@pytest.mark.parametrize("window", [None, 70])
def test_tuned_attention_keeps_to_documents_and_windows(tuned, window):
    q, k, v = normal(1, 256, 4, 64), normal(1, 256, 2, 64), normal(1, 256, 2, 64)
    assert tuned.suits_attention(q)
    ours, theirs = (partial(each.attend, positions_BL=POSITIONS, window=window) for each in (tuned, plain))
    assert_same_values_and_gradients(ours, theirs, q, k, v)


def test_the_tuned_grouped_product_matches_the_plain_one(tuned):
    x, weights = normal(256, 128), normal(4, 128, 256)
    assert tuned.suits_product(x, weights)
    assert_same_values_and_gradients(
        *(partial(product_within_groups, each.grouped_product) for each in (tuned, plain)), x, weights
    )


def test_the_plain_kernels_match_jaxs_own():
    documents = np.cumsum(POSITIONS[0] == 0)
    theirs = partial(jax.nn.dot_product_attention, mask=documents[:, None] == documents, is_causal=True)
    ours = partial(plain.attend, positions_BL=POSITIONS, window=None)
    assert_same_values_and_gradients(ours, theirs, normal(1, 256, 4, 8), normal(1, 256, 2, 8), normal(1, 256, 2, 8))
    products = (partial(product_within_groups, each) for each in (plain.grouped_product, jax.lax.ragged_dot))
    assert_same_values_and_gradients(*products, normal(230, 5), normal(4, 5, 7))
