"""`iptx extend`: a tokenizer and some text in, a larger tokenizer out."""

import unicodedata
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from iptx_jax.corpus.sources import Locations, Source, open_sources
from iptx_jax.errors import UserError
from iptx_jax.hub import Location, model_folder
from iptx_jax.outputs import output_folder
from iptx_jax.settings import TokenizerSettings
from iptx_jax.tokenizer import llama_cpp, pruning
from iptx_jax.tokenizer.counting import Shelf, WordCounter
from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.expansion import FILE_NAME, Expansion, NewToken, SourceSummary, old_pieces
from iptx_jax.tokenizer.folder import TOKENIZER_FILES, write_tokenizer
from iptx_jax.tokenizer.growth import Growth
from iptx_jax.tokenizer.runtimes import runtime_obstacles
from iptx_jax.tokenizer.splitting import Splitter
from iptx_jax.tokenizer.strings import as_strings


def extend(
    model: Location,
    out: Location,
    data: Locations | None = None,
    keep: Locations | None = None,
    weights: Mapping[str, float] | None = None,
    columns: Mapping[str, str] | None = None,
    **settings: Any,
) -> Expansion:
    """Extends `model`'s tokenizer and writes it to the folder `out`.

    `data` and `keep` map names to paths. `settings` are the fields of `TokenizerSettings`.
    """
    checked = TokenizerSettings(**settings)
    if not data and not checked.terms:
        raise UserError("nothing to learn from; give --data NAME=PATH or --terms FILE")
    sources = open_sources(data or {}, keep, weights, columns)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(WordCounter(sources, checked).start_workers)
        base = model_folder(model)
    with output_folder(Path(out), base, FILE_NAME, TOKENIZER_FILES) as partial:
        return write_extension(str(model), base, sources, checked, partial)


def write_extension(
    name: str, base: Path, sources: Sequence[Source], settings: TokenizerSettings, out: Path, shelf: Shelf | None = None
) -> Expansion:
    growth = Growth(base, sources, settings, shelf)
    vocabulary = growth.vocabulary
    pieces = old_pieces(growth.base, vocabulary)
    pruned = _prune(growth) if settings.prune else []
    encoder = WordEncoder(vocabulary)
    uses = list(map(encoder.histogram, growth.words))
    target_uses = np.zeros(len(vocabulary), np.int64)
    for source, histogram in zip(sources, uses, strict=True):
        target_uses += 0 if source.kept else histogram
    tokens = [
        NewToken(
            id=vocabulary.ids[token],
            token=token,
            text=vocabulary.raw(token).decode(errors="backslashreplace"),
            pieces=found,
            count=int(target_uses[vocabulary.ids[token]]),
        )
        for token, found in pieces.items()
    ]
    summaries = _summarise(growth, encoder, uses)
    expansion = Expansion(
        base_model=name,
        base_size=len(growth.base),
        size=len(vocabulary),
        split=growth.split.rule,
        split_reason=growth.split.reason,
        runtimes=runtime_obstacles(base, growth.base, vocabulary),
        notes=growth.notes + _changes_to_kept_text(growth, summaries),
        sources=summaries,
        terms=growth.terms,
        pruned=pruned,
        tokens=tokens,
    )
    write_tokenizer(vocabulary, base, out)
    expansion.write(out)
    return expansion


def _prune(growth: Growth) -> list[str]:
    """Moves the new tokens onto the ids of old ones that the text uses least, and returns those."""
    vocabulary, old_size = growth.vocabulary, len(growth.base)
    rates, encoder = np.zeros(len(vocabulary)), WordEncoder(vocabulary)
    for scan, histogram in zip(growth.scans, map(encoder.histogram, growth.words), strict=True):
        rates += histogram / scan.characters
    listed = [growth.base_splitter.normalise(term.term) for term in growth.terms if term.status != "cut"]
    rates[encoder.encode(as_strings(listed + [" " + term for term in listed])).ids] = np.inf
    leaves = pruning.choose_leaves(vocabulary, old_size, rates)
    vocabulary.replace_tokens(dict(zip(leaves, vocabulary.tokens[old_size:], strict=True)))
    return leaves


def _share_of_lines_changed(old: WordEncoder, new: WordEncoder, lines: list[str]) -> float:
    encodings = []
    for encoder in (old, new):
        if encoder is old or not new.vocabulary.cuts_like(old.vocabulary):
            words, line_of_word = Splitter(encoder.vocabulary).split(as_strings(lines))
        ids, offsets = encoder.encode(words)
        encodings.append(np.split(ids, offsets[np.searchsorted(line_of_word, range(1, len(lines)))]))
    return float(np.mean([not np.array_equal(*pair) for pair in zip(*encodings, strict=True)]))


def _summarise(growth: Growth, encoder: WordEncoder, uses: list[np.ndarray]) -> dict[str, SourceSummary]:
    return {
        scan.source.name: SourceSummary(
            kept=scan.source.kept,
            characters=scan.characters,
            tokens_before=before,
            tokens_after=int(after.sum()),
            not_nfc=float(np.mean([not unicodedata.is_normalized("NFC", line) for line in scan.sample])),
            lines_changed=_share_of_lines_changed(growth.base_encoder, encoder, scan.sample)
            if scan.source.kept
            else None,
        )
        for scan, before, after in zip(growth.scans, growth.base_tokens(), uses, strict=True)
    }


def _changes_to_kept_text(growth: Growth, summaries: dict[str, SourceSummary]) -> list[str]:
    """Our own rules leave kept text's cuts alone, but llama.cpp's replaces the base's for all text."""
    if growth.split.pre_tokenizer is not llama_cpp.MARKS_RULE:
        return []
    cause = "llama.cpp's rule" + (" and pruning" if growth.settings.prune else "")
    return [
        f"Under {cause}, {kept.lines_changed:.2%} of the lines of {name} get other ids, and its token "
        f"count changes by {kept.tokens_after / kept.tokens_before - 1:+.2%}."
        for name, kept in summaries.items()
        if kept.kept
    ] or ["llama.cpp's rule may cut numbers, line ends and code differently. Give --keep text to see by how much."]
