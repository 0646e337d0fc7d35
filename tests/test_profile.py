import pytest

import iptx_jax
from iptx_jax.cli import main
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose


def count(folder, texts):
    return sum(map(len, Tokenizer(folder).encode(texts)))


@pytest.mark.parametrize("base", ["small_tokenizer", "mistral"])
def test_the_curve_is_what_extend_then_saves(request, corpus, tmp_path, base):
    base, data, keep = (request.getfixturevalue(base), {"hi": corpus["hi"], "th": corpus["th"]}, {"en": corpus["en"]})
    profile = iptx_jax.profile(base, data, keep, new_tokens=600)
    assert [point.new_tokens for point in profile.curve] == [64, 128, 256, 512, 600]
    iptx_jax.extend(base, tmp_path, data, keep, new_tokens=128)
    for name, predicted in profile.curve[1].times_fewer_tokens.items():
        assert predicted == pytest.approx(count(base, prose.documents(name)) / count(tmp_path, prose.documents(name)))


def test_a_ceiling_is_what_unlimited_tokens_reach(small_tokenizer, corpus, tmp_path):
    ceilings = iptx_jax.profile(small_tokenizer, {"hi": corpus["hi"]}).sources["hi"].ceilings
    assert ceilings["keep"] < ceilings["marks"] < ceilings["phrases"]
    for split in ("keep", "marks"):
        data = {"hi": corpus["hi"]}
        source = iptx_jax.extend(small_tokenizer, tmp_path, data, split=split, min_count=1).sources["hi"]
        # Numbers are ASCII, which a non-Latin source leaves as it is.
        assert 0.85 * ceilings[split] < source.tokens_before / source.tokens_after <= ceilings[split]


def test_the_command_recommends_a_size_and_its_terms_file_works(tiny_model, corpus, tmp_path, capsys):
    assert (
        main(["profile", "--model", str(tiny_model), "--data", f"hi={corpus['hi']}", "--out", str(tmp_path / "p")]) == 0
    )
    profile = builders.read(tmp_path / "p/profile.json")
    assert f"Recommended: --new-tokens {profile['advice']['new_tokens']}" in capsys.readouterr().out
    assert profile["curve"][0]["megabytes"] == 64 * 32 * 2 / 1e6
    assert (tmp_path / "p/curve.png").read_bytes().startswith(b"\x89PNG")
    expansion = iptx_jax.extend(tiny_model, tmp_path / "out", terms=str(tmp_path / "p/terms.txt"))
    assert len(expansion.terms) > 100
    assert {term.status for term in expansion.terms} == {"added"}


def test_text_that_the_base_already_suits_is_not_worth_it(small_tokenizer, tmp_path):
    texts = ["we will see what the people in the world think of it, and they may say no"] * 100 + ["Zorvex"] * 3
    profile = iptx_jax.profile(
        small_tokenizer, {"en": prose.write_jsonl(tmp_path / "en.jsonl", texts)}, out=tmp_path / "p"
    )
    assert profile.advice.new_tokens == 0
    assert "would save only" in profile.advice.reason


def test_real_english_is_not_worth_it_and_real_hindi_is(real_data):
    def advice(language):
        return iptx_jax.profile(builders.SMOLLM2, {language: real_data / f"corpus/{language}.jsonl.gz"}).advice

    assert advice("en").new_tokens == 0
    assert advice("hi").new_tokens >= 2048
