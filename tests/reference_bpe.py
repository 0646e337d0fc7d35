"""BPE in the slowest, most obvious way, to check the compiled code against."""

from collections import Counter
from itertools import pairwise


def ranks_of(merges):
    return {tuple(pair): rank for rank, pair in enumerate(merges)}


def encode(symbols, ranks):
    symbols = list(symbols)
    while found := [(ranks[pair], index) for index, pair in enumerate(pairwise(symbols)) if pair in ranks]:
        _, index = min(found)
        symbols[index : index + 2] = [symbols[index] + symbols[index + 1]]
    return symbols


def _count_pairs(words, merges):
    pairs, ranks = Counter(), ranks_of(merges)
    for word in words:
        pairs.update(pairwise(encode(word, ranks)))
    return pairs


def learn(tokens, merges, target, kept, guard, budget, min_count, longest):
    """Encodes everything afresh before each merge. `guard` compares counts, so it includes the texts' sizes."""
    tokens, merges, refused, learned = list(tokens), list(merges), set(), []
    while len(learned) < budget:
        counts, kept_counts = _count_pairs(target, merges + learned), _count_pairs(kept, merges + learned)
        candidates = [pair for pair in counts if counts[pair] >= min_count and pair not in refused]
        if not candidates:
            break
        pair = min(candidates, key=lambda pair: (-counts[pair], tokens.index(pair[0]), tokens.index(pair[1])))
        if kept_counts[pair] > guard * counts[pair] or len("".join(pair)) > longest or "".join(pair) in tokens:
            refused.add(pair)
        else:
            learned.append(pair)
            tokens.append("".join(pair))
    return learned
