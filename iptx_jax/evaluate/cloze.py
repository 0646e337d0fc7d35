"""A cloze test: where a new word stands in held-out text, can the model tell it from three others?

The items are text, so a model that lacks the tokens sits the same test.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

import regex

from iptx_jax.corpus.tasks import Item
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.folder import Tokenizer

_CHOICES = 4
_NEIGHBOURS = 12  # Wrong choices come from this many words of about the same frequency, so that is no clue.
_CONTEXT_CHARACTERS = 120
_SHORTEST_CONTEXT = 20
_WORD = regex.compile(r" ?\p{L}[\p{L}\p{M} ]{2,}")

type Occurrence = tuple[str, str]  # The text before a word, and the word.


def new_tokens_in(texts: Sequence[str], tokenizer: Tokenizer, expansion: Expansion) -> Iterator[Occurrence]:
    """Those that are whole letters, three or more."""
    words = {token.id: token.text for token in expansion.tokens if _WORD.fullmatch(token.text)}
    for ids in tokenizer.encode(texts):
        pieces = [tokenizer.raw([token]) for token in ids]
        for at, token in enumerate(ids):
            if token in words:
                before = b"".join(pieces[max(0, at - _CONTEXT_CHARACTERS) : at]).decode(errors="ignore")
                yield before[-_CONTEXT_CHARACTERS:], words[token]


def terms_in(texts: Sequence[str], terms: Sequence[str]) -> Iterator[Occurrence]:
    pattern = regex.compile(r" ?\b\L<terms>\b", terms=terms)
    for text in texts:
        for found in pattern.finditer(text):
            yield text[max(0, found.start() - _CONTEXT_CHARACTERS) : found.start()], found[0]


def cloze_items(occurrences: Iterator[Occurrence], count: int) -> list[Item]:
    """A word that its context already has is passed over, since copying it needs no understanding."""
    found, draw = list(occurrences), random.Random(0)
    items: list[Item] = []
    ranked = [word for word, _ in Counter(word for _, word in found).most_common()]
    kinds = {spaced: [word for word in ranked if word.startswith(" ") == spaced] for spaced in (False, True)}
    for context, word in draw.sample(found, len(found)):
        alike = kinds[word.startswith(" ")]
        if len(items) == count:
            break
        if len(context) < _SHORTEST_CONTEXT or word.strip() in context:
            continue
        first = max(0, min(alike.index(word) - _NEIGHBOURS // 2, len(alike) - _NEIGHBOURS))
        # A word that begins another is always the likelier of the two under some tokenizers.
        others = [x for x in alike[first : first + _NEIGHBOURS] if not (x.startswith(word) or word.startswith(x))]
        if len(others) >= _CHOICES - 1:
            choices, label = draw.sample(others, _CHOICES - 1), draw.randrange(_CHOICES)
            items.append(Item(context, [*choices[:label], word, *choices[label:]], label))
    return items
