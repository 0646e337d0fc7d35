"""JAX's Pallas kernels for TPU: splash attention, and the megablox grouped product."""

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash

_LANES = 128
_BLOCK = 512
_LARGEST_TILE = 1024


def suits_attention(q_BLHK: jax.Array) -> bool:
    return q_BLHK.shape[1] % _LANES == 0


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions_BL: jax.Array, window: int | None) -> jax.Array:
    _, length, heads, width = q.shape
    square, block = (length, length), math.gcd(length, _BLOCK)
    mask = splash.CausalMask(square) if window is None else splash.LocalMask(square, (window - 1, 0), 0)
    sizes = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * heads), block_sizes=sizes)
    documents_BL = jnp.cumsum(positions_BL == 0, axis=1)
    q, k, v = (x.swapaxes(1, 2) for x in (q * width**-0.5, k, v))
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(documents_BL, documents_BL)).swapaxes(1, 2)


def suits_product(x_MD: jax.Array, weights_EDF: jax.Array) -> bool:
    return all(size % _LANES == 0 for size in (*x_MD.shape, weights_EDF.shape[2]))


def _tiles(rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
    def largest_dividing(size: int) -> int:
        return max(tile for tile in range(_LANES, _LARGEST_TILE + 1, _LANES) if size % tile == 0)

    return math.gcd(rows, _BLOCK), largest_dividing(inputs), largest_dividing(outputs)


def grouped_product(x_MD: jax.Array, weights_EDF: jax.Array, sizes_E: jax.Array) -> jax.Array:
    return megablox.gmm(x_MD, weights_EDF, sizes_E, x_MD.dtype, _tiles)
