"""A sentence, and where a tokenizer cuts it."""

import itertools
from typing import Any

import regex

from iptx_jax.tokenizer.folder import Tokenizer

type Groups = list[list[Any]]  # Pairs, as JSON has them.

_CLUSTERS = 70
_LINES_TO_TRY = 200


def example_of(documents: list[str]) -> str:
    """The start of a line of running text, or failing that of any line."""
    lines = (line.strip() for text in documents for line in text.splitlines() if line.strip())
    starts = [
        regex.findall(r"\X", line[: 8 * _CLUSTERS])[:_CLUSTERS] for line in itertools.islice(lines, _LINES_TO_TRY)
    ]
    text = "".join(max(starts, key=lambda start: sum(cluster[0].isalpha() for cluster in start) // 10))
    return text[: max(text.rfind(" ", len(text) * 2 // 3), 0) or None] if len(text) >= _CLUSTERS else text


def token_groups(text: str, tokenizer: Tokenizer) -> Groups:
    """Stretches of the text, with their numbers of tokens. A stretch has several if cuts fall inside a letter."""
    pieces = [tokenizer.raw([token]) for token in tokenizer.encode([text])[0]]
    clusters = regex.findall(r"\X", b"".join(pieces).decode(errors="surrogateescape"))
    seams = set(itertools.accumulate(len(cluster.encode(errors="surrogateescape")) for cluster in clusters))
    groups, first = [], 0
    for last, end in enumerate(itertools.accumulate(map(len, pieces)), start=1):
        if end in seams:
            groups.append([b"".join(pieces[first:last]).decode(errors="replace"), last - first])
            first = last
    return groups
