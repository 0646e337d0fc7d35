"""The compiled core of BPE training: which adjacent pair scores best, and merging it everywhere.

Symbols form a linked list for each word. Every occurrence of a pair arises at once, when the newer of its
two tokens is made, so its positions are one run in a shared pool. Scores only fall after that, so the heap
can be corrected lazily, when an entry reaches the top.
"""

from typing import NamedTuple

import numba
import numpy as np

from iptx_jax.tokenizer.encoding import Words, hash_pair

_TOKEN, _BEFORE, _AFTER, _WORD, _PAIR = range(5)  # Columns of `nodes`. _PAIR is the pair that starts here.
_SCORE, _KEPT, _COUNT, _KEY, _START, _SIZE = range(6)  # Columns of `pairs`; the first three sum `weights`.
_PAIRS, _POOL, _HEAP = range(3)  # Entries of `used`.
_NONE = -1


class Pair(NamedTuple):
    row: int
    left: int
    right: int
    score: int
    kept_score: int
    occurrences: int


@numba.njit(cache=True, inline="always")
def _outranks(heap: np.ndarray, a: int, b: int) -> bool:
    """Heap rows are (score, key, pair). A tie goes to the lower left id, then the lower right id."""
    return heap[a, 0] > heap[b, 0] or (heap[a, 0] == heap[b, 0] and heap[a, 1] < heap[b, 1])


@numba.njit(cache=True, inline="always")
def _swap(heap: np.ndarray, a: int, b: int) -> None:
    for column in range(3):
        heap[a, column], heap[b, column] = heap[b, column], heap[a, column]


