"""Cuts text into words, the spans that merges work inside, as a tokenizer.json prescribes.

`tokenizers` 1.0 does not expose its cuts, so they are redone here. They only steer which merges are learned:
ids always come from the library.
"""

import itertools
import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import regex

from iptx_jax.errors import UserError
from iptx_jax.storage import Json
from iptx_jax.tokenizer.strings import as_strings, cut_further, starts_character, string_buffers
from iptx_jax.tokenizer.vocabulary import SENTENCEPIECE_SPACE, Vocabulary, components

# What a ByteLevel pre-tokenizer applies when its use_regex is on.
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# For a base that cuts nothing, these keep learned tokens inside a word, or a phrase.
_PLAIN_WORDS = r" *[\p{L}\p{M}]+| *\p{N}| *[^\s\p{L}\p{M}\p{N}]+|\s+"
_PLAIN_PHRASES = r" *[\p{L}\p{M}]+(?: [\p{L}\p{M}]+)*|" + _PLAIN_WORDS


def pattern_of(step: Json) -> str:
    pattern = step["pattern"]
    return pattern["Regex"] if "Regex" in pattern else regex.escape(pattern["String"])


def split_step(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _unsupported(step: Json) -> UserError:
    name = " ".join([step["type"], step.get("behavior", "")]).strip()
    return UserError(f"tokenizer.json has a {name} step, which is not supported; choose a model without it")


def _normaliser(step: Json) -> Callable[[str], str]:
    if step["type"] in ("NFC", "NFD", "NFKC", "NFKD"):
        return partial(unicodedata.normalize, step["type"])
    if step["type"] == "Lowercase":
        return str.lower
    if step["type"] == "Replace":
        return partial(regex.compile(pattern_of(step)).sub, lambda _: step["content"])
    raise _unsupported(step)


def _cut_pattern(step: Json) -> str | None:
    """The pattern whose matches the step isolates, if it cuts at all."""
    match step:
        case {"type": "ByteLevel"}:
            return GPT2_PATTERN if step.get("use_regex", True) else None
        case {"type": "Metaspace"}:
            return " [^ ]*" if step.get("split", True) else None
        case {"type": "Digits"}:
            return r"\p{N}" if step["individual_digits"] else r"\p{N}+"
        case {"type": "Punctuation", "behavior": "Isolated" | "Contiguous"}:
            return r"[\p{P}$+<=>^`|~]" + ("+" if step["behavior"] == "Contiguous" else "")
        case {"type": "Split", "behavior": "Isolated"} | {"type": "Split", "behavior": "Removed", "invert": True}:
            return pattern_of(step)
    raise _unsupported(step)


def cut_patterns(vocabulary: Vocabulary) -> tuple[str, ...]:
    return tuple(pattern for step in components(vocabulary.pre_tokenizer) if (pattern := _cut_pattern(step)))


def _isolator(pattern: str) -> Callable[[str], list[str]]:
    """A function from text to the pattern's matches and the stretches between them, empty ones too."""
    compiled = regex.compile(f"({pattern})")
    split = partial(compiled.split, concurrent=False)  # By default it gives up the GIL at every match.
    if compiled.groups == 1:
        return split
    return lambda text: [part for index, part in enumerate(split(text)) if index % (compiled.groups + 1) < 2]


class Splitter:
    """Works on real text: a SentencePiece-style space is a space here.

    A base with no cuts of its own gets `default_cuts`: "words", "phrases", or None to leave text whole.
    """

    def __init__(self, vocabulary: Vocabulary, default_cuts: str | None = "words") -> None:
        normalisers = components(vocabulary.normalizer)
        steps = components(vocabulary.pre_tokenizer)
        self._adds_space = any(
            step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" or step.get("add_prefix_space")
            for step in normalisers + steps
        )
        self._normalisers = [
            _normaliser(step)
            for step in normalisers
            if step["type"] != "Prepend" and step.get("content") != SENTENCEPIECE_SPACE
        ]
        patterns = list(cut_patterns(vocabulary))
        self.cuts_text = bool(patterns)
        if default_cuts and not any(r"\p{L" in pattern for pattern in patterns):
            patterns.append(_PLAIN_PHRASES if default_cuts == "phrases" else _PLAIN_WORDS)
        # Added tokens that are not special match before any cut, and stay whole.
        self._whole = {text for text, token in vocabulary.added.items() if not token["special"]}
        if self._whole:
            patterns.insert(0, "|".join(map(regex.escape, sorted(self._whole, key=len, reverse=True))))
        self._cuts = [_isolator(pattern) for pattern in patterns]

    def normalise(self, text: str) -> str:
        for normaliser in self._normalisers:
            text = normaliser(text)
        return text

    def _pieces(self, texts: list[str]) -> list[str]:
        for cut in self._cuts:
            pieces = ([text] if len(text) < 2 or text in self._whole else cut(text) for text in texts)
            texts = list(itertools.chain.from_iterable(pieces))
        return texts

    def cut(self, *texts: str) -> list[str]:
        """The words of normalised texts."""
        return list(filter(None, self._pieces(list(texts))))

    def split(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """The words of raw texts that each start a document or with a space, and each word's text index."""
        if self._normalisers or self._adds_space:
            normalised = map(self.normalise, texts.to_pylist())
            texts = as_strings([" " + t if self._adds_space and t[:1] != " " else t for t in normalised])
        data, offsets = string_buffers(texts)
        # One long search is far quicker than many short ones, so texts that meet as words do are joined.
        seams = offsets[(offsets > 0) & (offsets < len(data))]
        apart = seams[(data[seams] != ord(" ")) | (data[seams - 1] <= ord(" "))]
        runs = [data[a:b].tobytes().decode() for a, b in itertools.pairwise([0, *apart, len(data)])]
        lengths = np.fromiter(map(len, self._pieces(runs)), np.int64)
        character_starts = np.append(np.flatnonzero(starts_character(data)), len(data))
        return cut_further(texts, character_starts[np.cumsum(lengths)])

    def cuts_at(self, mark: str) -> bool:
        return self.cut(f"a{mark}a")[0] == "a"
