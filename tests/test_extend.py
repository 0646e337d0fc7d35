"""`extend` end to end. docs/architecture.md explains the labels."""

import json
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iptx_jax
from iptx_jax.hub import model_folder
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.tokenizer.vocabulary import read_vocabulary
from tests import builders, prose, reference_bpe

ENGLISH = [
    "It's 5:30 and the ferry's  late;\tnobody minds.\n\nShe read 1,024 pages of the report.",
    "def area(radius):\n    return 3.14159 * radius ** 2  # in m^2\n",
]
AWKWARD = ["  two spaces", "tab\tand\r\nline", "🦩 unseen", "नमस्ते दुनिया। ", "e\u0301 combining", "ก็ได้ 12"]


@pytest.fixture(params=["gpt2", "smollm2", "llama3", "mistral"])
def base(request):
    names = {"gpt2": builders.DISTILGPT2, "smollm2": builders.SMOLLM2}
    return model_folder(names[request.param]) if request.param in names else request.getfixturevalue(request.param)


def count(tokenizer, texts):
    return sum(map(len, tokenizer.encode(texts)))


def learned(base, out):
    return read_vocabulary(out).merges[len(read_vocabulary(base).merges) :]


@pytest.mark.parametrize("split", ["auto", "phrases"])
def test_t1_t2_real_tokenizers_extend_in_place(base, corpus, tmp_path, split):
    data = {language: corpus[language] for language in ("hi", "th", "vi")}
    expansion = iptx_jax.extend(base, tmp_path, data, {"en": corpus["en"]}, new_tokens=900, split=split)
    old, new = read_vocabulary(base), read_vocabulary(tmp_path)
    assert new.tokens[: len(old)] == old.tokens
    assert new.merges[: len(old.merges)] == old.merges
    assert [token.id for token in expansion.tokens] == list(range(len(old), len(old) + 900))
    assert len(set(new.ids.values())) == len(new.ids) == expansion.size
    assert new.content["post_processor"] == old.content["post_processor"]
    assert Expansion.read(tmp_path) == expansion

    ranks = reference_bpe.ranks_of(new.merges)
    for token in expansion.tokens:
        assert reference_bpe.encode(list(token.token), ranks) == [token.token]
        assert b"".join(old.raw(old.tokens[piece]) for piece in token.pieces) == new.raw(token.token)

    before, after = Tokenizer(base), Tokenizer(tmp_path)
    assert after.encode(ENGLISH, add_special_tokens=True) == before.encode(ENGLISH, add_special_tokens=True)
    for text in AWKWARD + prose.documents("th", 3, seed=1):
        assert after.decode(after.encode([text])[0]) == before.decode(before.encode([text])[0])
    for language in data:
        unseen, seen = prose.documents(language, seed=1), prose.documents(language)
        assert count(before, unseen) > 1.3 * count(after, unseen)
        # The summary comes from our own splitter and encoder, and must be what the library gives.
        assert expansion.sources[language].tokens_before == count(before, seen)
        assert expansion.sources[language].tokens_after == count(after, seen)


def test_t1_e2_transformers_gives_our_ids_and_the_same_special_tokens(transformers, base, corpus, tmp_path):
    iptx_jax.extend(base, tmp_path, {"hi": corpus["hi"]}, new_tokens=200)
    old, new = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (base, tmp_path))
    texts = ENGLISH + AWKWARD + prose.documents("hi", 5, seed=1)
    assert new(texts).input_ids == Tokenizer(tmp_path).encode(texts, add_special_tokens=True)
    assert new.get_vocab().items() >= old.get_vocab().items()
    assert len(new) == len(old) + 200
    assert (new.bos_token_id, new.eos_token_id, new.unk_token_id) == (
        old.bos_token_id,
        old.eos_token_id,
        old.unk_token_id,
    )
    assert new(f"a{old.eos_token}").input_ids == old(f"a{old.eos_token}").input_ids
    assert not {"vocab.json", "merges.txt", "tokenizer.model"} & {path.name for path in tmp_path.iterdir()}