@numba.njit(cache=True)
def _push(heap: np.ndarray, used: np.ndarray, pairs: np.ndarray, pair: int) -> None:
    child = used[_HEAP]
    used[_HEAP] += 1
    heap[child, 0], heap[child, 1], heap[child, 2] = pairs[pair, _SCORE], pairs[pair, _KEY], pair
    while child > 0 and _outranks(heap, child, (child - 1) // 2):
        _swap(heap, child, (child - 1) // 2)
        child = (child - 1) // 2


@numba.njit(cache=True)
def _pop_best(heap: np.ndarray, used: np.ndarray, pairs: np.ndarray, min_count: int) -> int:
    while used[_HEAP] > 0:
        score, pair = heap[0, 0], heap[0, 2]
        used[_HEAP] -= 1
        _swap(heap, 0, used[_HEAP])
        parent = 0
        while 2 * parent + 1 < used[_HEAP]:
            child = 2 * parent + 1
            if child + 1 < used[_HEAP] and _outranks(heap, child + 1, child):
                child += 1
            if not _outranks(heap, child, parent):
                break
            _swap(heap, child, parent)
            parent = child
        if pairs[pair, _COUNT] >= min_count:
            if pairs[pair, _SCORE] == score:
                return pair
            _push(heap, used, pairs, pair)
    return _NONE


@numba.njit(cache=True)
def _index_pairs(
    starts: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    pairs: np.ndarray,
    pool: np.ndarray,
    heap: np.ndarray,
    used: np.ndarray,
    min_count: int,
) -> None:
    """Records the pairs, all of them new, that begin at the ascending positions `starts`."""
    first = used[_PAIRS]
    slots = np.full(2 * len(starts), _NONE, np.int32)  # An open hash table of this call's rows.
    for node in starts:
        key = np.int64(nodes[node, _TOKEN]) << 32 | nodes[nodes[node, _AFTER], _TOKEN]
        slot = int(hash_pair(key) * len(slots) >> 31)
        while slots[slot] != _NONE and pairs[slots[slot], _KEY] != key:
            slot = (slot or len(slots)) - 1
        if slots[slot] == _NONE:
            slots[slot], pairs[used[_PAIRS], _KEY] = used[_PAIRS], key
            used[_PAIRS] += 1
        pair = nodes[node, _PAIR] = slots[slot]
        pairs[pair, _SIZE] += 1
        for column in range(3):
            pairs[pair, column] += weights[nodes[node, _WORD], column]
    for pair in range(first, used[_PAIRS]):
        pairs[pair, _START] = used[_POOL]
        used[_POOL] += pairs[pair, _SIZE]
        pairs[pair, _SIZE] = 0
        if pairs[pair, _COUNT] >= min_count:
            _push(heap, used, pairs, pair)
    for node in starts:
        pair = nodes[node, _PAIR]
        pool[pairs[pair, _START] + pairs[pair, _SIZE]] = node
        pairs[pair, _SIZE] += 1


@numba.njit(cache=True)
def _merge(
    pair: int, token: int, nodes: np.ndarray, weights: np.ndarray, pairs: np.ndarray, pool: np.ndarray
) -> np.ndarray:
    """Replaces the pair by `token`, left to right, and returns the positions where new pairs begin."""
    starts = np.empty(2 * pairs[pair, _SIZE], np.int32)
    found = 0
    for node in pool[pairs[pair, _START] : pairs[pair, _START] + pairs[pair, _SIZE]]:
        if nodes[node, _PAIR] != pair:
            continue
        before, second = nodes[node, _BEFORE], nodes[node, _AFTER]
        after = nodes[second, _AFTER]
        for broken in (before, node, second):
            if broken != _NONE and nodes[broken, _PAIR] != _NONE:
                for column in range(3):
                    pairs[nodes[broken, _PAIR], column] -= weights[nodes[node, _WORD], column]
                nodes[broken, _PAIR] = _NONE
        nodes[node, _TOKEN], nodes[node, _AFTER] = token, after
        if before != _NONE and (found == 0 or starts[found - 1] != before):
            starts[found] = before
            found += 1
        if after != _NONE:
            nodes[after, _BEFORE] = node
            starts[found] = node
            found += 1
    return starts[:found]


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    grown = np.zeros((rows, array.shape[1]), array.dtype)
    grown[: len(array)] = array
    return grown


class MergeLoop:
    """`weights` has a row for each word: its score in target text, its score in kept text, and its count."""

    def __init__(self, words: Words, weights: np.ndarray, min_count: int) -> None:
        size, lengths = len(words.ids), np.diff(words.offsets)
        nodes = np.full((size, 5), _NONE, np.int32)
        nodes[:, _TOKEN] = words.ids
        nodes[:, _BEFORE] = np.arange(-1, size - 1, dtype=np.int32)
        nodes[:, _AFTER] = np.arange(1, size + 1, dtype=np.int32)
        nodes[:, _WORD] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        nodes[words.offsets[:-1][lengths > 0], _BEFORE] = _NONE
        nodes[words.offsets[1:][lengths > 0] - 1, _AFTER] = _NONE
        self._nodes, self._weights, self._min_count = nodes, weights, min_count
        self._pairs, self._heap = np.zeros((0, 6), np.int64), np.zeros((0, 3), np.int64)
        self._pool = np.empty(3 * size, np.int32)  # Each merge removes a symbol and starts at most two pairs.
        self._used = np.zeros(3, np.int64)
        self._index(np.flatnonzero(nodes[:, _AFTER] != _NONE).astype(np.int32))

    def _index(self, starts: np.ndarray) -> None:
        if (needed := self._used[_PAIRS] + len(starts)) > len(self._pairs):
            rows = needed + needed // 4
            self._pairs, self._heap = _with_rows(self._pairs, rows), _with_rows(self._heap, rows)
        state = self._nodes, self._weights, self._pairs, self._pool, self._heap, self._used
        _index_pairs(starts, *state, self._min_count)

    def pop_best(self) -> Pair | None:
        """Takes the best pair that is frequent enough. One that is then not merged never comes back."""
        row = _pop_best(self._heap, self._used, self._pairs, self._min_count)
        if row == _NONE:
            return None
        score, kept_score, count, key = self._pairs[row, :_START].tolist()
        return Pair(row, key >> 32, key & (2**32 - 1), score, kept_score, count)

    def merge(self, pair: Pair, token: int) -> None:
        self._index(_merge(pair.row, token, self._nodes, self._weights, self._pairs, self._pool))

    def has_rare_pairs(self) -> bool:
        counts = self._pairs[: self._used[_PAIRS], _COUNT]
        return bool(np.any((counts > 0) & (counts < self._min_count)))
