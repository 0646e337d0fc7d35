"""Calibration, shared updates and soft targets."""

from collections import Counter
from dataclasses import asdict

import jax
import numpy as np
import pytest

import iptx_jax
from iptx_jax.adapt import row_updates
from iptx_jax.adapt.ngrams import NgramModel, usage_features
from iptx_jax.adapt.rows import add_rows
from iptx_jax.adapt.step import Trainer
from iptx_jax.adapt.teacher import Lesson, Progress
from iptx_jax.config import resolve
from iptx_jax.export import hugging_face
from iptx_jax.settings import PLAIN_STAGE, Stage
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose
from tests.test_families import IDS, load
from tests.test_rows import BATCH, EMBEDDING, PIECES, changed

UNTRAINED = {"stage1": {"steps": 0}, "stage2": {"steps": 0}}


def final(results, name="hi"):
    return results["sources"][name]["final_bits_per_byte"]


def test_an_ngram_model_is_kneser_ney_and_draws_as_it_predicts():
    # With one long context, each order has seen only `5`, once or as one type, and leaves 0.8 to the next.
    repeated = NgramModel(np.array([[1, 2, 3, 5]]))
    found = repeated.probabilities(np.array([[1, 2, 3]]), np.array([[2, 3, 5]]))[0, -1]
    assert found == pytest.approx(0.2 + 0.8 * (0.2 + 0.8 * (0.2 + 0.8 * 0.2 / 3)), abs=1e-6)

    ids = np.random.default_rng(0).zipf(1.5, (40, 200)).clip(max=30)
    model, context = NgramModel(ids), np.array([[1, 1, 2, 29, 1, 7]])
    predicted = np.stack([model.probabilities(context, np.full_like(context, token))[0] for token in range(31)], 1)
    np.testing.assert_allclose(predicted.sum(1), 1, atol=0.05)
    drawn = model.draw(
        context, np.broadcast_to((np.arange(5000) + 0.5) / 5000, (1, 6, 5000)), np.full_like(context, 31)
    )
    counted = np.stack([np.bincount(each, minlength=32)[:31] for each in drawn[0]])
    np.testing.assert_allclose(counted / 5000, predicted, atol=1e-3)


def test_tokens_with_the_same_neighbours_get_alike_features_and_a_few_tokens_get_none():
    kinds = np.arange(20_000).reshape(40, -1) % 4  # Four kinds of 32 tokens, which take turns.
    ids = kinds * 32 + np.random.default_rng(0).integers(32, size=kinds.shape)
    features = usage_features([ids], np.arange(128), 200)
    likeness = (features @ features.T).reshape(4, 32, 4, 32).mean((1, 3))
    assert likeness.diagonal().min() > 0.5 > 0 > likeness[~np.eye(4, dtype=bool)].max()
    assert not usage_features([ids], np.arange(10), 200).any()


def test_a_row_without_a_gradient_follows_its_like_and_steps_suit_the_table():
    rng = np.random.default_rng(0)
    gradient = np.zeros((4, 8), "f")
    gradient[0], old = rng.normal(size=8), rng.normal(size=(500, 8)).astype("f")
    state = row_updates.start(gradient, np.eye(2, dtype="f")[[0, 0, 1, 1]])

    def input_steps(spread):
        weights = {"embedding/weight": spread * old, "head/weight": old, row_updates.OUTPUT: gradient}
        gradients = {row_updates.INPUT: gradient, row_updates.OUTPUT: 0 * gradient}
        return jax.jit(row_updates.directions)(state, weights, gradients, np.eye(8), 0)[0][row_updates.INPUT]

    steps = input_steps(0.1)
    assert steps[0] @ gradient[0] > steps[1] @ gradient[0] > 0
    assert not steps[2:].any()
    np.testing.assert_allclose(input_steps(0.02), steps / 5, rtol=1e-4)


def test_a_teacher_has_less_say_as_the_model_catches_up():
    progress = Progress(np.array([60.0, 40, 30, 0]), np.array([10.0, 10, 10, 0]))
    np.testing.assert_allclose(progress.soft_shares(np.full(4, 4.0), True), [1, 0.3, 0, 0], atol=1e-6)


@pytest.mark.parametrize("family", ["llama", "llama-untied"])
def test_soft_targets_give_the_gradients_of_torch(transformers, tmp_path, family):
    import torch

    base, rng = builders.write_model(tmp_path / "base", family), np.random.default_rng(0)
    model, layout = load(base, loss_chunk=17)
    teachers, drawn = rng.integers(-1, 2, (1, 2, 40)), rng.choice([3, 9, 999, 1000, 1001], (1, 2, 40, 4))
    with jax.set_mesh(layout.mesh):
        model = add_rows(model, 1000, PIECES)
        hugging_face.write_model(model, base, base, "float32", tmp_path)
        trainer, shares = Trainer(model, Stage("all", 0.1, 1), 1, layout), np.array([0.25, 1], "f")
        inputs = trainer.pick_trained(model), trainer.frozen, BATCH, Lesson(teachers, drawn), shares
        measured, gradients = jax.jit(trainer.gradients)(*inputs)
        ours = dict(hugging_face.hugging_face_tensors(trainer.model(gradients), base, "float32"))

    reference, share = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), np.append(shares, 0)[teachers[0]]
    logits, one_hot = reference(torch.tensor(IDS[:, :-1]).long()).logits.flatten(0, 1), np.eye(1002)
    wanted = share[..., None] * one_hot[drawn[0]].mean(2) + (1 - share[..., None]) * one_hot[IDS[:, 1:]]
    torch.nn.functional.cross_entropy(logits, torch.tensor(wanted).flatten(0, 1)).backward()
    for name, parameter in reference.named_parameters():
        np.testing.assert_allclose(ours[name], parameter.grad, atol=1e-6, err_msg=name)
    plain = torch.nn.functional.cross_entropy(logits, torch.tensor(IDS[:, 1:]).long().flatten())
    assert measured.loss == pytest.approx(plain.item(), rel=1e-5)


