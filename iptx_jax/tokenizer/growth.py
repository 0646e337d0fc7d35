"""Grows a vocabulary from text and terms: the work that `extend` and `profile` share."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from iptx_jax.console import say
from iptx_jax.corpus.sources import Source
from iptx_jax.corpus.term_lists import read_terms
from iptx_jax.settings import TokenizerSettings
from iptx_jax.tokenizer import learning, llama_cpp, rules, terms
from iptx_jax.tokenizer.counting import Shelf, WordCounter
from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.runtimes import transformers_obstacle
from iptx_jax.tokenizer.splitting import Splitter
from iptx_jax.tokenizer.strings import as_strings
from iptx_jax.tokenizer.vocabulary import read_vocabulary

_WORD_SHARE = 0.75  # Of the budget, spent inside words before phrases may compete.
_FEW_USES = 5


class Growth:
    """`vocabulary` is `base` with the chosen split rule and the new tokens; `words` are cut by that rule.

    `single_words` are the same, except that they never join into phrases.
    """

    def __init__(
        self, folder: Path, sources: Sequence[Source], settings: TokenizerSettings, shelf: Shelf | None = None
    ) -> None:
        self.base, self.settings = read_vocabulary(folder), settings
        self.base_splitter = Splitter(self.base)
        listed = read_terms(settings.terms) if settings.terms else []
        self.notes: list[str] = []
        self.terms: list[terms.TermStatus] = []
        self._counter = WordCounter(sources, settings, shelf)
        self.base_encoder = WordEncoder(self.base)
        with ThreadPoolExecutor(1) as pool:  # Numba starts up while the workers count.
            pool.submit(self.base_encoder.merge, as_strings(["a"]))
            self.scans = self._counter.scan()

        untouched = settings.split == "auto" and not settings.token_budget and not listed
        samples = [] if untouched else [scan.sample for scan in self.scans if not scan.source.kept]
        if listed:
            samples.append(random.Random(0).sample(listed, len(listed)))  # Shuffled, as the others are.
        if settings.runtime == "llama.cpp":
            self.split = rules.choose_llama_cpp_split(self.base, settings.split, samples)
        else:
            self.split = rules.choose_split(self.base, settings.split, samples, transformers_obstacle(folder))
        self.vocabulary = rules.with_pre_tokenizer(self.base, self.split.pre_tokenizer)
        if settings.runtime == "llama.cpp":
            self.notes += llama_cpp.conform(self.vocabulary)
        self.words = self.single_words = self._counter.words(self.scans, Splitter(self.vocabulary))
        self._grow(listed)

    def _grow(self, listed: list[str]) -> None:
        phrases, phrase_splitter = self.split.rule == "phrases", Splitter(self.vocabulary, default_cuts="phrases")
        if phrases:
            terms.reach_lookup_words(self.vocabulary, phrase_splitter, " a")  # Lookup fails inside a phrase.
        if listed:
            self.terms += terms.add_terms(self.vocabulary, listed, phrases)
        if self.settings.new_tokens is not None and self._room < 0:
            self.notes.append(f"The terms and lookup-only words alone take {-self._room:,} tokens more than asked.")
        if phrases:
            self._learn(int(self._room * _WORD_SHARE), last=False)
            self.words = self._counter.words(self._counter.scan(whole_documents=True), phrase_splitter)
        self._learn(self._room, last=True)
        for scan, words in zip(self.scans, self.words, strict=True):
            if len(scan.source.parts(self.settings.max_text_gb * 1e9)) < len(scan.source.parts()):
                self.notes.append(f"To fit --max-text-gb, only evenly spaced parts of {scan.source.name} were read.")
            if words.floor > 1:
                note = f"To fit --memory-gb, words seen under {words.floor} times in {scan.source.name} were sampled."
                self.notes.append(note)

    @property
    def _room(self) -> int:
        return len(self.base) + self.settings.token_budget - len(self.vocabulary)

    def _learn(self, budget: int, last: bool) -> None:
        if budget <= 0 or all(scan.source.kept for scan in self.scans):
            return
        say(f"Learning up to {budget:,} merges")
        outcome = learning.learn(self.vocabulary, self.scans, self.words, budget, self.settings)
        if not last:
            return
        if outcome.shortfall:
            self.notes.append(f"Added {self._room:,} tokens fewer than asked: {outcome.shortfall}.")
        if outcome.refused:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in outcome.refused.most_common())
            self.notes.append(f"Merges refused: {reasons}.")
        if outcome.rarest and outcome.rarest < _FEW_USES:
            self.notes.append(f"The rarest merge was seen {outcome.rarest} times, too few to train; add text.")

    def base_tokens(self) -> list[int]:
        """For each source, its length under the base tokenizer."""
        unchanged = self.split.rule == "keep" and self.vocabulary.cuts_like(self.base)
        words = self.words if unchanged else self._counter.words(self.scans, self.base_splitter)
        return [int(self.base_encoder.histogram(part).sum()) for part in words]
