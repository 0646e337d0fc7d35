"""Leaf pruning (Purason et al., arXiv 2512.03989): gives up the rarest tokens that no other is built from."""

import heapq

import numpy as np
import pyarrow as pa

from iptx_jax.errors import UserError
from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.vocabulary import Vocabulary


def _parts(vocabulary: Vocabulary) -> dict[int, list[int]]:
    """For each token of several symbols, what its last merge joins. Several merges may spell one token."""
    tokens = [
        token
        for token in vocabulary.ids
        if len(token) > 1 and token not in vocabulary.added and not vocabulary.is_fallback_byte(token)
    ]
    ids, offsets = WordEncoder(vocabulary).merge(pa.array(map(vocabulary.raw, tokens), pa.large_binary()), fewest=2)
    return {vocabulary.ids[token]: ids[offsets[i] : offsets[i + 1]].tolist() for i, token in enumerate(tokens)}


def surviving_pieces(base: Vocabulary, pruned: list[str]) -> dict[int, list[int]]:
    """For each id that was traded away, the ids that still spell its text. Parts are pruned after their wholes."""
    parts = _parts(base) if pruned else {}
    pieces: dict[int, list[int]] = {}
    for token in (base.ids[each] for each in reversed(pruned)):
        pieces[token] = [piece for part in parts[token] for piece in pieces.get(part, [part])]
    return pieces


def choose_leaves(vocabulary: Vocabulary, old_size: int, usage: np.ndarray) -> list[str]:
    """As many old tokens as there are new ones, least used first. A tie goes against the later id."""
    parts, wanted = _parts(vocabulary), len(vocabulary) - old_size
    rates = usage.tolist()
    dependants = np.bincount([part for each in parts.values() for part in each], minlength=len(vocabulary))
    leaves = [(rates[token], -token) for token in parts if token < old_size and not dependants[token]]
    heapq.heapify(leaves)
    chosen: list[str] = []
    while len(chosen) < wanted:
        if not leaves:
            raise UserError(f"only {len(chosen):,} old tokens can be pruned; lower --new-tokens or drop --prune")
        token = -heapq.heappop(leaves)[1]
        chosen.append(vocabulary.tokens[token])
        for part in parts[token]:
            rates[part] += rates[token]
            dependants[part] -= 1
            if not dependants[part] and part in parts and part < old_size:
                heapq.heappush(leaves, (rates[part], -part))
    return chosen
