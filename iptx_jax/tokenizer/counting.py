"""Counts each source's distinct words in one streaming pass, on all cores, inside a memory budget.

The slow regex sees each distinct chunk once. A chunk runs from one space to the next, where every
supported split rule cuts too.
"""

import gc
import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pyarrow as pa

from iptx_jax.console import track
from iptx_jax.corpus.passages import in_batches
from iptx_jax.corpus.sources import Source
from iptx_jax.settings import TokenizerSettings
from iptx_jax.storage import digest, read_versioned, write_json
from iptx_jax.tokenizer.splitting import Splitter
from iptx_jax.tokenizer.strings import as_strings, code_points, cut_further, string_buffers

type Shelf = Callable[[str, Callable[[Path], object]], Path]  # Keeps a folder under a key, and fills it the first time.

FORMAT_VERSION = 1

_BATCH_CHARACTERS = 2**20
_LONGEST_CHUNK = 2**16
_SLICE_BYTES = 2**19
_BYTES_WORTH_WORKERS = 2**21
_SAMPLE_LINES = 2000
_SAMPLE_LINE_CHARACTERS = 1000

# Peak memory, in bytes. The last two are what encoding and the merge loop spend on a distinct word.
_MAIN_PROCESS = 0.4e9
_WORKER_PROCESS = 0.15e9
_WORKERS_SHARE = 0.25
_COST_PER_BYTE = 40
_COST_PER_WORD = 100


@dataclass(frozen=True)
class Counts:
    """Distinct strings and how often each occurs. After thinning, `floor` is above 1 and counts are estimates."""

    strings: pa.Array
    counts: np.ndarray
    floor: int = 1

    @property
    def cost(self) -> int:
        return _COST_PER_BYTE * len(string_buffers(self.strings)[0]) + _COST_PER_WORD * len(self.strings)

    def thin(self, budget: float) -> Counts:
        """Drops rare strings at random and raises the survivors' counts to match, so sums stay unbiased."""
        thinned, floor = self, self.floor  # The present floor first, for strings added since it was set.
        while thinned.cost > budget:
            draws = np.random.default_rng([floor, len(thinned.counts)]).random(len(thinned.counts))
            survives = draws * floor < thinned.counts
            thinned = Counts(thinned.strings.filter(survives), np.maximum(thinned.counts[survives], floor), floor)
            floor += 1 + floor // 4
        return thinned

    def slices(self) -> Iterator[Counts]:
        _, offsets = string_buffers(self.strings)
        bounds = np.unique([*np.searchsorted(offsets, range(0, offsets[-1], _SLICE_BYTES)), len(self.counts)])
        for start, stop in itertools.pairwise(bounds):
            # Copied, since a view would take the whole array along to a worker.
            yield Counts(pa.concat_arrays([self.strings[start:stop]]), self.counts[start:stop], self.floor)


def _tally(strings: pa.Array, counts: np.ndarray | None = None, floor: int = 1) -> Counts:
    encoded = strings.dictionary_encode()
    return Counts(encoded.dictionary, np.bincount(encoded.indices.to_numpy(), counts).astype(np.int64), floor)


class _Total:
    """A sum of counts that stays near a budget."""

    def __init__(self, budget: float) -> None:
        self._budget, self._pending_cost = budget, 0
        self._parts = [Counts(as_strings([]), np.zeros(0, np.int64))]

    def add(self, part: Counts) -> None:
        if self._pending_cost > self._budget:
            self._parts, self._pending_cost = [self.result()], 0
        self._parts.append(part)
        self._pending_cost += part.cost

    def result(self) -> Counts:
        if len(self._parts) == 2 and not len(self._parts[0].counts):
            return self._parts[1].thin(self._budget)
        strings = pa.concat_arrays([part.strings for part in self._parts])
        counts = np.concatenate([part.counts for part in self._parts])
        return _tally(strings, counts, max(part.floor for part in self._parts)).thin(self._budget)


class Scan:
    """What one pass over a source keeps: its chunks, its size and a uniform sample of its lines."""

    def __init__(self, source: Source, budget: float) -> None:
        self.source, self.characters = source, 0
        self._total = _Total(budget)
        self._lottery: list[tuple[float, str]] = []

    def add(self, chunks: Counts, characters: int, lottery: list[tuple[float, str]]) -> None:
        self._total.add(chunks)
        self.characters += characters
        self._lottery = heapq.nsmallest(_SAMPLE_LINES, self._lottery + lottery)

    def findings(self) -> tuple[Counts, int, list[tuple[float, str]]]:
        return self.chunks, self.characters, self._lottery

    def write(self, folder: Path) -> None:
        table = pa.table({"chunk": self.chunks.strings, "count": self.chunks.counts})
        with pa.ipc.new_file(folder / f"{self.source.name}.arrow", table.schema) as file:
            file.write(table)
        facts = {"floor": self.chunks.floor, "characters": self.characters, "sample": self._lottery}
        write_json(folder / f"{self.source.name}.json", {"format_version": FORMAT_VERSION, **facts})

    @classmethod
    def read(cls, source: Source, budget: float, folder: Path) -> Scan:
        scan, facts = cls(source, budget), read_versioned(folder / f"{source.name}.json", FORMAT_VERSION)
        table = pa.ipc.open_file(folder / f"{source.name}.arrow").read_all()
        strings, counts = (column.combine_chunks() for column in table.columns)
        scan.chunks = Counts(strings, counts.to_numpy().copy(), facts["floor"])
        scan.characters, scan._lottery = facts["characters"], facts["sample"]
        return scan

    @cached_property
    def chunks(self) -> Counts:
        chunks = self._total.result()
        del self._total
        return chunks

    @cached_property
    def sample(self) -> list[str]:
        """In random order, so that any prefix is a sample too."""
        return [line for _, line in self._lottery]

    @cached_property
    def ascii_share(self) -> float:
        """Of the letters in the sample."""
        counts = np.bincount(code_points(np.frombuffer("".join(self.sample).encode(), np.uint8)))
        letters = [point for point in np.flatnonzero(counts) if chr(point).isalpha()]
        return counts[[point for point in letters if point < 0x80]].sum() / counts[letters].sum() if letters else 1


