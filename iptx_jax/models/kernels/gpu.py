"""Flash attention and the grouped product on NVIDIA GPUs, through tokamax."""

import jax
import jax.numpy as jnp
import tokamax
from absl import flags

flags.FLAGS.mark_as_parsed()  # Or tokamax would parse the command line, and fail on flags that are not its own.

_BLOCK = 128


def _implementation() -> tokamax.DotProductAttentionImplementation | None:
    """On a GPU, tokamax picks the best that the card has. Only Triton can be lowered without one."""
    return None if jax.default_backend() == "gpu" else "triton"


def suits_attention(q_BLHK: jax.Array) -> bool:
    return q_BLHK.shape[1] % _BLOCK == 0


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions_BL: jax.Array, window: int | None) -> jax.Array:
    index = jnp.arange(q.shape[1])
    same_document_B1LL = index >= (index - positions_BL)[:, None, :, None]
    return tokamax.dot_product_attention(
        q,
        k,
        v,
        mask=same_document_B1LL,
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
        implementation=_implementation(),
    )


def suits_product(x_MD: jax.Array, weights_EDF: jax.Array) -> bool:
    return all(size % _BLOCK == 0 for size in weights_EDF.shape[1:])


def grouped_product(x_MD: jax.Array, weights_EDF: jax.Array, sizes_E: jax.Array) -> jax.Array:
    # The Triton kernel gives a group without rows a gradient from its neighbour's. This sets it to zero.
    weights_EDF = jnp.where(sizes_E[:, None, None] > 0, weights_EDF, 0)
    return tokamax.ragged_dot(x_MD, weights_EDF, sizes_E, implementation=_implementation())
