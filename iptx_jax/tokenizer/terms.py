"""Makes listed words single tokens, by real merges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.splitting import Splitter
from iptx_jax.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class TermStatus:
    term: str
    status: str  # added, known, duplicate or cut
    reason: str = ""


def _reach(encoder: WordEncoder, word: bytes) -> None:
    """Appends merges until they make one token of the word. Later merges rank lower, so cannot undo it."""
    vocabulary = encoder.vocabulary
    if not vocabulary.byte_level:
        for character in vocabulary.spell(word):
            vocabulary.add_token(character)
    strings = pa.array([word], pa.large_binary())
    while len(ids := encoder.merge(strings).ids) > 1:
        # Higher ids are rarer tokens, and joining the rarest neighbours disturbs the least other text.
        index = np.argmax(np.minimum(ids[:-1], ids[1:]))
        vocabulary.add_merge(vocabulary.tokens[ids[index]], vocabulary.tokens[ids[index + 1]])


def reach_lookup_words(vocabulary: Vocabulary, splitter: Splitter, followed_by: str = "") -> None:
    """Gives merges to words that only whole-word lookup reaches, if the splitter keeps them with `followed_by`."""
    if not vocabulary.looks_up_words:
        return
    encoder = WordEncoder(vocabulary)
    words = [vocabulary.raw(token) for token in vocabulary.ids if token not in vocabulary.added]
    lengths = np.diff(encoder.merge(pa.array(words, pa.large_binary())).offsets)
    for index in np.flatnonzero(lengths > 1):
        phrase = words[index].decode(errors="replace") + followed_by
        if splitter.cut(phrase) == [phrase]:
            _reach(encoder, words[index])


def _why_cut(term: str, vocabulary: Vocabulary, splitter: Splitter, phrases: bool) -> str | None:
    if inside := next((text for text in vocabulary.added if text in term), None):
        return f"it contains the added token {inside!r}"
    if " " in term and not phrases:
        return "it has a space, which only --split phrases crosses"
    if len(pieces := splitter.cut(term)) > 1:
        return f"the split rule cuts it into {pieces}"
    return None


def add_terms(vocabulary: Vocabulary, terms: Sequence[str], phrases: bool) -> list[TermStatus]:
    """Makes each term one token after a space, and one at a line's start."""
    encoder, splitter = WordEncoder(vocabulary), Splitter(vocabulary, default_cuts=None)
    old_size, seen, statuses = len(vocabulary), set(), []
    for term in terms:
        text = splitter.normalise(term)
        if text in seen:
            statuses.append(TermStatus(term, "duplicate"))
        elif text in vocabulary.added:
            statuses.append(TermStatus(term, "known"))
        elif reason := _why_cut(text, vocabulary, splitter, phrases):
            statuses.append(TermStatus(term, "cut", reason))
        else:
            # Some rules keep the space before a number apart.
            forms = [form.encode() for form in (text, " " + text) if splitter.cut(form) == [form]]
            known = all(vocabulary.ids.get(vocabulary.spell(form), old_size) < old_size for form in forms)
            if not (known and vocabulary.looks_up_words):
                for form in forms:
                    _reach(encoder, form)
            statuses.append(TermStatus(term, "known" if known else "added"))
        seen.add(text)
    return statuses