@pytest.fixture(scope="module", params=["llama", "llama-untied"])
def pretrained(request, tiny_config, corpus, tmp_path_factory):
    """A model that has seen some English, so that its hidden states are not mere noise."""
    folder = tmp_path_factory.mktemp("pretrained")
    stage = {"steps": 60, "trains": "all", "learning_rate": 0.01, **PLAIN_STAGE}
    config = tiny_config(model=str(builders.write_model(folder / "base", request.param)), stage2=stage)
    changes = {"data": {"en": str(corpus["en"])}, "keep": {}, "tokenizer": {"new_tokens": 0}, "checkpoint_every": 99}
    iptx_jax.run(folder / "run", config | changes)
    return folder / "run/model"


def test_calibrated_rows_are_predicted_as_often_as_their_tokens_occur(transformers, tiny_config, pretrained, tmp_path):
    import torch

    def error(calibrate):
        iptx_jax.run(tmp_path, tiny_config(model=str(pretrained), init={"calibrate": calibrate}, **UNTRAINED))
        texts = Tokenizer(tmp_path / "model").encode(prose.documents("hi", seed=1))
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        predicted = torch.cat([model(torch.tensor([ids])).logits[0] for ids in texts[:20]]).softmax(-1).mean(0)
        counts = Counter(token for ids in texts for token in ids)
        common = [token for token, count in counts.items() if token >= 1000 and count > 30]
        return np.mean([abs(np.log(predicted[x].item() * counts.total() / counts[x])) for x in common])

    assert error(True) < 0.3 < 1 < error(False)
    assert not changed(builders.tensors(pretrained), builders.tensors(tmp_path / "model"))


def test_the_default_recovers_faster_than_plain_training(tiny_config, pretrained, tmp_path):
    config = tiny_config(model=str(pretrained), stage1={"steps": 12}, stage2={"steps": 0}, checkpoint_every=99)
    default = iptx_jax.run(tmp_path / "default", config)
    plain = config | {"init": {"calibrate": False}, "stage1": config["stage1"] | PLAIN_STAGE}
    assert final(default) < 0.95 * final(iptx_jax.run(tmp_path / "plain", plain))
    assert not changed(builders.tensors(pretrained), builders.tensors(tmp_path / "default/model"))
    assert [line["soft_share"] for line in builders.metrics(tmp_path / "default")][:2] == [0, 1]


def test_feed_forward_outputs_train_with_the_new_rows_and_nothing_else(tiny_config, tmp_path):
    base = builders.write_model(tmp_path / "base", "lfm2-moe")
    stages = {"stage1": {"steps": 0}, "stage2": {"trains": "feed_forward_outputs"}}
    iptx_jax.run(tmp_path / "run", tiny_config(model=str(base), **stages))
    before = builders.tensors(base)
    assert changed(before, builders.tensors(tmp_path / "run/model")) == {x for x in before if x.endswith("w2.weight")}


def test_the_rate_of_feed_forward_outputs_follows_their_size(tiny_model):
    model, layout = load(tiny_model)
    trainer = Trainer(model, Stage("feed_forward_outputs", 1e-3, 1), 1, layout)
    ((name, before),) = trainer.pick_trained(model).items()
    state, _ = trainer.step(trainer.start({name: before}), trainer.frozen, BATCH)
    assert abs(state.trained[name] - before).max().item() == pytest.approx(1e-3 * before.std().item() / 0.02, rel=0.02)


def test_a_handful_of_short_documents_and_one_new_token_train(tiny_config, tmp_path):
    text = prose.write_jsonl(tmp_path / "few.jsonl", ["कि कि", "कि की", "कि कु"])
    results = iptx_jax.run(tmp_path / "run", tiny_config(data={"hi": str(text)}, tokenizer={"new_tokens": 1}))
    assert final(results) < results["sources"]["hi"]["bits_per_byte"]["swap"]
    assert np.isfinite(builders.tensors(tmp_path / "run/model")[EMBEDDING]).all()


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({}, {"stage2": 362}),
        ({"stage2.steps": 0}, {"stage1": 40}),
        ({"stage1.steps": 5}, {"stage1": 5, "stage2": 362}),
        ({"stage1.tokens": 0, "stage2.tokens": 0}, {}),
    ],
)
def test_stage_1_runs_if_it_is_given_a_length_or_is_alone(tiny_model, changes, steps):
    config = asdict(resolve({"model": str(tiny_model)}, changes))
    assert {name: stage["steps"] for name, stage in iptx_jax.plan(config)["stages"].items()} == steps


def test_text_that_repeats_keeps_its_soft_targets_however_well_it_is_learned(tiny_config, tmp_path):
    text = prose.write_jsonl(tmp_path / "few.jsonl", prose.documents("hi", 5))
    config = tiny_config(data={"hi": str(text)}, stage1={"steps": 0}, stage2={"steps": 60}, checkpoint_every=99)
    assert iptx_jax.run(tmp_path / "run", config)["stages"]["stage2"]["passes"]["hi"] > 3
    shares = [line["soft_share"] for line in builders.metrics(tmp_path / "run")]
    assert shares[20:] == pytest.approx([0.3] * 40)
