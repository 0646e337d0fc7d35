"""`iptx profile`: is expansion worth it, and with how many tokens?"""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from iptx_jax.corpus.sources import Locations, Source, open_sources
from iptx_jax.hub import Location, model_folder
from iptx_jax.outputs import output_folder
from iptx_jax.settings import LARGEST_PROFILE_SIZE, TokenizerSettings
from iptx_jax.storage import write_json
from iptx_jax.tokenizer import rules
from iptx_jax.tokenizer.advice import Advice, CurvePoint, advise, trace_curve
from iptx_jax.tokenizer.counting import Counts, Scan
from iptx_jax.tokenizer.growth import Growth
from iptx_jax.tokenizer.splitting import Splitter
from iptx_jax.tokenizer.strings import as_strings

FORMAT_VERSION = 1

_FILES = ("profile.json", "curve.png", "terms.txt")
_FRAGMENTED_WORDS = 200
_CANDIDATE_WORDS = 20_000
_MIN_WORD_COUNT = 3


@dataclass(frozen=True)
class FragmentedWord:
    word: str
    count: int
    tokens: float  # Under the base, averaged over its uses with and without a space before it.


@dataclass(frozen=True)
class SourceProfile:
    kept: bool
    characters: int
    tokens: int
    tokens_per_word: float  # Words are what lies between spaces, so in Thai or Chinese whole clauses.
    ceilings: dict[str, float | None]  # By split rule: times fewer tokens, if every piece were one token.
    fragmented: list[FragmentedWord]


@dataclass(frozen=True)
class Profile:
    split: str
    split_reason: str
    sources: dict[str, SourceProfile]
    curve: list[CurvePoint]
    advice: Advice


def _ceilings(growth: Growth, scan: Scan, tokens: int) -> dict[str, float | None]:
    base, lines = growth.base, as_strings(scan.sample)
    marks = rules.marks_to_admit(growth.base_splitter, [scan.sample])
    ceilings: dict[str, float | None] = {}
    for rule in ("keep", "marks", "phrases"):
        pre_tokenizer = base.pre_tokenizer
        if growth.base_splitter.cuts_text and (rule == "phrases" or (rule == "marks" and marks)):
            pre_tokenizer = rules.rewrite(base, marks, phrases=rule == "phrases")
            if pre_tokenizer is None:
                ceilings[rule] = None
                continue
        splitter = Splitter(rules.with_pre_tokenizer(base, pre_tokenizer), "phrases" if rule == "phrases" else "words")
        words = np.array([len(piece.split()) or 1 for piece in splitter.split(lines)[0].to_pylist()])
        ceilings[rule] = tokens / float(np.ceil(words / growth.settings.max_phrase_words).sum())
    return ceilings


def _fragmented(growth: Growth, words: Counts) -> list[FragmentedWord]:
    """The words that would save the most as single tokens."""
    commonest = np.argsort(-words.counts, kind="stable")[:_CANDIDATE_WORDS]
    strings = words.strings.take(commonest)
    lengths = np.diff(growth.base_encoder.encode(strings).offsets)
    totals: dict[str, np.ndarray] = {}
    for text, count, length in zip(strings.to_pylist(), words.counts[commonest], lengths, strict=True):
        word = text.removeprefix(" ")
        if word[:1].isalpha() and len(word) <= growth.settings.max_token_length and _is_lettered(word):
            totals[word] = totals.get(word, 0) + np.array([count, count * length])
    found = [FragmentedWord(word, int(count), float(tokens / count)) for word, (count, tokens) in totals.items()]
    found = [word for word in found if word.count >= _MIN_WORD_COUNT and word.tokens >= 2]
    return sorted(found, key=lambda word: word.count * (1 - word.tokens))[:_FRAGMENTED_WORDS]


def _is_lettered(word: str) -> bool:
    return all(unicodedata.category(character)[0] in "LM" for character in word)


def _profile_source(growth: Growth, scan: Scan, words: Counts, tokens: int) -> SourceProfile:
    sample_words, _ = growth.base_splitter.split(as_strings(scan.sample))
    sample_tokens = len(growth.base_encoder.encode(sample_words).ids)
    return SourceProfile(
        kept=scan.source.kept,
        characters=scan.characters,
        tokens=tokens,
        tokens_per_word=sample_tokens / sum(len(line.split()) for line in scan.sample),
        ceilings=_ceilings(growth, scan, sample_tokens),
        fragmented=[] if scan.source.kept else _fragmented(growth, words),
    )


def profile(
    model: Location,
    data: Locations,
    keep: Locations | None = None,
    out: Location | None = None,
    weights: Mapping[str, float] | None = None,
    columns: Mapping[str, str] | None = None,
    **settings: Any,
) -> Profile:
    """Learns merges as `extend` would, and reads off what each size saves. `out` gets a plot and a terms file."""
    settings.setdefault("new_tokens", LARGEST_PROFILE_SIZE)
    checked = TokenizerSettings(**settings)
    sources, base = open_sources(data, keep, weights, columns), model_folder(model)
    if out is None:
        return _profile(base, sources, checked)
    with output_folder(Path(out), base, _FILES[0], _FILES) as partial:
        _write(result := _profile(base, sources, checked), partial)
    return result


def _profile(base: Path, sources: list[Source], settings: TokenizerSettings) -> Profile:
    growth = Growth(base, sources, settings)
    tokens = growth.base_tokens()
    curve = trace_curve(growth, tokens, base)
    return Profile(
        split=growth.split.rule,
        split_reason=growth.split.reason,
        sources={
            scan.source.name: _profile_source(growth, scan, words, count)
            for scan, words, count in zip(growth.scans, growth.single_words, tokens, strict=True)
        },
        curve=curve,
        advice=advise(curve, [source for source in sources if not source.kept]),
    )


def _write(result: Profile, out: Path) -> None:
    from iptx_jax.tokenizer.plot import plot_curve  # Slow to import.

    words = dict.fromkeys(word.word for source in result.sources.values() for word in source.fragmented)
    write_json(out / "profile.json", {"format_version": FORMAT_VERSION, **vars(result)})
    (out / "terms.txt").write_text("".join(f"{word}\n" for word in words), encoding="utf-8")
    plot_curve(result.curve, result.advice, out / "curve.png")
