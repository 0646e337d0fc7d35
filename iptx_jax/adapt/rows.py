"""The swap: gives a model a row for each new token, the mean of its old pieces' rows."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layers import Buffer
from iptx_jax.models.sharding import constrain_by_rule


def _mean_of_pieces(table: jax.Array, pieces_NP: jax.Array) -> jax.Array:
    """`pieces_NP` is padded with -1. A piece that has no row counts as the mean of all rows."""
    overall = table.mean(0, dtype=jnp.float32)

    def add(total: jax.Array, piece_N1: jax.Array) -> tuple[jax.Array, None]:
        rows = jnp.where(piece_N1 < len(table), table[piece_N1[:, 0]], overall)
        return total + jnp.where(piece_N1 >= 0, rows, 0), None

    total, _ = jax.lax.scan(add, jnp.zeros((len(pieces_NP), table.shape[1])), pieces_NP.T[..., None])
    return total / jnp.sum(pieces_NP >= 0, 1, keepdims=True)


@jax.jit
def _grow(weight: jax.Array, old_ids: jax.Array, pieces_NP: jax.Array) -> tuple[jax.Array, jax.Array]:
    return constrain_by_rule("table/weight", weight[old_ids]), constrain_by_rule(
        "table/new", _mean_of_pieces(weight, pieces_NP)
    )


def add_rows(model: Decoder, base_size: int, pieces: Mapping[int, Sequence[int]]) -> Decoder:
    """A model whose tables cover the base tokenizer's `base_size` ids and the new ids in `pieces`.

    Base tokens that the base had no row for become new rows too. Spare rows that no id takes stay as they are.
    """
    rows = model.spec.rows
    pieces = {token: [token] for token in range(rows, base_size)} | dict(pieces)
    if not pieces:
        return model
    new_ids = np.array(list(pieces))
    old_ids = np.setdiff1d(np.arange(rows), new_ids)
    padded = np.full((len(pieces), max(map(len, pieces.values()))), -1, np.int32)
    for row, found in zip(padded, pieces.values(), strict=True):
        row[: len(found)] = found
    row_of_id = np.argsort(np.concatenate([old_ids, new_ids])).astype(np.int32)
    model = nnx.clone(model)
    for table in model.token_tables:
        old, new = _grow(table.weight.get_value(), old_ids, padded)
        table.weight, table.new = nnx.Param(old), nnx.Param(new)
        table.row_of_id = Buffer(jax.jit(lambda x: constrain_by_rule("table/row_of_id", x))(row_of_id))
    return model
