"""Next-token cross-entropy, a chunk of tokens at a time, so that full logits never exist."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from iptx_jax.adapt.batches import NO_TARGET, Batch
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.kernels.plain import outer_sum, product
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import AXES, BATCH, on_each_device
from iptx_jax.models.table import Table, take_rows

type Parts = tuple[jax.Array, ...]  # A head's old rows, then its new ones if it has any.

_TOKENS = P(BATCH, "tensor")  # Every device takes its own tokens, with the whole head.


class Targets(NamedTuple):
    """Rows of the head. With soft targets, `shares` of each token's weight is spread over the `drawn` rows."""

    rows: Any
    drawn: Any = None
    shares: Any = None


def _in_chunks(hidden: jax.Array, targets: Targets, limit: int) -> tuple[jax.Array, Targets]:
    count = -(-targets.rows.size // limit)
    padding = -targets.rows.size % count

    def split(x: jax.Array, fill: int = 0) -> jax.Array:
        x = jnp.pad(x.reshape(-1, *x.shape[2:]), [(0, padding)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)
        return x.reshape(count, -1, *x.shape[1:])

    return split(hidden), Targets(split(targets.rows, NO_TARGET), *jax.tree.map(split, targets[1:]))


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


def _logit_gradients(probabilities_TV: jax.Array, targets: Targets, first: int) -> jax.Array:
    """For the part of the head that starts at row `first`."""
    tokens, size = probabilities_TV.shape
    right_TV = targets.rows[:, None] == first + jnp.arange(size)
    if targets.drawn is None:
        return probabilities_TV - right_TV
    shares_T1, columns_TK = targets.shares[:, None], jnp.where(targets.drawn < first, size, targets.drawn - first)
    places = (probabilities_TV - right_TV * (1 - shares_T1)).at[jnp.arange(tokens)[:, None], columns_TK]
    return places.add(-shares_T1 / columns_TK.shape[1], mode="drop")


def _loss_and_gradients(chunk: int, parts: Parts, hidden: jax.Array, targets: Targets) -> tuple[Any, Any]:
    """Takes the gradients while each chunk's logits are at hand, which saves computing them twice.

    A frozen part's gradient is never used, so the compiler drops its matrix product.
    """

    def visit(d_parts: Parts, inputs: tuple[jax.Array, Targets]) -> tuple[Parts, Any]:
        hidden_TD, wanted = inputs
        loss_T, odds, total_T = _softmax(parts, hidden_TD, wanted.rows)
        factor_T1, d_hidden_TD = ((wanted.rows != NO_TARGET) / total_T)[:, None], jnp.zeros_like(hidden_TD)
        first, summed = 0, []
        for part, d_part, odds_TV in zip(parts, d_parts, odds, strict=True):
            d_logits_TV = _logit_gradients(odds_TV * factor_T1, wanted, first).astype(part.dtype)
            d_hidden_TD += product(d_logits_TV, part)
            summed.append(d_part + outer_sum(hidden_TD, d_logits_TV))
            first += len(part)
        return tuple(summed), (loss_T, d_hidden_TD)

    zeros = tuple(jnp.zeros(part.shape[::-1]) for part in parts)
    d_parts, (losses, d_hidden) = jax.lax.scan(visit, zeros, _in_chunks(hidden, targets, chunk))
    gradients = tuple(d_part.T.astype(hidden.dtype) for d_part in d_parts), _unchunk(d_hidden, hidden)
    return (losses.sum()[None], _unchunk(losses, targets.rows)), gradients


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed_loss(chunk: int, parts: Parts, hidden: jax.Array, targets: Targets) -> tuple[jax.Array, jax.Array]:
    return _loss_and_gradients(chunk, parts, hidden, targets)[0]


_summed_loss.defvjp(
    _loss_and_gradients,
    lambda _, gradients, scales: (*jax.tree.map(lambda x: (x * scales[0]).astype(x.dtype), gradients), None),
)


def head_targets(head: Table, targets_BL: jax.Array) -> Targets:
    return Targets(jnp.where(targets_BL == NO_TARGET, NO_TARGET, head.rows(targets_BL)))


def summed_loss(parts: Parts, hidden: jax.Array, targets: Targets, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """In nats: the sum, and each token's. Soft targets change the sum's gradient, and neither value."""
    local = on_each_device(partial(_summed_loss, layout.loss_chunk), (P(), _TOKENS, _TOKENS), (P(AXES), _TOKENS))
    sums, losses_BL = local(parts, hidden, targets)
    return sums.sum(), jax.lax.stop_gradient(losses_BL)


def token_scores(model: Decoder, batch: Batch, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """For each token with a target: its loss in nats, and the probability that went to new rows."""

    def local(parts: Parts, hidden: jax.Array, targets: Targets) -> tuple[jax.Array, jax.Array]:
        def visit(inputs: tuple[jax.Array, Targets]) -> tuple[jax.Array, jax.Array]:
            loss_T, odds, total_T = _softmax(parts, inputs[0], inputs[1].rows)
            return loss_T, (inputs[1].rows != NO_TARGET) * sum(each.sum(-1) for each in odds[1:]) / total_T

        losses, moved = jax.lax.map(visit, _in_chunks(hidden, targets, layout.loss_chunk))
        return _unchunk(losses, targets.rows), _unchunk(moved, targets.rows)

    head, compute = model.output_table, replace(layout.compute, unroll=False)  # Only gradients gain from it.
    inputs = head.parts(compute.dtype), model(batch.ids, batch.positions, compute), head_targets(head, batch.targets)
    return on_each_device(local, (P(), _TOKENS, _TOKENS), (_TOKENS, _TOKENS))(*inputs)