def test_words_are_cut_as_the_library_cuts_them(transformers, base, corpus, tmp_path):
    from tokenizers import Tokenizer as Library

    from iptx_jax.tokenizer.splitting import Splitter
    from iptx_jax.tokenizer.strings import as_strings

    iptx_jax.extend(base, tmp_path, {"hi": corpus["hi"]}, new_tokens=1, split="marks")
    vocabulary, library = read_vocabulary(tmp_path), Library.from_file(str(tmp_path / "tokenizer.json"))
    splitter = Splitter(vocabulary, default_cuts=None)

    @given(st.lists(st.text("ab'sT 1२\n\t,(कि्ัก\u0301é🦩", min_size=1, max_size=12), min_size=1, max_size=4))
    def check(texts):
        theirs = [piece for text in texts for piece, _ in library.pre_tokenizer.pre_tokenize_str(text)]
        assert [vocabulary.spell(word.encode()) for word in splitter.split(as_strings(texts))[0].to_pylist()] == theirs

    check()


def test_t3_lookup_only_words_keep_their_ids(llama3, tmp_path):
    old, word = read_vocabulary(llama3), " việc"
    spelled = old.spell(word.encode())
    assert len(reference_bpe.encode(list(spelled), reference_bpe.ranks_of(old.merges))) > 1
    data = {"vi": prose.write_jsonl(tmp_path / "vi.jsonl", ["công" + word * 3] * 20)}
    kept = iptx_jax.extend(llama3, tmp_path / "keep", data, new_tokens=10, split="keep")
    assert not any("iệc" in token.text or "ệ" in token.text for token in kept.tokens)
    assert Tokenizer(tmp_path / "keep").encode([word]) == [[old.ids[spelled]]]

    joined = iptx_jax.extend(llama3, tmp_path / "phrases", data, new_tokens=1000, split="phrases")
    assert Tokenizer(tmp_path / "phrases").encode([f"the{word} of"]) == Tokenizer(llama3).encode([f"the{word} of"])
    assert [old.ids[spelled]] * 2 in [token.pieces for token in joined.tokens]


def test_t4_both_spellings_of_merges_and_a_missing_type_give_one_result(corpus, tmp_path):
    content = builders.small_tokenizer_json()
    assert "type" not in content["model"]
    assert isinstance(content["model"]["merges"][0], str)
    builders.write_tokenizer(tmp_path / "a", content)
    content["model"] |= {"type": "BPE", "merges": [merge.split(" ") for merge in content["model"]["merges"]]}
    builders.write_tokenizer(tmp_path / "b", content)
    for name in "ab":
        iptx_jax.extend(tmp_path / name, tmp_path / f"{name}-out", {"hi": corpus["hi"]}, new_tokens=50)
    assert (tmp_path / "a-out/tokenizer.json").read_bytes() == (tmp_path / "b-out/tokenizer.json").read_bytes()


