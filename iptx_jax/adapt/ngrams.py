"""What counting tells about a corpus: an n-gram model, and which tokens are used alike."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import svds

_CONTEXT = 3
_DISCOUNT = 0.8
_ID_BITS = 22
_MIXER = np.int64(0x5851F42D4C957F2D)
_MAX_RANK = 128
_TOKENS_A_RANK = 16


def _contexts(ids: np.ndarray) -> list[np.ndarray]:
    """Hashes of the last 3, 2, 1 and 0 ids at each place, with the low bits left free for the id that follows."""
    hashed, contexts = np.zeros(ids.shape, np.int64), [np.zeros(ids.shape, np.int64)]
    for back in range(_CONTEXT):
        earlier = np.where(np.arange(ids.shape[-1]) < back, -1, np.roll(ids, back, -1))
        hashed = (hashed + earlier + 2) * _MIXER
        hashed ^= hashed >> 29
        contexts.append(hashed >> (_ID_BITS + 1) << _ID_BITS)
    return contexts[::-1]


class _Order(NamedTuple):
    keys: np.ndarray  # Each context's hash plus the id that followed it, sorted.
    sums: np.ndarray  # Of the discounted counts before each key.

    def span(self, first_keys: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the keys in a range: the sum before them, their own sum, and what the discount took from them."""
        start, stop = self.keys.searchsorted(first_keys), self.keys.searchsorted(first_keys + width)
        return self.sums[start], self.sums[stop] - self.sums[start], _DISCOUNT * (stop - start) + 1e-9


class NgramModel:
    """Interpolated Kneser-Ney over 4-grams, from rows of ids. A hash stands for each context."""

    def __init__(self, ids_BL: np.ndarray) -> None:
        self._orders = []
        places = np.arange(ids_BL[:, 1:].size)
        for context in _contexts(ids_BL[:, :-1]):
            keys = (context | ids_BL[:, 1:]).ravel()[places]
            keys, first, counts = np.unique(keys, return_index=True, return_counts=True)
            places = places[first]  # A shorter context counts each longer n-gram once.
            self._orders.append(_Order(keys, np.concatenate([[0], np.cumsum(counts - _DISCOUNT)])))

    def _lookups(self, ids_BL: np.ndarray) -> Iterator[tuple[_Order, np.ndarray]]:
        return zip(self._orders, _contexts(ids_BL), strict=True)

    def probabilities(self, ids_BL: np.ndarray, next_BL: np.ndarray) -> np.ndarray:
        found, left = np.zeros(ids_BL.shape), np.ones(ids_BL.shape)
        for order, context in self._lookups(ids_BL):
            _, seen, spare = order.span(context, 1 << _ID_BITS)
            found += left * order.span(context | next_BL, 1)[1] / (seen + spare)
            left *= spare / (seen + spare)
        return found + left / (1 << _ID_BITS)

    def draw(self, ids_BL: np.ndarray, quantiles_BLK: np.ndarray, unseen_BL: np.ndarray) -> np.ndarray:
        """The ids at these quantiles of each place's next-token distribution, where `unseen` stands for all others."""
        drawn, left = np.repeat(unseen_BL[..., None], quantiles_BLK.shape[-1], -1), np.ones(quantiles_BLK.shape, bool)
        for order, context in self._lookups(ids_BL):
            before, seen, spare = order.span(context[..., None], 1 << _ID_BITS)
            reach = quantiles_BLK * (seen + spare)
            here = left & (reach < seen)
            drawn[here] = order.keys[order.sums[:-1].searchsorted((before + reach)[here], "right") - 1] % 2**_ID_BITS
            left &= ~here
            quantiles_BLK = (reach - seen) / spare
        return drawn


def _unit_rows(x: np.ndarray) -> np.ndarray:
    centred = x - x.mean(0)
    return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9)


def usage_features(samples: Sequence[np.ndarray], wanted: np.ndarray, size: int) -> np.ndarray:
    """A unit vector for each wanted id, alike for ids with alike neighbours. A mere few ids get zeros.

    They are the leading singular vectors of the bigrams' positive mutual information.
    """
    firsts, seconds = (np.concatenate([ids[:, part].ravel() for ids in samples]) for part in np.s_[:-1, 1:])
    rank = min(_MAX_RANK, np.isin(wanted, firsts).sum() // _TOKENS_A_RANK)
    if not rank:
        return np.zeros((len(wanted), 1), np.float32)
    pairs, counts = np.unique(firsts.astype(np.int64) * size + seconds, return_counts=True)
    (first, second), uses = np.divmod(pairs, size), np.bincount(firsts, minlength=size) + 1.0
    information = np.log((counts + 0.5) / (uses[first] * uses[second] / len(firsts) + 0.5)).clip(0)
    weights = uses**0.25  # A rare token's counts are mostly noise.
    matrix = coo_array((information * weights[first] * weights[second], (first, second)), (size, size))
    after, strengths, before = svds(matrix.tocsr().astype(np.float32), rank, v0=np.ones(size, np.float32))
    sides = [_unit_rows((side / weights[:, None])[wanted] * strengths**0.5) for side in (after, before.T)]
    return _unit_rows(np.concatenate(sides, 1)).astype(np.float32)
