import numpy as np
import pytest

import iptx_jax
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.tokenizer.pruning import surviving_pieces
from iptx_jax.tokenizer.vocabulary import read_vocabulary
from tests import builders, prose, reference_bpe


@pytest.mark.parametrize("base", ["small_tokenizer", pytest.param("llama3", marks=pytest.mark.exhaustive), "mistral"])
def test_pruning_trades_unused_leaves_at_a_fixed_size(request, corpus, tmp_path, base):
    base, data, keep = request.getfixturevalue(base), {"hi": corpus["hi"]}, {"en": corpus["en"]}
    grown = iptx_jax.extend(base, tmp_path / "grown", data, keep, new_tokens=200)
    pruned = iptx_jax.extend(base, tmp_path / "pruned", data, keep, new_tokens=200, prune=True)
    old, new = read_vocabulary(base), read_vocabulary(tmp_path / "pruned")
    assert len(new) == len(old) == len(new.ids)
    assert old.ids.keys() - new.ids.keys() == set(pruned.pruned)
    assert all(old.ids.get(token, index) == index for token, index in new.ids.items())
    assert [token.pieces for token in pruned.tokens] == [token.pieces for token in grown.tokens]
    assert pruned.sources == grown.sources

    old_ranks, new_ranks = reference_bpe.ranks_of(old.merges), reference_bpe.ranks_of(new.merges)
    for token in new.tokens[:: 1 + len(new) // 5000] + [token.token for token in pruned.tokens]:
        if token not in old.ids or reference_bpe.encode(token, old_ranks) == [token]:
            assert reference_bpe.encode(token, new_ranks) == [token]
    before, after = Tokenizer(base), Tokenizer(tmp_path / "pruned")
    assert after.encode(prose.documents("en")) == before.encode(prose.documents("en"))
    text = "x" + b"".join(map(old.raw, pruned.pruned)).decode(errors="ignore")
    assert after.decode(after.encode([text])[0]) == text
    for token, pieces in surviving_pieces(old, pruned.pruned).items():
        assert b"".join(new.raw(new.tokens[piece]) for piece in pieces) == old.raw(old.tokens[token])


def test_the_models_rows_follow_a_pruned_vocabulary(tiny_config, tiny_model, tmp_path):
    (tmp_path / "rare.txt").write_text(Tokenizer(tiny_model).decode(list(range(900, 999))))
    config = tiny_config(tokenizer={"prune": True}, stage2={"steps": 0}, held_out={"en": str(tmp_path / "rare.txt")})
    run = tmp_path / "run"
    results = iptx_jax.run(run, config)
    old, new = (builders.tensors(folder)["model.embed_tokens.weight"] for folder in (tiny_model, run / "model"))
    new_ids = [token["id"] for token in builders.read(run / "model/expansion.json")["tokens"]]
    assert old.shape == new.shape
    assert np.flatnonzero((old != new).any(1)).tolist() == sorted(new_ids)
    scores = results["sources"]["hi"]["bits_per_byte"]
    assert scores["stage1"] < scores["swap"]
    files = (builders.only(run, f"steps/score-{point}-*/result.json") for point in ("base", "old-ids"))
    base, probe = (builders.read(file)["result"]["en"]["tokens"] for file in files)
    assert probe > base  # The traded ids are spelled by their pieces.


def test_pruning_more_than_there_is_is_refused(corpus, tmp_path):
    base = builders.write_tokenizer(tmp_path / "base", builders.small_tokenizer_json(300))
    with pytest.raises(iptx_jax.UserError, match="only 43 old tokens"):
        iptx_jax.extend(base, tmp_path / "out", {"hi": corpus["hi"]}, new_tokens=100, prune=True)


def test_a_listed_term_is_not_pruned_although_the_text_lacks_it(small_tokenizer, corpus, tmp_path):
    data = {"hi": corpus["hi"]}
    pruned = iptx_jax.extend(small_tokenizer, tmp_path / "out", data, new_tokens=100, prune=True).pruned
    victim = next(token for token in pruned if token.isascii() and token.isalpha())
    (tmp_path / "terms.txt").write_text(victim)
    settings = {"new_tokens": 100, "prune": True, "terms": str(tmp_path / "terms.txt")}
    assert victim not in iptx_jax.extend(small_tokenizer, tmp_path / "out", data, **settings).pruned
