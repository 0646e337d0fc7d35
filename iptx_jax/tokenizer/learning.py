"""Continues a vocabulary's merges: how sources are weighed, and which merges are refused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iptx_jax.settings import TokenizerSettings
from iptx_jax.tokenizer.counting import Counts, Scan
from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.merge_loop import MergeLoop, Pair
from iptx_jax.tokenizer.strings import code_points, string_buffers
from iptx_jax.tokenizer.vocabulary import Vocabulary

# Scores are rates a character in this fixed point, so that sums are exact and ties are true ties.
_SCORE_SCALE = 2**50
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# Of a source's letters. Thai or Russian text stays under the first, and Vietnamese under the second.
_LATIN_SHARE = 0.5
_PLAIN_ASCII_SHARE = 0.95


@dataclass
class Outcome:
    """What a round of learning has to report."""

    refused: Counter[str] = field(default_factory=Counter)
    shortfall: str | None = None
    rarest: int | None = None


def weigh_words(scans: Sequence[Scan], words: Sequence[Counts]) -> tuple[pa.Array, np.ndarray]:
    """The distinct words of all sources, each with its target score, kept score and target count.

    A score is a rate a character, summed over sources, so a small corpus weighs as much as a large one.
    """
    distinct = pa.concat_arrays([part.strings for part in words]).dictionary_encode()
    rows_by_source = np.split(distinct.indices.to_numpy(), np.cumsum([len(part.counts) for part in words])[:-1])
    weights = np.zeros((len(distinct.dictionary), 3), np.int64)
    for scan, part, rows in zip(scans, words, rows_by_source, strict=True):
        peers = [other.source.weight for other in scans if other.source.kept == scan.source.kept]
        scale = max(1, round(_SCORE_SCALE * scan.source.weight / np.mean(peers) / scan.characters))
        if scan.source.kept:
            weights[rows, 1] += part.counts * scale
            continue
        counts = part.counts
        if scan.ascii_share < _LATIN_SHARE:  # Its English quotations and numbers are not what it is here for.
            counts = counts * ~pc.string_is_ascii(part.strings).to_numpy(zero_copy_only=False)
        weights[rows, 0] += counts * scale
        weights[rows, 2] += counts
    return distinct.dictionary, weights


class _Policy:
    def __init__(self, vocabulary: Vocabulary, scans: Sequence[Scan], settings: TokenizerSettings) -> None:
        self.vocabulary, self.settings = vocabulary, settings
        self.ascii_share = max(scan.ascii_share for scan in scans if not scan.source.kept)

    def refusal(self, pair: Pair) -> str | None:
        vocabulary, settings = self.vocabulary, self.settings
        left, right = vocabulary.tokens[pair.left], vocabulary.tokens[pair.right]
        if pair.kept_score > settings.guard * pair.score:
            return "too common in kept text"
        if vocabulary.is_fallback_byte(left) or vocabulary.is_fallback_byte(right):
            return "part of a rare character"
        if left + right in vocabulary.ids:
            return "already a token"
        raw = vocabulary.raw(left + right)
        if len(raw.translate(None, _CONTINUATION_BYTES)) > settings.max_token_length:
            return "too long"
        words = len(raw.split())
        if words > settings.max_phrase_words or (words and raw.endswith(b" ") and b"\n" not in raw):
            return "too long"
        if raw.isascii() and self.ascii_share < (_PLAIN_ASCII_SHARE if words > 1 else _LATIN_SHARE):
            return "plain ASCII"
        return None


def _missing_characters(
    vocabulary: Vocabulary, strings: pa.Array, weights: np.ndarray, settings: TokenizerSettings
) -> dict[str, int]:
    """Characters that fall back to bytes, each scored like a merge by the tokens it would save."""
    if vocabulary.byte_level:
        return {}
    points = code_points(string_buffers(strings)[0])
    lengths = pc.utf8_length(strings).to_numpy()
    score, kept_score, count = (np.bincount(points, np.repeat(column, lengths)) for column in weights.T)
    wanted = np.flatnonzero((count >= settings.min_count) & (kept_score <= settings.guard * score))
    missing = [chr(point) for point in wanted if point > 0x7F and chr(point) not in vocabulary.ids]
    return {character: int(score[ord(character)]) * (len(character.encode()) - 1) for character in missing}


def learn(
    vocabulary: Vocabulary, scans: Sequence[Scan], words: Sequence[Counts], budget: int, settings: TokenizerSettings
) -> Outcome:
    """Adds up to `budget` tokens to the vocabulary, the most useful first."""
    strings, weights = weigh_words(scans, words)
    characters = _missing_characters(vocabulary, strings, weights, settings)
    trial, outcome = vocabulary.copy(), Outcome()
    for character in characters:
        trial.add_token(character)
    loop = MergeLoop(WordEncoder(trial).encode(strings), weights, settings.min_count)
    policy = _Policy(trial, scans, settings)
    # A character outscores every merge that contains it, so adding both kinds by score adds it in time.
    waiting = sorted(characters, key=characters.__getitem__)
    final_size = len(vocabulary) + budget
    while len(vocabulary) < final_size:
        pair = loop.pop_best()
        while waiting and len(vocabulary) < final_size and (not pair or characters[waiting[-1]] >= pair.score):
            vocabulary.add_token(waiting.pop())
        if len(vocabulary) == final_size:
            break
        if pair is None:
            rare = f"the remaining pairs occur fewer than {settings.min_count} times"
            outcome.shortfall = rare if loop.has_rare_pairs() else "the text ran out of pairs to merge"
            break
        if reason := policy.refusal(pair):
            outcome.refused[reason] += 1
            continue
        left, right = trial.tokens[pair.left], trial.tokens[pair.right]
        loop.merge(pair, trial.add_merge(left, right))
        vocabulary.add_merge(left, right)
        outcome.rarest = min(pair.occurrences, outcome.rarest or pair.occurrences)
    return outcome
