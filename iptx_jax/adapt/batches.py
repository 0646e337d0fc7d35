"""Batches of packed documents, each a pure function of the seed and the step."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from iptx_jax.adapt.cache import BOUNDARY, TokenCache
from iptx_jax.corpus.sources import Source
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import BATCH
from iptx_jax.settings import Stage

NO_TARGET = -1


class Batch(NamedTuple):
    ids: Any
    positions: Any  # In the document, so 0 starts one.
    targets: Any

    @classmethod
    def empty(cls, rows: int, length: int) -> "Batch":
        ids, positions = np.zeros((2, rows, length), np.int32)
        return cls(ids, positions, np.full((rows, length), NO_TARGET, np.int32))


@dataclass(frozen=True)
class Corpus:
    """The sources with their caches, and the ids that frame a document."""

    sources: Sequence[Source]
    caches: Sequence[TokenCache]
    start_id: int
    end_id: int

    def shares(self, keep_share: float) -> list[float]:
        """Of tokens. Kept text has `keep_share` in all, and within each kind the weights divide it."""
        totals = {kept: sum(each.weight for each in self.sources if each.kept == kept) for kept in (False, True)}
        keep_share = keep_share if totals[True] else 0
        return [
            (keep_share if each.kept else 1 - keep_share) * each.weight / totals[each.kept] for each in self.sources
        ]

    def stage_tokens(self, stage: Stage) -> float:
        if stage.passes is None:
            return stage.tokens
        sizes = zip(self.sources, self.caches, self.shares(stage.keep_share), strict=True)
        tokens, shares = zip(*((len(cache), share) for source, cache, share in sizes if not source.kept), strict=True)
        return stage.passes * sum(tokens) / (sum(shares) or 1)


def count_steps(stage: Stage, tokens: float, batch_tokens: int) -> int:
    return math.ceil(tokens / batch_tokens) if stage.steps is None else stage.steps


def distribute(rows_of: Callable[[range], Batch], shape: tuple[int, int, int], layout: Layout) -> Batch:
    """A batch of [micro-batches, rows, length] on the mesh. A host asks `rows_of` for its own rows only."""
    count, rows, _ = shape

    @functools.cache
    def read(start: int, stop: int) -> np.ndarray:
        return np.stack([rows_of(range(first + start, first + stop)) for first in range(0, count * rows, rows)], 1)

    def shard(field: int, index: Any) -> np.ndarray:
        return read(*index[1].indices(rows)[:2])[field]

    sharding = NamedSharding(layout.mesh, P(None, BATCH))
    return Batch(
        *(jax.make_array_from_callback(shape, sharding, functools.partial(shard, field)) for field in range(3))
    )


class Mixture:
    """Each row is a full window of one source, so shares of rows are shares of tokens."""

    def __init__(self, corpus: Corpus, keep_share: float, batch_size: int, seq_len: int, seed: int) -> None:
        self.corpus, self.batch_size, self.seq_len = corpus, batch_size, seq_len
        shares = {index: share for index, share in enumerate(corpus.shares(keep_share)) if share}
        windows = [
            grain.MapDataset.range(0, len(corpus.caches[index]), seq_len)
            .shuffle(seed)
            .repeat()
            .map(lambda start, index=index: (index, start))
            for index in shares
        ]
        self._windows = grain.MapDataset.mix(windows, list(shares.values()))

    def _locate(self, step: int, rows: range) -> list[Any]:
        return [self._windows[step * self.batch_size + row] for row in rows if row < self.batch_size]

    def tokens_by_source(self, step: int) -> dict[str, int]:
        rows = Counter(source for source, _ in self._locate(step, range(self.batch_size)))
        return {source.name: rows[index] * self.seq_len for index, source in enumerate(self.corpus.sources)}

    def rows(self, step: int, rows: range) -> Batch:
        """Rows past the batch size are padding, which lets any batch size suit any mesh."""
        batch, caches = Batch.empty(len(rows), self.seq_len), self.corpus.caches
        if not (located := self._locate(step, rows)):
            return batch
        with ThreadPoolExecutor(32) as pool:
            # An object store answers slowly, but many requests at once.
            each = pool.map if any(cache.remote for cache in caches) else map
            windows = np.stack(list(each(lambda at: caches[at[0]].read(at[1], self.seq_len + 1), located)))
        inputs, targets, offsets = windows[:, :-1], windows[:, 1:], np.arange(self.seq_len)
        first_ids = np.where(inputs == BOUNDARY, self.corpus.start_id, BOUNDARY - 1 - inputs)
        batch.ids[: len(windows)] = np.where(inputs < 0, first_ids, inputs)
        batch.positions[: len(windows)] = offsets - np.maximum.accumulate((inputs < 0) * offsets, axis=1)
        batch.targets[: len(windows)] = np.where(targets == BOUNDARY, self.corpus.end_id, targets.clip(NO_TARGET))
        return batch

    def batch(self, step: int, layout: Layout) -> Batch:
        shape = (*layout.micro_batches(self.batch_size, self.seq_len), self.seq_len)
        return distribute(functools.partial(self.rows, step), shape, layout)
