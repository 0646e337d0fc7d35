"""The swap, and what each stage may change."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import iptx_jax
from iptx_jax.adapt import lora
from iptx_jax.adapt.batches import NO_TARGET, Batch
from iptx_jax.adapt.loss import token_scores
from iptx_jax.adapt.rows import add_rows
from iptx_jax.adapt.step import Measured, Trainer
from iptx_jax.export.hugging_face import write_model
from iptx_jax.models.decoder import Decoder, arrays, with_arrays
from iptx_jax.settings import PLAIN_STAGE, Stage
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose
from tests.test_families import IDS, load, their_logits

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PIECES = {1000: [5, 7], 1001: [5, 7, 300]}
BATCH = Batch(IDS[None, :, :-1], np.tile(np.arange(40), (1, 2, 1)), IDS[None, :, 1:])


def changed(before, after):
    return {name for name in before if before[name].tobytes() != after[name][: len(before[name])].tobytes()}


def test_each_table_starts_its_new_rows_from_its_own_pieces(tmp_path):
    folder = builders.write_model(tmp_path / "model", "llama-untied")
    grown, stored = add_rows(load(folder)[0], 1000, PIECES), builders.tensors(folder)
    for table, old in ((grown.embedding, stored[EMBEDDING]), (grown.head, stored[HEAD])):
        np.testing.assert_allclose(table.whole(), [*old, old[[5, 7]].mean(0), old[[5, 7, 300]].mean(0)], atol=1e-7)


@pytest.mark.parametrize(("rows", "head"), [("frequency", "length"), ("zero", "mean"), ("random", "pieces")])
def test_each_initialiser_through_a_run_and_apart_for_the_head(tiny_config, corpus, tmp_path, rows, head):
    base = builders.write_model(tmp_path / "base", "llama-untied")
    config = tiny_config(
        model=str(base),
        init={"input": rows, "head": head, "calibrate": False},
        stage1={"steps": 0},
        stage2={"steps": 0},
    )
    iptx_jax.run(tmp_path / "run", config)
    tokenizer, tokens = Tokenizer(base), builders.read(tmp_path / "run/model/expansion.json")["tokens"]
    counts = Counter(token for ids in tokenizer.encode(prose.documents("hi")) for token in ids)
    weigh = {"pieces": lambda _: 1, "frequency": counts.get, "length": lambda piece: len(tokenizer.raw([piece]))}
    for name, kind in {EMBEDDING: rows, HEAD: head}.items():
        old, new = np.split(builders.tensors(tmp_path / "run/model")[name], [1000])
        if kind == "random":
            assert (new.mean(), new.std()) == pytest.approx((0, old.std()), abs=0.003)
        elif kind in weigh:
            expected = [np.average(old[x["pieces"]], 0, list(map(weigh[kind], x["pieces"]))) for x in tokens]
            # The run counts without its held-out tenth.
            np.testing.assert_allclose(new, expected, atol=0.01 if kind == "frequency" else 1e-6)
        else:
            np.testing.assert_allclose(new, np.broadcast_to(old.mean(0) * (kind == "mean"), new.shape), atol=1e-6)


def test_a_tied_head_cannot_start_apart(tiny_config, tmp_path):
    with pytest.raises(iptx_jax.UserError, match="ties its head"):
        iptx_jax.run(tmp_path, tiny_config(init={"head": "length"}))


def test_r4_old_logits_stay_and_the_moved_probability_is_reported(tiny_model, tiny_config, tmp_path):
    base, layout = load(tiny_model)
    grown = add_rows(base, 1000, PIECES)
    logits = jax.jit(Decoder.logits)(grown, IDS[:, :-1])
    np.testing.assert_allclose(logits[..., :1000], jax.jit(Decoder.logits)(base, IDS[:, :-1]), atol=1e-6)
    _, moved = jax.jit(lambda: token_scores(grown, Batch(*(field[0] for field in BATCH)), layout))()
    np.testing.assert_allclose(moved, jax.nn.softmax(logits)[..., 1000:].sum(-1), rtol=1e-4)
    config = tiny_config(init={"calibrate": False}, stage1={"steps": 0}, stage2={"steps": 0})
    reported = iptx_jax.run(tmp_path, config)["sources"]["en"]["probability_moved_to_new_ids"]
    assert reported == pytest.approx(100 / 1100, rel=0.2)  # A small random model is nearly uniform.


@pytest.mark.parametrize(("added", "rows"), [(10, 1024), (100, 1100)])
def test_r1_e4_spare_rows_are_used_first_and_nothing_is_padded(tiny_config, tmp_path, added, rows):
    base = builders.write_model(tmp_path / "base", vocab_size=1024)
    plain = {"init": {"calibrate": False}, "stage1": PLAIN_STAGE, "stage2": {"steps": 0}}  # Adam's steps are bounded.
    iptx_jax.run(tmp_path / "run", tiny_config(model=str(base), tokenizer={"new_tokens": added}, **plain))
    tokens = builders.read(tmp_path / "run/model/expansion.json")["tokens"]
    old, new = builders.tensors(base)[EMBEDDING], builders.tensors(tmp_path / "run/model")[EMBEDDING]
    assert [token["id"] for token in tokens] == list(range(1000, 1000 + added))
    assert len(new) == builders.read(tmp_path / "run/model/config.json")["vocab_size"] == rows
    np.testing.assert_array_equal(new[:1000], old[:1000])
    np.testing.assert_array_equal(new[1000 + added : 1024], old[1000 + added :])
    for token in tokens:
        assert 0 < np.abs(new[token["id"]] - old[token["pieces"]].mean(0)).max() < 6 * 0.02 * 2


def test_r2_a_token_without_a_row_gets_one_and_is_reported(tiny_config, tmp_path):
    base = builders.write_model(tmp_path / "base", tokens=1001)
    results = iptx_jax.run(tmp_path / "run", tiny_config(model=str(base), stage2={"steps": 0}))
    table = builders.tensors(tmp_path / "run/model")[EMBEDDING]
    assert builders.read(tmp_path / "run/model/expansion.json")["tokens"][0]["id"] == 1001
    assert len(table) == 1101
    assert np.isfinite(table[1000]).all()
    assert any("no rows for ids 1000" in note for note in results["notes"])


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "float32"), ("llama-untied", "bfloat16")])
def test_r5_stage_1_leaves_everything_old_bit_identical(tiny_config, tmp_path, family, dtype):
    base = builders.write_model(tmp_path / "base", family, dtype=dtype)
    iptx_jax.run(tmp_path / "run", tiny_config(model=str(base), stage1={"weight_decay": 0.5}, stage2={"steps": 0}))
    assert not changed(builders.tensors(base), builders.tensors(tmp_path / "run/model"))
    model, layout = load(base)
    trainer = Trainer(add_rows(model, 1000, PIECES), Stage("new_rows", 0.1, 1, row_updates="adamw"), 1, layout)
    moments = [leaf.shape for leaf in jax.tree.leaves(trainer.abstract_state.optimiser) if leaf.ndim]
    assert moments == [(2, 32)] * 2 * len(model.token_tables)


def test_stage_1_computes_no_gradient_for_frozen_weights(tiny_model):
    model, layout = load(tiny_model)

    def product_shapes(trains):
        trainer = Trainer(add_rows(model, 1000, PIECES), Stage(trains, 0.1, 1, row_updates="adamw"), 1, layout)
        program = trainer.step.lower(trainer.abstract_state, trainer.frozen, BATCH).as_text()
        return {line.split("-> ")[-1] for line in program.splitlines() if "dot_general" in line}

    weight_gradients = {"tensor<32x1000xf32>", "tensor<32x48xf32>", "tensor<48x32xf32>", "tensor<32x32xf32>"}
    assert weight_gradients <= product_shapes("all")
    assert not weight_gradients & product_shapes("new_rows")


def test_r6_small_updates_to_a_bfloat16_weight_add_up(tmp_path):
    model, layout = load(builders.write_model(tmp_path / "model", dtype="bfloat16"), compute_dtype="bfloat16")
    model = with_arrays(model, {"final_norm/weight": jnp.ones(32, "bfloat16")})
    trainer = Trainer(model, Stage("all", 1e-5, 1, warmup=0, decay="none"), 1000, layout)
    # With a constant gradient, every Adam update is the learning rate.
    trainer.gradients = lambda trained, *_: (Measured(0.0), jax.tree.map(lambda x: jnp.full_like(x, -1), trained))
    state = trainer.start(trainer.pick_trained(model))
    for _ in range(1000):
        state, _ = trainer.step(state, trainer.frozen, BATCH)
    np.testing.assert_allclose(state.trained["final_norm/weight"], 1.01, atol=1e-4)


def test_micro_batches_weigh_as_much_as_they_have_targets(tiny_model):
    model, layout = load(tiny_model)
    trainer = Trainer(model, Stage("all", 0.1, 1), 1, layout)
    whole = BATCH._replace(targets=np.where(np.arange(40) < [[[3], [40]]], BATCH.targets, NO_TARGET))
    gradients = jax.jit(lambda batch: trainer.gradients(trainer.pick_trained(model), trainer.frozen, batch))
    together, apart = gradients(whole), gradients(Batch(*(field.swapaxes(0, 1) for field in whole)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), together, apart)


def test_new_rows_have_a_rate_of_their_own_after_warm_up_and_clipping(tiny_model):
    model, layout = load(tiny_model)
    model = add_rows(model, 1000, PIECES)
    trainer = Trainer(
        model, Stage("all", 1e-3, 1, new_row_rate=1e-2, row_updates="adamw", warmup=0.2, clip_norm=0.01), 10, layout
    )
    state, figures = trainer.step(trainer.start(trainer.pick_trained(model)), trainer.frozen, BATCH)
    moved = {name: float(abs(array - arrays(model)[name]).max()) for name, array in state.trained.items()}
    # Adam's first update is the rate, which is half way through a warm-up of two steps.
    assert (moved["embedding/new"], moved["embedding/weight"]) == pytest.approx((5e-3, 5e-4), rel=0.02)
    assert figures["learning_rate"] == pytest.approx(5e-4)
    first_moments = [
        leaf for path, leaf in jax.tree.leaves_with_path(state.optimiser) if ".mu" in jax.tree_util.keystr(path)
    ]
    assert figures["gradient_norm"] > 0.1
    assert np.sqrt(sum(np.square(leaf).sum() for leaf in first_moments)) == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize("trains", ["embeddings", "lora_embeddings", "lora_body"])
def test_a_stage_changes_what_it_says_and_no_more(tiny_config, tmp_path, trains):
    base = builders.write_model(tmp_path / "base", "llama-untied")
    stage = {"trains": trains, "lora_rank": 2}
    results = iptx_jax.run(tmp_path / "run", tiny_config(model=str(base), stage1=stage, stage2={"steps": 0}))
    before, after = builders.tensors(base), builders.tensors(tmp_path / "run/model")
    assert before.keys() == after.keys()
    expected = {name for name in before if name.endswith("proj.weight")} if trains == "lora_body" else {EMBEDDING, HEAD}
    assert changed(before, after) == expected
    ranks = {np.linalg.matrix_rank(after[name][: len(before[name])] - before[name], tol=1e-5) for name in expected}
    assert (ranks == {2}) == trains.startswith("lora")
    assert results["sources"]["hi"]["bits_per_byte"]["stage1"] < results["sources"]["hi"]["bits_per_byte"]["swap"]


@pytest.mark.parametrize(("family", "trains"), [("llama", "lora_embeddings"), ("lfm2-moe", "lora_body")])
def test_a_merged_export_gives_the_logits_of_the_model_with_lora(transformers, tmp_path, family, trains):
    base, draw = builders.write_model(tmp_path / "base", family), np.random.default_rng(0)
    model, layout = load(base)
    with jax.set_mesh(layout.mesh):
        plain = add_rows(model, 1000, PIECES)
        model = lora.attach(plain, trains, rank=4, seed=0)
        seconds = {
            name: 0.1 * draw.normal(size=x.shape).astype("f") for name, x in arrays(model).items() if "second" in name
        }
        model = with_arrays(model, seconds)
        write_model(lora.merge(model), base, base, "float32", tmp_path)
    expected = jax.jit(Decoder.logits)(model, IDS)
    assert np.abs(expected - jax.jit(Decoder.logits)(plain, IDS)).max() > 0.05
    np.testing.assert_allclose(their_logits(transformers, tmp_path, IDS), expected, atol=1e-4)
