"""Flash attention and the grouped product on NVIDIA GPUs, through tokamax's Mosaic kernels."""

import logging

import jax
import jax.numpy as jnp
import tokamax
from jax.extend import backend

_BLOCK = 128
_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10
_UNTUNED = "Autotuning cache miss", "Falling back to heuristics"

# tokamax ships tunings for a few shapes, and prints a page for each other one.
logging.getLogger("absl").addFilter(lambda record: not str(record.msg).startswith(_UNTUNED))


def _has_kernel(x: jax.Array, *generations: int) -> bool:
    """Without one, tokamax would hold every score at once, or fail as it takes the gradient."""
    return x.dtype == jnp.bfloat16 and int(float(backend.get_default_device().compute_capability)) in generations


def suits_attention(q_BLHK: jax.Array) -> bool:
    return _has_kernel(q_BLHK, _AMPERE, _HOPPER, _BLACKWELL) and q_BLHK.shape[1] % _BLOCK == 0


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions_BL: jax.Array, window: int | None) -> jax.Array:
    # The window goes into the mask, because tokamax's own fails on Blackwell in small batches.
    reach_BL = positions_BL if window is None else jnp.minimum(positions_BL, window - 1)
    index = jnp.arange(q.shape[1])
    mask_B1LL = index >= (index - reach_BL)[:, None, :, None]
    return tokamax.dot_product_attention(q, k, v, mask=mask_B1LL, is_causal=True, implementation=("mosaic_gpu", "xla"))


def suits_product(x_MD: jax.Array, weights_EDF: jax.Array) -> bool:
    return _has_kernel(x_MD, _HOPPER) and all(size % _BLOCK == 0 for size in (len(x_MD), *weights_EDF.shape[1:]))


def grouped_product(x_MD: jax.Array, weights_EDF: jax.Array, sizes_E: jax.Array) -> jax.Array:
    # A kernel may leave anything as the gradient of a group without rows. This sets it to zero.
    weights_EDF = jnp.where(sizes_E[:, None, None] > 0, weights_EDF, 0)
    return tokamax.ragged_dot(x_MD, weights_EDF, sizes_E)
