"""Batches of packed documents, each a pure function of the seed and the step."""

import functools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from iptx_jax.adapt.cache import BOUNDARY
from iptx_jax.adapt.corpus import Corpus
from iptx_jax.adapt.teacher import Lesson, count_draws
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import BATCH

NO_TARGET = -1


class Batch(NamedTuple):
    ids: Any
    positions: Any  # In the document, so 0 starts one.
    targets: Any

    @classmethod
    def empty(cls, rows: int, length: int) -> Batch:
        ids, positions = np.zeros((2, rows, length), np.int32)
        return cls(ids, positions, np.full((rows, length), NO_TARGET, np.int32))


def distribute(rows_of: Callable[[range], Any], shape: tuple[int, int, int], layout: Layout) -> Any:
    """Arrays of [micro-batches, rows, length, ...] on the mesh. A host asks `rows_of` for its own rows only."""
    count, rows, _ = shape
    sharding = NamedSharding(layout.mesh, P(None, BATCH))

    def span(index: Any) -> tuple[int, int]:
        return index[1].indices(rows)[:2]

    def read(start: int, stop: int) -> Any:
        parts = [rows_of(range(first + start, first + stop)) for first in range(0, count * rows, rows)]
        return jax.tree.map(lambda *each: np.stack(each), *parts)

    def assemble(*shards: np.ndarray) -> jax.Array:
        whole = (*shape, *shards[0].shape[3:])
        return jax.make_array_from_callback(whole, sharding, lambda index: shards[spans.index(span(index))])

    spans = sorted(set(map(span, sharding.addressable_devices_indices_map(shape).values())))
    # A CPU step whose inputs are still being copied goes to a worker thread; see `layout._reuse_freed_memory`.
    return jax.block_until_ready(jax.tree.map(assemble, *(read(*each) for each in spans)))


class Mixture:
    """Each row is a full window of one source, so shares of rows are shares of tokens."""

    def __init__(self, corpus: Corpus, keep_share: float, batch_size: int, seq_len: int, seed: int) -> None:
        self.corpus, self.batch_size, self.seq_len, self._seed = corpus, batch_size, seq_len, seed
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
        batch.ids[: len(windows)] = self.corpus.as_inputs(inputs)
        batch.positions[: len(windows)] = offsets - np.maximum.accumulate((inputs < 0) * offsets, axis=1)
        batch.targets[: len(windows)] = np.where(targets == BOUNDARY, self.corpus.end_id, targets.clip(NO_TARGET))
        return batch

    def _taught_rows(self, step: int, rows: range) -> tuple[Batch, Lesson]:
        batch, draws = self.rows(step, rows), count_draws(self.batch_size * self.seq_len)
        lesson = Lesson(np.full_like(batch.ids, -1), np.zeros((*batch.ids.shape, draws), np.int32))
        for row, (source, _) in enumerate(self._locate(step, rows)):
            if teacher := self.corpus.teachers.get(source):
                rng = np.random.default_rng([self._seed, step, rows[row]])
                lesson.drawn[row] = teacher.draw(batch.ids[row], batch.targets[row], draws, rng)
                lesson.teachers[row, batch.targets[row] != NO_TARGET] = list(self.corpus.teachers).index(source)
        return batch, lesson

    def _on_mesh(self, rows_of: Callable[[int, range], Any], step: int, layout: Layout) -> Any:
        shape = (*layout.micro_batches(self.batch_size, self.seq_len), self.seq_len)
        return distribute(functools.partial(rows_of, step), shape, layout)

    def batch(self, step: int, layout: Layout) -> Batch:
        return self._on_mesh(self.rows, step, layout)

    def batch_and_lesson(self, step: int, layout: Layout) -> tuple[Batch, Lesson]:
        return self._on_mesh(self._taught_rows, step, layout)