def _scan_part(part: Source, seed: int, budget: float, whole_documents: bool) -> tuple[Counts, int, list[Any]]:
    scan, draw = Scan(part, budget), random.Random(seed).random
    for batch in in_batches(part.documents(), _BATCH_CHARACTERS):
        pieces = [text[i : i + _LONGEST_CHUNK] for text in batch for i in range(0, len(text), _LONGEST_CHUNK)]
        texts = as_strings(pieces)
        if not whole_documents:
            data, _ = string_buffers(texts)
            texts, _ = cut_further(texts, np.flatnonzero((data[1:] == ord(" ")) & (data[:-1] > ord(" "))) + 1)
        lines = (line for text in batch for line in text.split("\n") if line and not line.isspace())
        scan.add(_tally(texts), sum(map(len, batch)), [(draw(), line[:_SAMPLE_LINE_CHARACTERS]) for line in lines])
    return scan.findings()


def _split_slice(chunks: Counts, splitter: Splitter) -> Counts:
    words, origins = splitter.split(chunks.strings)
    return _tally(words, chunks.counts[origins], chunks.floor)


def _thin_together(counts: list[Counts], budget: float) -> list[Counts]:
    """Thins to equal shares of the budget, where what a small source leaves goes to the larger ones."""
    thinned = list(counts)
    for done, index in enumerate(np.argsort([part.cost for part in counts])):
        thinned[index] = counts[index].thin(budget / (len(counts) - done))
        budget -= thinned[index].cost
    return thinned


class WordCounter:
    """Shares the cores and the memory among the sources. The counts do not depend on the number of cores."""

    def __init__(self, sources: Sequence[Source], settings: TokenizerSettings, shelf: Shelf | None = None) -> None:
        self._sources, self._max_bytes, self._shelf = sources, settings.max_text_gb * 1e9, shelf
        spare = settings.memory_gb * 1e9 - _MAIN_PROCESS
        self._workers = max(1, min(joblib.cpu_count(), int(spare * _WORKERS_SHARE / _WORKER_PROCESS)))
        self._word_budget = spare * (1 - _WORKERS_SHARE)
        # Until they are encoded, counts take a small part of their cost, so each source can overdraw.
        self._budget = self._word_budget / max(2, len(sources) / 2)
        if sum(source.stored_bytes() for source in sources) < _BYTES_WORTH_WORKERS:
            self._workers = 1

    def _map[T](self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        # Workers make no cycles, so collecting only slows them.
        parallel = joblib.Parallel(
            self._workers, return_as="generator", max_nbytes=None, batch_size=1, initializer=gc.disable
        )
        return parallel(joblib.delayed(function)(*arguments) for arguments in calls)

    def start_workers(self) -> None:
        """They take half a second to import what they need, and are then kept for any later counter."""
        list(self._map(_Total, [(0,)] * self._workers))

    def scan(self, whole_documents: bool = False) -> list[Scan]:
        """With `whole_documents` the chunks are documents, which keeps the context that phrases need."""
        if self._shelf is None:
            return self._scan(whole_documents)

        def write(out: Path) -> None:
            for scan in self._scan(whole_documents):
                scan.write(out)

        folder = self._shelf(digest(self._budget, self._max_bytes, whole_documents), write)
        return [Scan.read(source, self._budget, folder) for source in self._sources]

    def _scan(self, whole_documents: bool) -> list[Scan]:
        scans = [Scan(source, self._budget) for source in self._sources]
        parts = [(scan, part) for scan in scans for part in scan.source.parts(self._max_bytes)]
        calls = [(part, seed, self._budget, whole_documents) for seed, (_, part) in enumerate(parts)]
        for (scan, _), result in zip(track(parts, "Counting"), self._map(_scan_part, calls), strict=True):
            scan.add(*result)
        return scans

    def words(self, scans: Sequence[Scan], splitter: Splitter) -> list[Counts]:
        """Each source's words under a split rule."""
        totals = [_Total(self._budget) for _ in scans]
        slices = [(total, part) for total, scan in zip(totals, scans, strict=True) for part in scan.chunks.slices()]
        results = self._map(_split_slice, [(part, splitter) for _, part in slices])
        for (total, _), words in zip(slices, results, strict=True):
            total.add(words)
        return _thin_together([total.result() for total in totals], self._word_budget)
