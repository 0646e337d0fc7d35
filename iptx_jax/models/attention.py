"""Causal attention within each packed document."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from iptx_jax.models import kernels
from iptx_jax.models.layers import Linear, Norm
from iptx_jax.models.spec import Compute, Rope, Spec


def _frequencies(rope: Rope, head_width: int) -> np.ndarray:
    frequencies = rope.base ** -(np.arange(0, head_width, 2) / head_width)
    if rope.factor == 1:
        return frequencies.astype(np.float32)
    kept = np.interp(frequencies / (2 * np.pi), [1 / rope.stretched_from, 1 / rope.kept_up_to], [0, 1])
    return (frequencies * (kept + (1 - kept) / rope.factor)).astype(np.float32)


def rotation(spec: Spec, positions_BL: jax.Array) -> tuple[jax.Array, jax.Array] | None:
    """RoPE's cosines and sines, which every layer shares."""
    if spec.rope is None:
        return None
    angles = positions_BL[..., None, None] * _frequencies(spec.rope, spec.head_width)
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x_BLHK: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x_BLHK, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x_BLHK.dtype)


class Attention(nnx.Module):
    def __init__(self, spec: Spec, window: int | None, rngs: nnx.Rngs) -> None:
        self.head_width, self.window = spec.head_width, window
        self.query = Linear(spec.width, spec.heads * spec.head_width, spec.qkv_bias, rngs)
        self.key = Linear(spec.width, spec.kv_heads * spec.head_width, spec.qkv_bias, rngs)
        self.value = Linear(spec.width, spec.kv_heads * spec.head_width, spec.qkv_bias, rngs)
        self.output = Linear(spec.heads * spec.head_width, spec.width, spec.output_bias, rngs)
        self.query_norm = Norm(spec, spec.head_width) if spec.qk_norm else None
        self.key_norm = Norm(spec, spec.head_width) if spec.qk_norm else None

    def __call__(
        self, x_BLD: jax.Array, positions_BL: jax.Array, turn: tuple[jax.Array, jax.Array] | None, compute: Compute
    ) -> jax.Array:
        heads = (*x_BLD.shape[:2], -1, self.head_width)
        q, k, v = (projection(x_BLD).reshape(heads) for projection in (self.query, self.key, self.value))
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if turn is not None:
            q, k = _rotate(q, *turn), _rotate(k, *turn)
        mixed_BLHK = kernels.attend(q, k, v, positions_BL, self.window, compute)
        return self.output(mixed_BLHK.reshape(*x_BLD.shape[:2], -1))