@pytest.mark.parametrize("legacy", [False, True])
def test_t9_a_missing_character_becomes_a_token(mistral, tmp_path, legacy):
    content = builders.read(mistral / "tokenizer.json")
    if legacy:  # As Llama 2's and TinyLlama's files have it.
        space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        content["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
        content["pre_tokenizer"] = None
    builders.write(tmp_path / "base/tokenizer.json", content)
    builders.write(tmp_path / "base/tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    assert "筹" not in content["model"]["vocab"]
    data = {"zh": prose.write_jsonl(tmp_path / "zh.jsonl", ["众筹 筹集 统筹了 筹"] * 9 + ["罕见鱻字"])}
    expansion = iptx_jax.extend(tmp_path / "base", tmp_path / "out", data, new_tokens=20)
    new, tokenizer = read_vocabulary(tmp_path / "out"), Tokenizer(tmp_path / "out")
    character = next(token for token in expansion.tokens if token.text == "筹")
    assert [new.tokens[piece] for piece in character.pieces] == ["<0xE7>", "<0xAD>", "<0xB9>"]
    assert all(character.id in ids for ids in tokenizer.encode(["x筹", "x筹x"]))
    assert len(tokenizer.encode(["众筹"])[0]) == 1
    assert not any("<0x" in left + right for left, right in new.merges)
    assert not any(" " in token.text.lstrip() for token in expansion.tokens)  # T10
    assert tokenizer.decode(tokenizer.encode(["筹🦩鱻"])[0]) == "筹🦩鱻"


def test_t1_what_tokenizer_config_json_amends_is_kept(transformers, mistral, corpus, tmp_path):
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normaliser = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    content = builders.read(mistral / "tokenizer.json") | {"normalizer": normaliser, "pre_tokenizer": None}
    builders.write(tmp_path / "base/tokenizer.json", content)
    added = {"32000": {"content": "<think>", "special": False, "normalized": False}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added}
    builders.write(tmp_path / "base/tokenizer_config.json", config)
    assert (
        iptx_jax.extend(tmp_path / "base", tmp_path / "out", {"hi": corpus["hi"]}, new_tokens=9).tokens[0].id == 32001
    )
    old, new = (transformers.AutoTokenizer.from_pretrained(tmp_path / name) for name in ("base", "out"))
    texts = ["a</s>\na", "<s>a", " a <think>b"]
    assert new(texts).input_ids == old(texts).input_ids


def test_t10_a_base_that_cuts_nothing_and_one_huge_line(corpus, tmp_path):
    content = builders.small_tokenizer_json()
    content["pre_tokenizer"]["use_regex"] = False
    base = builders.write_tokenizer(tmp_path / "base", content)
    line = "".join(filter(str.isalpha, "".join(prose.documents("ru", 300))))
    (tmp_path / "line.txt").write_text(line * (5_000_000 // len(line.encode())), encoding="utf-8")
    data = {"line": tmp_path / "line.txt", "vi": corpus["vi"]}
    expansion = iptx_jax.extend(base, tmp_path / "out", data, new_tokens=300, max_token_length=8)
    texts = [read_vocabulary(base).raw(token.token).decode(errors="ignore") for token in expansion.tokens]
    assert len(texts) == 300
    assert all(len(text) <= 8 and " " not in text.lstrip() for text in texts)


@pytest.mark.parametrize("normaliser", [None, {"type": "NFC"}])
def test_t11_the_normaliser_is_applied_and_kept(tmp_path, normaliser):
    base = builders.write_tokenizer(tmp_path / "base", builders.small_tokenizer_json() | {"normalizer": normaliser})
    texts = prose.documents("vi", 50)
    data = {"vi": prose.write_jsonl(tmp_path / "vi.jsonl", texts + [unicodedata.normalize("NFD", t) for t in texts])}
    expansion = iptx_jax.extend(base, tmp_path / "out", data, new_tokens=200)
    assert expansion.sources["vi"].not_nfc == 0.5
    assert builders.read(tmp_path / "out/tokenizer.json")["normalizer"] == normaliser
    assert any("\u0323" in token.text for token in expansion.tokens) == (normaliser is None)


@pytest.mark.parametrize(
    ("texts", "reason"), [(["жук"] * 9, "ran out of pairs"), (["жук"] * 9 + ["ёж"], "fewer than 2 times")]
)
def test_t12_a_small_corpus_adds_fewer_tokens_and_says_why(small_tokenizer, tmp_path, texts, reason):
    data = {"ru": prose.write_jsonl(tmp_path / "ru.jsonl", texts)}
    expansion = iptx_jax.extend(small_tokenizer, tmp_path / "out", data, new_tokens=100)
    assert len(expansion.tokens) == 5
    assert any("95 tokens fewer" in note and reason in note for note in expansion.notes)


def test_t13_the_spelling_of_a_special_token_is_never_learned(tmp_path):
    content = builders.small_tokenizer_json()
    content["added_tokens"][0]["content"] = "STOP"
    base = builders.write_tokenizer(tmp_path / "base", content)
    builders.write(base / "tokenizer_config.json", {"eos_token": "STOP"})
    iptx_jax.extend(base, tmp_path / "out", {"en": prose.write_jsonl(tmp_path / "x.jsonl", ["STOP"] * 9)}, new_tokens=9)
    assert "STOP" not in [left + right for left, right in learned(base, tmp_path / "out")]
    assert 999 not in Tokenizer(tmp_path / "out").encode(["STOP"])[0]


@pytest.mark.parametrize(
    ("model", "kind"),
    [({"type": "WordPiece", "vocab": {"a": 0}}, "WordPiece"), ({"vocab": [["a", 0.0]], "unk_id": 0}, "Unigram")],
)
def test_t14_other_kinds_of_tokenizer_are_refused_by_name(corpus, tmp_path, model, kind):
    base = builders.write_tokenizer(tmp_path / "base", builders.small_tokenizer_json() | {"model": model})
    with pytest.raises(iptx_jax.UserError, match=kind):
        iptx_jax.extend(base, tmp_path / "out", {"hi": corpus["hi"]})


@pytest.mark.parametrize("split", ["auto", "phrases"])
def test_t15_an_extended_tokenizer_extends_again(small_tokenizer, corpus, tmp_path, split):
    once, twice = tmp_path / "once", tmp_path / "twice"
    iptx_jax.extend(small_tokenizer, once, {"hi": corpus["hi"]}, new_tokens=200, split=split)
    second = iptx_jax.extend(once, twice, {"th": corpus["th"]}, new_tokens=200, split=split)
    assert (second.base_size, second.size, second.split) == (1200, 1400, split.replace("auto", "marks"))
    assert Tokenizer(twice).encode(prose.documents("hi")) == Tokenizer(once).encode(prose.documents("hi"))
    assert count(Tokenizer(once), prose.documents("th")) > 2 * count(Tokenizer(twice), prose.documents("th"))


def test_each_split_rule_goes_past_the_ceiling_of_the_last(small_tokenizer, corpus, tmp_path):
    tokens = {}
    for split in ("keep", "marks", "phrases"):
        expansion = iptx_jax.extend(
            small_tokenizer, tmp_path / split, {"hi": corpus["hi"]}, new_tokens=900, split=split
        )
        tokens[split] = count(Tokenizer(tmp_path / split), prose.documents("hi", seed=1))
        assert max(len(token.text.split()) for token in expansion.tokens) == (3 if split == "phrases" else 1)
    assert tokens["keep"] > 1.5 * tokens["marks"] > 1.5 * tokens["phrases"]
    assert read_vocabulary(tmp_path / "keep").pre_tokenizer == read_vocabulary(small_tokenizer).pre_tokenizer
    other_scripts = [*prose.documents("th", 5), "e\u0301a"]
    assert count(Tokenizer(tmp_path / "marks"), other_scripts) <= count(Tokenizer(small_tokenizer), other_scripts)
    assert "ั" not in json.dumps(read_vocabulary(tmp_path / "marks").pre_tokenizer, ensure_ascii=False)


QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    ("language", "model_type", "rule", "reason"),
    [("hi", "qwen3", "marks", "Devanagari"), ("hi", "qwen2", "keep", "qwen2"), ("ru", "qwen3", "keep", "does not cut")],
)
def test_auto_takes_marks_only_where_they_pay_and_transformers_follows(
    transformers, corpus, tmp_path, language, model_type, rule, reason
):
    split = {"type": "Split", "pattern": {"Regex": QWEN_PATTERN}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]}}
    base, out = (builders.write_tokenizer(tmp_path / "base", builders.small_tokenizer_json() | steps), tmp_path / "out")
    builders.write(base / "config.json", builders.CONFIGS[model_type])
    expansion = iptx_jax.extend(base, out, {language: corpus[language]}, new_tokens=300)
    assert expansion.split == rule
    assert reason in expansion.split_reason
    builders.write(out / "config.json", builders.CONFIGS[model_type])
    texts = prose.documents(language, 9, seed=1)
    assert transformers.AutoTokenizer.from_pretrained(out)(texts).input_ids == Tokenizer(out).encode(texts)


def test_a_phrase_has_no_more_words_than_asked(small_tokenizer, corpus, tmp_path):
    options = {"new_tokens": 900, "split": "phrases", "max_phrase_words": 2}
    expansion = iptx_jax.extend(small_tokenizer, tmp_path / "out", {"hi": corpus["hi"]}, **options)
    assert max(len(token.text.split()) for token in expansion.tokens) == 2


def test_with_no_new_tokens_the_split_rule_stays_unless_another_is_asked_for(small_tokenizer, corpus, tmp_path):
    for asked, taken in {"auto": "keep", "marks": "marks"}.items():
        expansion = iptx_jax.extend(small_tokenizer, tmp_path / asked, {"hi": corpus["hi"]}, new_tokens=0, split=asked)
        assert expansion.split == taken


def test_a_small_source_gets_as_much_as_a_large_one_unless_weighted(small_tokenizer, corpus, tmp_path):
    def russian_tokens(copies, **options):
        data = {"ru": corpus["ru"], "hi": prose.write_jsonl(tmp_path / "hi.jsonl", prose.documents("hi") * copies)}
        return (
            iptx_jax.extend(small_tokenizer, tmp_path / "out", data, new_tokens=200, **options)
            .sources["ru"]
            .tokens_after
        )

    assert russian_tokens(1) == pytest.approx(russian_tokens(30), rel=0.002)
    assert russian_tokens(1, weights={"ru": 5}) < 0.95 * russian_tokens(1)


def test_the_guard_refuses_what_kept_text_uses_and_reports_changed_lines(small_tokenizer, tmp_path):
    data = {"domain": prose.write_jsonl(tmp_path / "data.jsonl", ["kubelet garden"] * 50)}
    keep = {"en": prose.write_jsonl(tmp_path / "keep.jsonl", ["my garden", "a house"] * 5)}
    guarded = iptx_jax.extend(small_tokenizer, tmp_path / "out", data, keep, new_tokens=50)
    assert "kubelet" in [token.text for token in guarded.tokens]
    assert guarded.sources["en"].lines_changed == 0
    assert iptx_jax.extend(small_tokenizer, tmp_path / "out", data, keep, guard=10).sources["en"].lines_changed == 0.5
    (tmp_path / "terms.txt").write_text("garden\n")
    listed = iptx_jax.extend(small_tokenizer, tmp_path / "out", data, keep, terms=str(tmp_path / "terms.txt"))
    assert listed.sources["en"].lines_changed == 0.5


def test_without_keep_a_non_latin_target_leaves_ascii_alone(small_tokenizer, tmp_path):
    texts = [f"{text} garden, Visit{text[:4]} ..... 2024" for text in prose.documents("ru")]
    data = {"ru": prose.write_jsonl(tmp_path / "ru.jsonl", texts)}
    expansion = iptx_jax.extend(small_tokenizer, tmp_path / "out", data, new_tokens=500, split="phrases")
    vocabulary = read_vocabulary(tmp_path / "out")
    assert len(expansion.tokens) == 500
    assert not any(vocabulary.raw(token.token).isascii() for token in expansion.tokens)


def test_earlier_output_is_replaced_but_nothing_else_is(small_tokenizer, corpus, tmp_path):
    data = {"hi": corpus["hi"]}
    for size in (5, 6):
        assert len(iptx_jax.extend(small_tokenizer, tmp_path, data, new_tokens=size).tokens) == size
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(iptx_jax.UserError, match=r"notes\.txt"):
        iptx_jax.extend(small_tokenizer, tmp_path, data)
    for inside in (small_tokenizer, small_tokenizer / "bigger"):
        with pytest.raises(iptx_jax.UserError, match="base model's folder"):
            iptx_jax.extend(small_tokenizer, inside, data)


def test_the_tokenizer_half_runs_without_importing_jax(small_tokenizer, corpus, tmp_path):
    flags = ["--model", str(small_tokenizer), "--data", f"hi={corpus['hi']}", "--new-tokens", "64", "--out"]
    program = (
        f"import sys; from iptx_jax.cli import main; assert main(['extend', *{flags}, 'a']) == 0; "
        f"assert main(['profile', *{flags}, 'b']) == 0; assert 'jax' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert "Added 64 tokens" in printed
    assert "Split rule: marks" in printed
