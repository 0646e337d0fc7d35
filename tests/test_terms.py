import random

import pytest

import iptx_jax
from iptx_jax.corpus.term_lists import read_terms
from iptx_jax.hub import model_folder
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.tokenizer.vocabulary import read_vocabulary
from tests import builders, reference_bpe


def add(base, tmp_path, text, **settings):
    (tmp_path / "terms.txt").write_bytes(text.encode())
    return iptx_jax.extend(base, tmp_path / "out", terms=str(tmp_path / "terms.txt"), **settings)


def test_t5_a_term_inside_a_known_word_leaves_that_word_alone(small_tokenizer, tmp_path):
    expansion = add(small_tokenizer, tmp_path, "ou\nim\nhr")
    old, new = Tokenizer(small_tokenizer), Tokenizer(tmp_path / "out")
    assert expansion.tokens
    assert len(old.encode([" through"])[0]) == 1
    assert new.encode([" through"]) == old.encode([" through"])
    assert read_vocabulary(tmp_path / "out").added == read_vocabulary(small_tokenizer).added


@pytest.mark.parametrize("base", ["smollm2", "llama3", "mistral"])
def test_t5_t6_a_term_is_one_token_after_a_space_and_at_a_lines_start(request, tmp_path, base):
    base = model_folder(builders.SMOLLM2) if base == "smollm2" else request.getfixturevalue(base)
    terms = ["ht", "đem", "Začnimo", "こんにちは", "Zorvex", "筹备", "किताबघर"]
    expansion = add(base, tmp_path, "\n".join(terms))
    assert {term.status for term in expansion.terms} <= {"added", "known"}
    old, new = Tokenizer(base), Tokenizer(tmp_path / "out")
    assert new.encode(["a light"]) == old.encode(["a light"])
    for term in terms:
        for before, form in (("a", f" {term}"), ("a\n", term)):
            prefix, whole = new.encode([before, before + form])
            assert whole[:-1] == prefix
            assert new.decode(whole) == before + form


def test_t7_each_term_of_an_untidy_list_gets_a_status(small_tokenizer, tmp_path):
    text = "\ufeffZorvex\r\n\r\n  in \r\nZorvex\r\nCOVID-19\r\nheart attack\r\n<|endoftext|>"
    expansion = add(small_tokenizer, tmp_path, text)
    assert [(term.term, term.status) for term in expansion.terms] == [
        ("Zorvex", "added"),
        ("in", "known"),
        ("Zorvex", "duplicate"),
        ("COVID-19", "cut"),
        ("heart attack", "cut"),
        ("<|endoftext|>", "known"),
    ]
    assert "['COVID', '-', '19']" in expansion.terms[3].reason
    assert "--split phrases" in expansion.terms[4].reason
    assert all(token.text in " Zorvex" for token in expansion.tokens)

    assert add(small_tokenizer, tmp_path, text, split="phrases").terms[4].status == "added"
    assert len(Tokenizer(tmp_path / "out").encode(["a heart attack"])[0]) == 2


def test_t8_thousands_of_terms_are_all_reached_and_every_row_is_reported(small_tokenizer, tmp_path):
    draw = random.Random(0)
    terms = sorted({"".join(draw.choices("aeioubdklmnrst", k=draw.randint(2, 9))) for _ in range(2000)})
    expansion = add(small_tokenizer, tmp_path, "\n".join(terms))
    vocabulary = read_vocabulary(tmp_path / "out")
    assert len(expansion.tokens) == len(vocabulary) - 1000 > 2 * len(terms)
    assert {len(ids) for ids in Tokenizer(tmp_path / "out").encode(terms + [f" {term}" for term in terms])} == {1}
    ranks = reference_bpe.ranks_of(vocabulary.merges)
    assert all(reference_bpe.encode(token.token, ranks) == [token.token] for token in expansion.tokens)


def test_terms_come_first_and_a_corpus_fills_the_rest_of_the_budget(small_tokenizer, corpus, tmp_path):
    expansion = add(small_tokenizer, tmp_path, "Zorvex", data={"hi": corpus["hi"]}, new_tokens=50)
    assert len(expansion.tokens) == 50
    assert " Zorvex" in [token.text for token in expansion.tokens]
    assert "more than asked" in add(small_tokenizer, tmp_path, "Zorvex", new_tokens=1).notes[0]


@pytest.mark.parametrize(("text", "message"), [("\n \n", "is empty"), ("a\nterm\t12\n", "line 2")])
def test_a_file_that_is_no_term_list_is_refused(small_tokenizer, tmp_path, text, message):
    with pytest.raises(iptx_jax.UserError, match=message):
        add(small_tokenizer, tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "Zorvex\nđem\n",
        '"Zorvex";;\r\n;;\r\nđem;;',
        "\ufeffTerm\r\nZorvex\r\n\r\nđem",
        'Our glossary\n\nID;TERM;Meaning\n1;Zorvex;"a drug; new"\n;;\n2;đem;to bring\n',
        "terms\tcount\nZorvex\t3\nđem\t1\n",
    ],
)
def test_a_spreadsheet_of_terms_gives_the_plain_lists_result(small_tokenizer, tmp_path, text):
    (path := tmp_path / "mes termes é.CSV").write_text(text, newline="")
    expansion = iptx_jax.extend(small_tokenizer, tmp_path / "sheet", terms=str(path))
    assert expansion == add(small_tokenizer, tmp_path, "Zorvex\nđem")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Word;Meaning\nZorvex;a drug", "line 1: has several cells"),
        ("a.json", '["Zorvex"]', "is JSON"),
        ("a.txt", "a\n" * 200_001, "line 200001: over 200,000 terms"),
    ],
    ids=["no header", "json", "too many"],
)
def test_an_ambiguous_or_huge_term_list_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(iptx_jax.UserError, match=message):
        read_terms(str(tmp_path / name))


def test_a_list_may_have_the_word_term_in_it(tmp_path):
    (tmp_path / "a.csv").write_text("lease\nlien\nterm\ntort\n")
    assert read_terms(str(tmp_path / "a.csv")) == ["lease", "lien", "term", "tort"]
