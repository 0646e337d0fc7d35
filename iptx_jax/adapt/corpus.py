"""A run's encoded text: how its sources are mixed, and the samples that are counted."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from iptx_jax.adapt.cache import BOUNDARY, TokenCache
from iptx_jax.adapt.ngrams import usage_features
from iptx_jax.adapt.teacher import Teacher
from iptx_jax.corpus.sources import Source
from iptx_jax.models.table import Table

_SAMPLED_TOKENS = 2**23  # Of all targets together.
_STRETCHES, _LONGEST_ROW = 64, 512


@dataclass(frozen=True)
class Corpus:
    """The sources with their caches, and the ids that frame a document."""

    sources: Sequence[Source]
    caches: Sequence[TokenCache]
    start_id: int
    end_id: int
    _features: dict[bytes, np.ndarray] = field(default_factory=dict, init=False)

    def shares(self, keep_share: float) -> list[float]:
        """Of tokens. Kept text has `keep_share` in all, and within each kind the weights divide it."""
        totals = {kept: sum(each.weight for each in self.sources if each.kept == kept) for kept in (False, True)}
        keep_share = keep_share if totals[True] else 0
        return [
            (keep_share if each.kept else 1 - keep_share) * each.weight / totals[each.kept] for each in self.sources
        ]

    @functools.cached_property
    def samples(self) -> dict[int, np.ndarray]:
        """By the index of each target source: rows of ids from all over it, which is all of it unless it is large."""
        targets = {index: self.caches[index] for index, share in enumerate(self.shares(keep_share=0)) if share}
        samples = {}
        for index, cache in targets.items():
            stretch = max(2, min(len(cache), _SAMPLED_TOKENS // max(2, len(targets))) // _STRETCHES)
            length = stretch // math.ceil(stretch / _LONGEST_ROW)
            starts = range(0, len(cache) * _STRETCHES, len(cache))
            ids = np.concatenate([cache.read(start // _STRETCHES, stretch - stretch % length) for start in starts])
            samples[index] = self.as_inputs(ids).reshape(-1, length)
        return samples

    @functools.cached_property
    def teachers(self) -> dict[int, Teacher]:
        return {index: Teacher(sample, self.start_id, self.end_id) for index, sample in self.samples.items()}

    def features(self, table: Table) -> np.ndarray:
        """Of how each new row's token is used. They take seconds, and both stages want them."""
        if (key := (ids := table.new_ids()).tobytes()) not in self._features:
            self._features[key] = usage_features(list(self.samples.values()), ids, table.size)
        return self._features[key]

    def as_inputs(self, cached: np.ndarray) -> np.ndarray:
        return np.where(cached == BOUNDARY, self.start_id, np.where(cached < 0, BOUNDARY - 1 - cached, cached))

    def pass_tokens(self, keep_share: float) -> float:
        """What training reads in one pass over the targets, with the kept text that is mixed in."""
        sizes = zip(self.sources, self.caches, self.shares(keep_share), strict=True)
        tokens, shares = zip(*((len(cache), share) for source, cache, share in sizes if not source.kept), strict=True)
        return sum(tokens) / (sum(shares) or 1)
