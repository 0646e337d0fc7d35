"""Attention and grouped matrix products, each by the path that suits the platform and the shapes."""

import importlib
from functools import partial
from types import ModuleType

import jax
from jax.sharding import PartitionSpec as P

from iptx_jax.models.kernels import plain
from iptx_jax.models.sharding import BATCH, on_each_device
from iptx_jax.models.spec import Compute


def _tuned(compute: Compute) -> ModuleType | None:
    return None if compute.kernels == "plain" else importlib.import_module(f"{__name__}.{compute.kernels}")


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, positions_BL: jax.Array, window: int | None, compute: Compute
) -> jax.Array:
    """Each token attends to itself and to as many tokens before it as its position in its document."""
    tuned, heads = _tuned(compute), P(BATCH, None, "tensor")
    kernel = partial((tuned if tuned and tuned.suits_attention(q) else plain).attend, window=window)
    return on_each_device(kernel, (heads, heads, heads, P(BATCH)), heads)(q, k, v, positions_BL)


def grouped_product(x_MD: jax.Array, weights_EDF: jax.Array, sizes_E: jax.Array, compute: Compute) -> jax.Array:
    """Multiplies consecutive groups of rows, each by its own matrix. Rows after the last are undefined."""
    tuned = _tuned(compute)
    return (tuned if tuned and tuned.suits_product(x_MD, weights_EDF) else plain).grouped_product(
        x_MD, weights_EDF, sizes_E
    )
