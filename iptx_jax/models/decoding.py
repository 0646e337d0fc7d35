"""Cached decoding: a batch of prompts goes in, and each is continued or has its continuations scored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from iptx_jax.models.attention import Past
from iptx_jax.models.decoder import Decoder, Layer
from iptx_jax.models.layers import Norm
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import batch_shards
from iptx_jax.models.spec import LayerKind, Spec
from iptx_jax.settings import Sampling

# Lengths are rounded up to blocks, so that few shapes are compiled.
_PROMPT_BLOCK = 16
_CHOICE_BLOCK = 4
_TOKENS_AT_ONCE = 256  # Of a long prompt.
_SLOT_BLOCK = 128

# A layer at a time, so each kind is compiled once and no weights are copied out of a stack at every token.
_apply_layer = jax.jit(Layer.__call__, static_argnums=4, donate_argnums=5)
_copy = jax.jit(partial(jax.tree.map, jnp.copy))
_embed = jax.jit(Decoder.embed, static_argnums=3)


def _settled(result: Any) -> Any:
    """Simulated CPU devices share a few threads, and deadlock if programs with collectives queue up."""
    return jax.block_until_ready(result) if jax.default_backend() == "cpu" else result


@partial(jax.jit, static_argnums=2)
def _unstack(stack: Layer, index: int, dtype: str) -> Layer:
    return jax.tree.map(lambda x: x[index].astype(dtype if x.ndim > 2 else x.dtype), stack)


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _empty_past(spec: Spec, kind: LayerKind, batch: int, slots: int, dtype: str) -> Any:
    if kind.mixer != "attention":
        return jnp.zeros((batch, spec.taps, spec.width), dtype)
    shape = (batch, spec.kv_heads, slots, spec.head_width)
    return Past(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), jnp.int32))


@partial(jax.jit, out_shardings=P())
def _loss(norm: Norm, head_VD: jax.Array, x_BLD: jax.Array, targets_BL: jax.Array) -> jax.Array:
    logits_BLV = jnp.einsum("bld,vd->blv", norm(x_BLD), head_VD, preferred_element_type="float32")
    right_BL = jnp.take_along_axis(logits_BLV, targets_BL[..., None], -1)[..., 0]
    return jnp.where(targets_BL < 0, 0, jax.nn.logsumexp(logits_BLV, -1) - right_BL).sum(-1)


@partial(jax.jit, static_argnums=3, out_shardings=P())
def _choose(norm: Norm, head_VD: jax.Array, x_BLD: jax.Array, sampling: Sampling, step: int) -> jax.Array:
    logits = jnp.einsum("bd,vd->bv", norm(x_BLD[:, -1]), head_VD, preferred_element_type="float32")
    if not sampling.temperature:
        return logits.argmax(-1)
    key, logits = jax.random.fold_in(jax.random.key(sampling.seed), step), logits / sampling.temperature
    if not sampling.top_k and sampling.top_p == 1:
        return jax.random.categorical(key, logits)
    best, ids = jax.lax.top_k(logits, min(sampling.top_k or len(head_VD), len(head_VD)))
    shares = jax.nn.softmax(best)
    best = jnp.where(shares.cumsum(-1) - shares < sampling.top_p, best, -jnp.inf)
    return jnp.take_along_axis(ids, jax.random.categorical(key, best)[:, None], -1)[:, 0]


class Decoding:
    """A model laid out for decoding. Rows past `size` belong to no token, and are never chosen."""

    def __init__(self, model: Decoder, size: int, layout: Layout) -> None:
        self.spec, self.shards = model.spec, batch_shards(layout.mesh)
        self._compute = compute = replace(layout.compute, kernels="plain")  # The tuned ones want large shapes.
        stacks = zip(model.layers, model.spec.groups, strict=True)
        self._layers = [
            _settled(_unstack(stack, index, compute.dtype)) for stack, run in stacks for index in range(len(run))
        ]
        self._head = _settled(jax.jit(lambda table: table.whole()[:size].astype(compute.dtype))(model.output_table))
        self._ends = nnx.clone(model)
        self._ends.layers = nnx.List()

    def _advance(self, ids_BL: np.ndarray, positions_BL: np.ndarray, pasts: list[Any]) -> jax.Array:
        x_BLD, turn = _settled(_embed(self._ends, ids_BL, positions_BL, self._compute))
        for index, layer in enumerate(self._layers):
            x_BLD, pasts[index] = _settled(_apply_layer(layer, x_BLD, positions_BL, turn, self._compute, pasts[index]))
        return x_BLD

    def _read(self, prompts: Sequence[list[int]], batch: int, room: int) -> tuple[Any, np.ndarray, list[Any]]:
        """The last block's states, each row's next position, and the pasts, with `room` for more tokens.

        Each prompt ends at the same slot. The padding before it is another document, so it is not seen.
        """
        longest, x_BLD = max(map(len, prompts)), None
        block = max(_PROMPT_BLOCK, _TOKENS_AT_ONCE * self.shards // batch if longest > _TOKENS_AT_ONCE else 0)
        length = longest + -longest % block
        ids, positions = np.zeros((2, batch, length), np.int32)
        following = np.zeros((batch, 1), np.int32)
        for row, prompt in enumerate(prompts):
            span = row, slice(length - len(prompt), None)
            ids[span], positions[span], following[row] = prompt, range(len(prompt)), len(prompt)
        slots = length + room + -(length + room) % _SLOT_BLOCK
        pasts = [_empty_past(self.spec, kind, batch, slots, self._compute.dtype) for kind in self.spec.layers]
        for first in range(0, length, block):
            x_BLD = self._advance(ids[:, first : first + block], positions[:, first : first + block], pasts)
        return x_BLD, following, pasts

    def losses(self, contexts: Sequence[list[int]], choices: Sequence[list[list[int]]], batch: int) -> list[np.ndarray]:
        """The loss of each context's choices, in nats. A context is read once, however many choices it has."""
        longest = max(len(choice) for each in choices for choice in each)
        block = min(_CHOICE_BLOCK, 1 << (longest - 1).bit_length())
        _, following, pasts = self._read([context[:-1] for context in contexts], batch, longest + block)
        totals = np.zeros((batch, max(map(len, choices))))
        for index in range(totals.shape[1]):
            rows = {row: each[index] for row, each in enumerate(choices) if index < len(each)}
            ids, branch = np.full((batch, longest + block + 1), -1, np.int32), _copy(pasts)
            for row, choice in rows.items():
                ids[row, : len(choice) + 1] = contexts[row][-1], *choice
            for first in range(0, max(map(len, rows.values())), block):
                window, positions = ids[:, first : first + block + 1], following + first + np.arange(block, dtype="i4")
                x_BLD = self._advance(window[:, :-1].clip(0), positions, branch)
                totals[:, index] += np.asarray(_loss(self._ends.final_norm, self._head, x_BLD, window[:, 1:]))
        return [total[: len(each)] for total, each in zip(totals, choices, strict=False)]

    def steps(self, prompts: Sequence[list[int]], count: int, sampling: Sampling) -> Iterator[np.ndarray]:
        x_BLD, following, pasts = self._read(prompts, len(prompts) + -len(prompts) % self.shards, count)
        for step in range(count):
            chosen = np.asarray(_choose(self._ends.final_norm, self._head, x_BLD, sampling, step), np.int32)
            yield chosen[: len(prompts)]
            if step + 1 < count:
                x_BLD = self._advance(chosen[:, None], following + step, pasts)

    def complete(
        self, prompts: Sequence[list[int]], count: int, sampling: Sampling, stop_ids: Sequence[int]
    ) -> list[list[int]]:
        """Up to `count` ids after each prompt, without the stop token."""
        replies: list[list[int]] = [[] for _ in prompts]
        going = np.ones(len(prompts), bool)
        for chosen in self.steps(prompts, count, sampling):
            going &= ~np.isin(chosen, stop_ids)
            if not going.any():
                break
            for row in np.flatnonzero(going):
                replies[row].append(int(chosen[row]))
        return replies
