"""Applies a vocabulary's merges to many words at once, in rank order, in compiled code."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import joblib
import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iptx_jax.tokenizer.counting import Counts
from iptx_jax.tokenizer.strings import code_points, starts_character, string_buffers
from iptx_jax.tokenizer.vocabulary import SENTENCEPIECE_SPACE, Vocabulary

_EMPTY = -1
_LOW_HALF = 2**32 - 1
_NO_MERGE = 2**63 - 1
_WORDS_PER_TASK = 20_000


class Words(NamedTuple):
    """Word i is ids[offsets[i]:offsets[i + 1]]."""

    ids: np.ndarray
    offsets: np.ndarray


@numba.njit(cache=True)
def _drop_empty(ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Closes the gaps in `ids`, in place, and returns what is left with its offsets."""
    moved, size = np.zeros_like(offsets), 0
    for word in range(len(offsets) - 1):
        for at in range(offsets[word], offsets[word + 1]):
            ids[size] = ids[at]
            size += ids[at] != _EMPTY
        moved[word + 1] = size
    return ids[:size], moved


@numba.njit(cache=True)
def hash_pair(key: np.int64) -> np.int64:
    """31 well-mixed bits of left << 32 | right."""
    return (key ^ key >> 23) * 0x2545F4914F6CDD1D >> 33 & (2**31 - 1)


@numba.njit(cache=True)
def _slot(table: np.ndarray, left: int, right: int) -> np.int64:
    """Where a pair is, or belongs, in an open hash table of rows (pair, rank << 32 | result)."""
    key = np.int64(left) << 32 | right
    slot = hash_pair(key) & (len(table) - 1)
    while table[slot, 0] != key and table[slot, 0] != _NO_MERGE:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@numba.njit(cache=True)
def _insert(table: np.ndarray, merges: np.ndarray, first_rank: int) -> None:
    for index in range(len(merges)):
        left, right, result = merges[index]
        slot = _slot(table, left, right)
        table[slot, 0], table[slot, 1] = left << 32 | right, (first_rank + index) << 32 | result


@numba.njit(cache=True, nogil=True)
def _merge_in_place(table: np.ndarray, ids: np.ndarray, offsets: np.ndarray, fewest: int) -> None:
    """Merges each word down to no fewer than `fewest` ids, leaving _EMPTY where an id was absorbed."""
    # A tournament over a word's positions. Its root is the lowest rank << 32 | position: the next merge.
    tree = np.empty(2 * (offsets[-1] - offsets[0] + 1), np.int64)
    for word in range(len(offsets) - 1):
        start, end = offsets[word], offsets[word + 1]
        size = end - start
        if size <= fewest:
            continue
        for at in range(start, end - 1):
            tree[size + at - start] = table[_slot(table, ids[at], ids[at + 1]), 1] & ~_LOW_HALF | at
        tree[2 * size - 1] = _NO_MERGE
        for node in range(size - 1, 0, -1):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
        for _ in range(size - fewest):
            if tree[1] | _LOW_HALF == _NO_MERGE:
                break
            first = tree[1] & _LOW_HALF
            before, second = first - 1, first + 1
            while before >= start and ids[before] == _EMPTY:
                before -= 1
            while ids[second] == _EMPTY:
                second += 1
            after = second + 1
            while after < end and ids[after] == _EMPTY:
                after += 1
            ids[first], ids[second] = table[_slot(table, ids[first], ids[second]), 1] & _LOW_HALF, _EMPTY
            for left, right in ((before, first), (first, after), (second, end)):
                if left >= start:
                    best = table[_slot(table, ids[left], ids[right]), 1] if right < end else _NO_MERGE
                    node, best = size + left - start, best & ~_LOW_HALF | left
                    while node > 0:
                        tree[node] = best
                        node, best = node >> 1, min(best, tree[node ^ 1])


class WordEncoder:
    """Encodes words, which a `Splitter` has cut, and follows its vocabulary as that grows."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._byte_ids = np.array(vocabulary.byte_ids(), np.int32)
        self._character_ids = np.full(0 if vocabulary.byte_level else 0x110000, _EMPTY, np.int32)
        self._table = np.zeros((0, 2), np.int64)
        self._merges_seen = self._tokens_seen = 0

    def _catch_up(self) -> None:
        ids, merges = self.vocabulary.ids, self.vocabulary.merges
        if 2 * len(merges) >= len(self._table):
            self._table = np.full((4 << len(merges).bit_length(), 2), _NO_MERGE, np.int64)
            self._merges_seen = 0
        unseen = [ids[token] for left, right in merges[self._merges_seen :] for token in (left, right, left + right)]
        _insert(self._table, np.array(unseen, np.int64).reshape(-1, 3), self._merges_seen)
        if not self.vocabulary.byte_level:
            for token in self.vocabulary.tokens[self._tokens_seen :]:
                if len(token) == 1:
                    self._character_ids[ord(token)] = ids[token]
            self._character_ids[ord(" ")] = self._character_ids[ord(SENTENCEPIECE_SPACE)]
        self._merges_seen, self._tokens_seen = len(merges), len(self.vocabulary)

    def _symbols(self, strings: pa.Array) -> Words:
        """One id for each byte, or for each character that a SentencePiece-style vocabulary has."""
        data, offsets = string_buffers(strings)
        ids = self._byte_ids[data]
        if not self.vocabulary.byte_level:
            points, starts = code_points(data), starts_character(data)
            character_of_byte = self._character_ids[points][np.cumsum(starts) - 1]
            ids = np.where(character_of_byte == _EMPTY, ids, np.where(starts, character_of_byte, _EMPTY))
        return Words(*_drop_empty(ids, offsets))

    def merge(self, strings: pa.Array, fewest: int = 1) -> Words:
        """What the merges alone make of each string."""
        self._catch_up()
        words = self._symbols(strings)

        def merge_from(first: int) -> None:
            _merge_in_place(self._table, words.ids, words.offsets[first : first + _WORDS_PER_TASK + 1], fewest)

        if len(strings) <= _WORDS_PER_TASK:
            merge_from(0)
        else:
            with ThreadPoolExecutor(joblib.cpu_count()) as pool:
                list(pool.map(merge_from, range(0, len(strings), _WORDS_PER_TASK)))
        return Words(*_drop_empty(*words))

    def encode(self, strings: pa.Array) -> Words:
        """Like `merge`, but a word that the tokenizer finds whole is that one token."""
        words, vocabulary = self.merge(strings), self.vocabulary
        findable = vocabulary.ids if vocabulary.looks_up_words else vocabulary.added
        tokens = [token for token in findable if not vocabulary.added.get(token, {}).get("special")]
        spellings = pa.array([vocabulary.raw(token) for token in tokens], pa.large_binary())
        matches = pc.index_in(strings.cast(pa.large_binary()), spellings).fill_null(-1).to_numpy()
        for word in np.flatnonzero((matches >= 0) & (np.diff(words.offsets) > 1)):
            words.ids[words.offsets[word] : words.offsets[word + 1]] = _EMPTY
            words.ids[words.offsets[word]] = vocabulary.ids[tokens[matches[word]]]
        return Words(*_drop_empty(*words))

    def histogram(self, words: Counts) -> np.ndarray:
        """How often each token occurs in the counted text."""
        ids, offsets = self.encode(words.strings)
        return np.bincount(ids, np.repeat(words.counts, np.diff(offsets)), len(self.vocabulary)).astype(np.int64)
