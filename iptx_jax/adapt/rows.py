"""The swap: gives a model a row for each new token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from iptx_jax.adapt.cache import TokenCache
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layers import Buffer
from iptx_jax.models.sharding import constrain_by_rule
from iptx_jax.tokenizer.vocabulary import Vocabulary

type Pieces = Mapping[int, Sequence[int]]  # For each new id, the base's ids that it stands for.

_COUNTED_TOKENS = 2**22  # Of each source, for the pieces' frequencies.


@dataclass(frozen=True)
class Initialiser:
    kind: str = "pieces"
    weights: np.ndarray | None = None  # Of each base id, where it is a piece. None weighs them alike.
    seed: int = 0


def _frequencies(pieces: Pieces, size: int, caches: Sequence[TokenCache]) -> np.ndarray:
    """How often each base id occurs in the cached text, alone or inside a new token."""
    ids = np.concatenate([cache.read(0, min(len(cache), _COUNTED_TOKENS)) for cache in caches])
    uses = np.bincount(ids[ids >= 0], minlength=size + len(pieces))
    counts = np.where(np.isin(np.arange(size), list(pieces)), 0, uses[:size])
    for token, parts in pieces.items():
        np.add.at(counts, list(parts), uses[token])
    return counts + 1


def make_initialiser(
    kind: str, seed: int, pieces: Pieces, base: Vocabulary, caches: Sequence[TokenCache]
) -> Initialiser:
    if kind == "frequency":
        return Initialiser("pieces", _frequencies(pieces, len(base), caches))
    if kind == "length":
        return Initialiser("pieces", np.array([max(1, len(base.raw(token))) for token in base.tokens]))
    return Initialiser(kind, seed=seed)


def _weighted_sum(table: jax.Array, overall: jax.Array, pieces_NP: jax.Array, shares_NP: jax.Array) -> jax.Array:
    """A piece that has no row counts as `overall`."""

    def add(total: jax.Array, column: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        piece_N, share_N = column
        return total + share_N[:, None] * jnp.where((piece_N < len(table))[:, None], table[piece_N], overall), None

    return jax.lax.scan(add, jnp.zeros((len(pieces_NP), table.shape[1])), (pieces_NP.T, shares_NP.T))[0]


@partial(jax.jit, static_argnames="kind")
def _grow(
    weight: jax.Array, old_ids: jax.Array, pieces_NP: jax.Array, shares_NP: jax.Array, seed: int, kind: str
) -> tuple[jax.Array, jax.Array]:
    overall, shape = weight.mean(0, dtype=jnp.float32), (len(pieces_NP), weight.shape[1])
    new = {
        "random": lambda: weight.std(dtype=jnp.float32) * jax.random.normal(jax.random.key(seed), shape),
        "zero": lambda: jnp.zeros(shape),
        "mean": lambda: jnp.broadcast_to(overall, shape),
        "pieces": lambda: _weighted_sum(weight, overall, pieces_NP, shares_NP),
    }[kind]()
    return constrain_by_rule("table/weight", weight[old_ids]), constrain_by_rule("table/new", new)


def add_rows(
    model: Decoder, base_size: int, pieces: Pieces, initialisers: Sequence[Initialiser] = (Initialiser(),) * 2
) -> Decoder:
    """A model whose tables cover the base tokenizer's `base_size` ids and the new ids in `pieces`.

    `initialisers` are the input rows' and an untied head's. Base tokens that the base had no row for become new
    rows too. Spare rows that no id takes stay as they are.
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
    for index, (table, start) in enumerate(zip(model.token_tables, initialisers, strict=False)):
        weights = (padded >= 0) * (1 if start.weights is None else start.weights[padded])
        shares = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        old, new = _grow(table.weight.get_value(), old_ids, padded, shares, start.seed ^ index << 30, start.kind)
        table.weight, table.new = nnx.Param(old), nnx.Param(new)
        table.row_of_id = Buffer(jax.jit(lambda x: constrain_by_rule("table/row_of_id", x))(row_of_id))
    return model
