"""Attention and grouped matrix products, each by the path that suits the platform."""

import importlib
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
    tuned = _tuned(compute)

    def attend_locally(*shards: jax.Array) -> jax.Array:
        if tuned and tuned.suits_attention(shards[0]):
            return tuned.attend(*shards, window, compute.interpret)
        return plain.attend(*shards, window)  # type: ignore[call-arg, arg-type]

    heads = P(BATCH, None, "tensor")
    return on_each_device(attend_locally, (heads, heads, heads, P(BATCH)), heads)(q, k, v, positions_BL)


def grouped_product(
    x_MD: jax.Array, weights_EDF: jax.Array, sizes_E: jax.Array, compute: Compute
) -> jax.Array:
    """Multiplies consecutive groups of rows, each by its own matrix. Rows after the last are undefined."""
    tuned = _tuned(compute)
    if tuned and tuned.suits_product(x_MD, weights_EDF):
        return tuned.grouped_product(x_MD, weights_EDF, sizes_E, compute.interpret)
    return plain.grouped_product(x_MD, weights_EDF, sizes_E)
