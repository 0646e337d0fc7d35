"""Causal attention within each packed document."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from iptx_jax.models import kernels
from iptx_jax.models.layers import Linear, Norm
from iptx_jax.models.spec import Compute, Rope, Spec

type Turn = tuple[jax.Array, jax.Array] | None


def frequencies(rope: Rope, head_width: int) -> np.ndarray:
    plain = rope.base ** -(np.arange(0, head_width, 2) / head_width)
    if rope.factor == 1:
        return plain.astype(np.float32)
    kept = np.interp(plain / (2 * np.pi), [1 / rope.stretched_from, 1 / rope.kept_up_to], [0, 1])
    return (plain * (kept + (1 - kept) / rope.factor)).astype(np.float32)


def rotation(spec: Spec, positions_BL: jax.Array) -> Turn:
    """RoPE's cosines and sines, which every layer shares."""
    if spec.rope is None:
        return None
    angles = positions_BL[..., None, None] * frequencies(spec.rope, spec.head_width)
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x_BLHK: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x_BLHK, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x_BLHK.dtype)


class Past(NamedTuple):
    """The keys and values seen so far, in the first `length` slots."""

    keys_BHSK: jax.Array
    values_BHSK: jax.Array
    length: jax.Array

    def extended(self, k: jax.Array, v: jax.Array) -> Past:
        keys = jax.lax.dynamic_update_slice_in_dim(self.keys_BHSK, k.swapaxes(1, 2), self.length, 2)
        values = jax.lax.dynamic_update_slice_in_dim(self.values_BHSK, v.swapaxes(1, 2), self.length, 2)
        return Past(keys, values, self.length + k.shape[1])

    def attend(self, q: jax.Array, positions_BL: jax.Array, window: int | None) -> jax.Array:
        """For the queries of the newest slots."""
        batch, length, _, width = q.shape
        back_LS = self.length - length + jnp.arange(length)[:, None] - jnp.arange(self.keys_BHSK.shape[2])
        reach_BL = positions_BL if window is None else jnp.minimum(positions_BL, window - 1)
        seen_B1L1S = ((back_LS >= 0) & (back_LS <= reach_BL[..., None]))[:, None, :, None]
        q_BLHGK = (q * width**-0.5).reshape(batch, length, self.keys_BHSK.shape[1], -1, width)
        scores = jnp.einsum("blhgk,bhsk->bhlgs", q_BLHGK, self.keys_BHSK, preferred_element_type="float32")
        shares = jax.nn.softmax(jnp.where(seen_B1L1S, scores, -jnp.inf)).astype(q.dtype)
        return jnp.einsum("bhlgs,bhsk->blhgk", shares, self.values_BHSK)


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
        self, x_BLD: jax.Array, positions_BL: jax.Array, turn: Turn, compute: Compute, past: Past | None
    ) -> tuple[jax.Array, Past | None]:
        heads = (*x_BLD.shape[:2], -1, self.head_width)
        q, k, v = (projection(x_BLD).reshape(heads) for projection in (self.query, self.key, self.value))
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if turn is not None:
            q, k = _rotate(q, *turn), _rotate(k, *turn)
        if past is None:
            mixed_BLHK = kernels.attend(q, k, v, positions_BL, self.window, compute)
        else:
            past = past.extended(k, v)
            mixed_BLHK = past.attend(q, positions_BL, self.window)
        return self.output(mixed_BLHK.reshape(*x_BLD.shape[:2], -1)), past
