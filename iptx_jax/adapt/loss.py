"""Next-token cross-entropy, a chunk of tokens at a time, so that full logits never exist."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from iptx_jax.adapt.batches import NO_TARGET, Batch
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.kernels.plain import outer_sum
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import AXES, BATCH, on_each_device
from iptx_jax.models.spec import Compute
from iptx_jax.models.table import take_rows

Parts = tuple[jax.Array, ...]  # A head's old rows, then its new ones if it has any.

_TOKENS = P(BATCH, "tensor")  # Every device takes its own tokens, with the whole head.


def _in_chunks(hidden: jax.Array, rows: jax.Array, limit: int) -> tuple[jax.Array, jax.Array]:
    count = -(-rows.size // limit)
    padding = -rows.size % count
    hidden = jnp.pad(hidden.reshape(rows.size, -1), ((0, padding), (0, 0)))
    rows = jnp.pad(rows.ravel(), (0, padding), constant_values=NO_TARGET)
    return hidden.reshape(count, -1, hidden.shape[-1]), rows.reshape(count, -1)


def _unchunk(chunks: jax.Array, like: jax.Array) -> jax.Array:
    return chunks.ravel()[: like.size].reshape(like.shape)


def _softmax(parts: Parts, hidden_TD: jax.Array, rows_T: jax.Array) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    """Each token's loss; each part's probabilities, times a factor for each token; and that factor."""
    logits = [jnp.einsum("td,vd->tv", hidden_TD, part, preferred_element_type="float32") for part in parts]
    top_T1 = jnp.max(jnp.stack([each.max(-1, keepdims=True) for each in logits]), 0)
    odds = [jnp.exp(each - top_T1) for each in logits]
    total_T = jnp.sum(jnp.stack([each.sum(-1) for each in odds]), 0)
    right_T = jnp.sum(hidden_TD.astype(jnp.float32) * take_rows(parts, rows_T), -1)
    return jnp.where(rows_T == NO_TARGET, 0, jnp.log(total_T) + top_T1[:, 0] - right_T), odds, total_T


def _loss_and_gradients(chunk: int, parts: Parts, hidden: jax.Array, rows: jax.Array) -> tuple[jax.Array, Any]:
    """Takes the gradients while each chunk's logits are at hand, which saves computing them twice.

    A frozen part's gradient is never used, so the compiler drops its matrix product.
    """

    def visit(d_parts: Parts, inputs: tuple[jax.Array, jax.Array]) -> tuple[Parts, Any]:
        hidden_TD, rows_T = inputs
        loss_T, odds, total_T = _softmax(parts, hidden_TD, rows_T)
        counted_T1, d_hidden_TD = (rows_T != NO_TARGET)[:, None], jnp.zeros_like(hidden_TD)
        first, summed = 0, []
        for part, d_part, odds_TV in zip(parts, d_parts, odds, strict=True):
            right_TV = rows_T[:, None] == first + jnp.arange(len(part))
            d_logits_TV = (odds_TV * (counted_T1 / total_T[:, None]) - right_TV).astype(part.dtype)
            d_hidden_TD += d_logits_TV @ part
            summed.append(d_part + outer_sum(hidden_TD, d_logits_TV))
            first += len(part)
        return tuple(summed), (loss_T.sum(), d_hidden_TD)

    zeros = tuple(jnp.zeros(part.shape[::-1]) for part in parts)
    d_parts, (losses, d_hidden) = jax.lax.scan(visit, zeros, _in_chunks(hidden, rows, chunk))
    return losses.sum()[None], (tuple(d_part.T.astype(hidden.dtype) for d_part in d_parts), _unchunk(d_hidden, hidden))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed_loss(chunk: int, parts: Parts, hidden: jax.Array, rows: jax.Array) -> jax.Array:
    return _loss_and_gradients(chunk, parts, hidden, rows)[0]


_summed_loss.defvjp(
    _loss_and_gradients,
    lambda _, gradients, scale: (*jax.tree.map(lambda x: (x * scale).astype(x.dtype), gradients), None),
)


def _head_inputs(model: Decoder, batch: Batch, compute: Compute) -> tuple[Parts, jax.Array, jax.Array]:
    head = model.output_table
    rows_BL = jnp.where(batch.targets == NO_TARGET, NO_TARGET, head.rows(batch.targets))
    return head.parts(compute.dtype), model(batch.ids, batch.positions, compute), rows_BL


def summed_loss(model: Decoder, batch: Batch, layout: Layout) -> jax.Array:
    """In nats, over every token that has a target."""
    local = on_each_device(partial(_summed_loss, layout.loss_chunk), (P(), _TOKENS, _TOKENS), P(AXES))
    return local(*_head_inputs(model, batch, layout.compute)).sum()


def token_scores(model: Decoder, batch: Batch, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """For each token with a target: its loss in nats, and the probability that went to new rows."""

    def local(parts: Parts, hidden: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        def visit(inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            loss_T, odds, total_T = _softmax(parts, *inputs)
            return loss_T, (inputs[1] != NO_TARGET) * sum(each.sum(-1) for each in odds[1:]) / total_T

        losses, moved = jax.lax.map(visit, _in_chunks(hidden, rows, layout.loss_chunk))
        return _unchunk(losses, rows), _unchunk(moved, rows)

    inputs = _head_inputs(model, batch, replace(layout.compute, unroll=False))  # Only gradients gain from it.
    return on_each_device(local, (P(), _TOKENS, _TOKENS), (_TOKENS, _TOKENS))(*inputs)
