"""The loss of many sequences, each scored alone, packed into few rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from iptx_jax.adapt.batches import NO_TARGET, Batch, distribute
from iptx_jax.adapt.loss import token_scores
from iptx_jax.console import track
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import batch_shards

WINDOW = 1024
_SHORTEST_ROW = 256


class Continuation(NamedTuple):
    context: list[int]  # Never empty.
    scored: list[int]


def shared_length(context: list[int], whole: list[int]) -> int:
    """How many of a context's ids stay once its text goes on. A token may span the seam."""
    pairs = enumerate(zip(context, whole[:-1], strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(context), len(whole) - 1))


class _Window(NamedTuple):
    owner: int
    ids: np.ndarray
    targets: np.ndarray


@partial(jax.jit, static_argnums=2, out_shardings=P())
def batch_scores(model: Decoder, batches: Batch, layout: Layout) -> jax.Array:
    """[micro-batches, 2, rows, length]: each token's loss, and the probability that new rows got."""
    return jax.lax.map(lambda batch: jnp.stack(token_scores(model, batch, layout)), batches)


def _windows(sequences: Sequence[Continuation], length: int) -> Iterator[_Window]:
    """Every scored token is predicted exactly once. A context that does not fit loses its start."""
    for owner, (context, scored) in enumerate(sequences):
        context = context[-max(length + 1 - len(scored), length // 2, 1) :]
        ids = np.array([*context, *scored][:-1], np.int32)
        targets = np.array([NO_TARGET] * (len(context) - 1) + scored, np.int32)
        for first in range(0, len(ids), length):
            yield _Window(owner, ids[first : first + length], targets[first : first + length])


def _pack(windows: list[_Window], length: int) -> list[list[_Window]]:
    """Fills each row with the longest windows that still fit."""
    by_size: list[list[_Window]] = [[] for _ in range(length + 1)]
    for window in windows:
        by_size[len(window.ids)].append(window)
    rows: list[list[_Window]] = []
    while any(by_size):
        rows.append([])
        room = length
        for size in range(length, 0, -1):
            while by_size[size] and size <= room:
                rows[-1].append(by_size[size].pop())
                room -= size
    return rows


def _as_batch(rows: Sequence[list[_Window]], length: int, wanted: range) -> Batch:
    batch = Batch.empty(len(wanted), length)
    for row, windows in enumerate(rows[wanted.start : wanted.stop]):
        span = row, slice(sum(len(window.ids) for window in windows))
        batch.ids[span] = np.concatenate([window.ids for window in windows])
        batch.positions[span] = np.concatenate([np.arange(len(window.ids)) for window in windows])
        batch.targets[span] = np.concatenate([window.targets for window in windows])
    return batch


def sequence_scores(model: Decoder, sequences: Sequence[Continuation], layout: Layout, label: str) -> np.ndarray:
    """[sequences, 2]: the summed loss in nats, and the summed probability that new rows got."""
    windows = list(_windows(sequences, min(WINDOW, model.spec.context)))
    # Few row lengths mean few compilations, and short rows waste less on attention.
    length = max(_SHORTEST_ROW, 2 ** math.ceil(math.log2(max((len(each.ids) for each in windows), default=1))))
    length += -length % layout.mesh.shape["tensor"]
    rows = _pack(windows, length)
    size = batch_shards(layout.mesh) * max(1, layout.micro_batch_tokens // length)
    sums = np.zeros((len(sequences), 2))
    for group in track(list(itertools.batched(rows, size, strict=False)), label):
        batch = distribute(partial(_as_batch, group, length), (1, size, length), layout)
        scores = np.asarray(batch_scores(model, batch, layout), float)[0].transpose(1, 2, 0)
        for row, row_scores in zip(group, scores, strict=False):
            starts = np.cumsum([0] + [len(window.ids) for window in row[:-1]])
            np.add.at(sums, [window.owner for window in row], np.add.reduceat(row_scores, starts))
    return sums
