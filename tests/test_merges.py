"""The compiled counting, encoding and merge loop, against plain references."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import iptx_jax
from iptx_jax.corpus import sources
from iptx_jax.settings import TokenizerSettings
from iptx_jax.tokenizer import counting
from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.splitting import Splitter
from iptx_jax.tokenizer.strings import as_strings
from iptx_jax.tokenizer.vocabulary import Vocabulary, read_vocabulary
from tests import builders, prose, reference_bpe

WORDS = st.lists(st.text("aeht", min_size=1, max_size=14), min_size=1, max_size=30)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("merges")


@given(WORDS, st.just([]) | WORDS, st.integers(1, 40), st.integers(1, 3), st.integers(3, 20))
def test_merges_equal_the_slow_reference(small_tokenizer, scratch, target, kept, budget, min_count, longest):
    data = {"target": prose.write_jsonl(scratch / "target.jsonl", target)}
    keep = {"kept": prose.write_jsonl(scratch / "kept.jsonl", kept)} if kept else {}
    guard = 0.7310585  # No ratio of small counts lands on it.
    settings = {"new_tokens": budget, "min_count": min_count, "max_token_length": longest, "guard": guard}
    iptx_jax.extend(small_tokenizer, scratch / "out", data, keep, **settings)
    base = read_vocabulary(small_tokenizer)
    guard_in_counts = guard * len("".join(kept)) / len("".join(target))
    expected = reference_bpe.learn(base.tokens, base.merges, target, kept, guard_in_counts, budget, min_count, longest)
    assert read_vocabulary(scratch / "out").merges[len(base.merges) :] == expected


@given(WORDS, st.randoms(use_true_random=False))
def test_words_encode_in_rank_order_even_if_ranks_are_shuffled(small_tokenizer, words, random):
    content = builders.read(small_tokenizer / "tokenizer.json")
    content["model"]["merges"] = [merge for merge in content["model"]["merges"] if set(merge) <= set("aeht ")]
    random.shuffle(content["model"]["merges"])
    vocabulary = Vocabulary(content)
    ids, offsets = WordEncoder(vocabulary).merge(as_strings(words))
    ours = [[vocabulary.tokens[index] for index in word] for word in np.split(ids, offsets[1:-1])]
    assert ours == [reference_bpe.encode(word, reference_bpe.ranks_of(vocabulary.merges)) for word in words]


def test_workers_count_many_files_as_one_pass_over_whole_documents_would(small_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_BYTES_WORTH_WORKERS", 0)
    monkeypatch.setattr(counting, "_SLICE_BYTES", 2000)
    monkeypatch.setattr(sources, "_PART_BYTES", 5000)
    texts = [f"  {text}\n\n    x = 1  \t# it's" for text in prose.documents("hi", 90)]
    for part in range(3):
        prose.write_jsonl(tmp_path / f"{part}.jsonl", texts[part::3])
    splitter, found = Splitter(read_vocabulary(small_tokenizer)), sources.open_sources({"hi": tmp_path})
    assert len(found[0].parts()) == 3
    counter = counting.WordCounter(found, TokenizerSettings())
    (words,) = counter.words(counter.scan(), splitter)
    assert dict(zip(words.strings.to_pylist(), words.counts, strict=True)) == Counter(splitter.cut(*texts))


def test_thinning_meets_its_budget_keeps_common_words_and_stays_unbiased():
    counts = np.array([5000] * 10 + [1] * 50_000)
    whole = counting.Counts(as_strings([f"word{index}" for index in range(len(counts))]), counts)
    thinned = whole.thin(whole.cost / 10)
    assert thinned.cost <= whole.cost / 10
    assert thinned.counts[:10].tolist() == [5000] * 10
    assert thinned.counts[10:].sum() == pytest.approx(50_000, rel=0.05)


def test_text_beyond_the_memory_budget_is_sampled_and_reported(small_tokenizer, corpus, tmp_path, monkeypatch):
    whole = iptx_jax.extend(small_tokenizer, tmp_path, {"th": corpus["th"]}, new_tokens=100)
    monkeypatch.setattr(counting, "_COST_PER_BYTE", 100_000)
    sampled = iptx_jax.extend(small_tokenizer, tmp_path, {"th": corpus["th"]}, new_tokens=100)
    assert any("--memory-gb" in note for note in sampled.notes)
    assert len({token.token for token in whole.tokens} & {token.token for token in sampled.tokens}) > 70


def test_a_long_stream_is_thinned_no_more_than_its_length_needs():
    batch = counting.Counts(as_strings([f"{index:07}" for index in range(500)]), np.ones(500, np.int64))
    total = counting._Total(budget=batch.cost)
    for first in range(0, 50_000, 500):
        total.add(counting.Counts(as_strings([f"{index:07}" for index in range(first, first + 500)]), batch.counts))
    result = total.result()
    assert len(result.counts) > 250
    assert result.counts.sum() == pytest.approx(50_000, rel=0.15)


def test_a_source_beyond_the_text_limit_is_read_in_part(small_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_PART_BYTES", 1)
    (tmp_path / "text").mkdir()
    for part in range(8):
        (tmp_path / f"text/{part}.txt").write_text("garden " * 100)
    expansion = iptx_jax.extend(small_tokenizer, tmp_path / "out", {"en": tmp_path / "text"}, max_text_gb=1500e-9)
    assert expansion.sources["en"].characters == 2 * 700
    assert any("--max-text-gb" in note for note in expansion.notes)
