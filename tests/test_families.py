"""Every family against transformers: logits, gradients and the export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import iptx_jax
from iptx_jax.adapt.batches import NO_TARGET, Batch
from iptx_jax.adapt.loss import token_scores
from iptx_jax.adapt.step import Trainer
from iptx_jax.export import hugging_face
from iptx_jax.hub import model_folder
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layout import choose_layout
from iptx_jax.models.loading import Checkpoint
from iptx_jax.settings import Hardware, Stage
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose

IDS = np.random.default_rng(0).integers(999, size=(2, 41), dtype=np.int32)


def load(folder, **hardware):
    checkpoint = Checkpoint(folder)
    layout = choose_layout(Hardware(**hardware), checkpoint.spec)
    return checkpoint.load(layout.mesh), layout


def our_logits(folder, ids):
    return np.asarray(jax.jit(Decoder.logits)(load(folder)[0], ids))


def their_logits(transformers, folder, ids):
    import torch

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not report["missing_keys"]
    with torch.no_grad():
        return model(torch.tensor(ids).long()).logits.numpy()


@pytest.mark.parametrize("family", builders.CONFIGS)
def test_logits_gradients_and_export_match_transformers(transformers, tmp_path, monkeypatch, family):
    import torch

    base, out, theirs_out = tmp_path / "base", tmp_path / "out", tmp_path / "gradients"
    reference = builders.write_reference_model(base, family, shard="60KB")
    assert (base / "model.safetensors.index.json").exists()
    ids = torch.tensor(IDS).long()
    result = reference(ids, labels=ids)
    np.testing.assert_allclose(our_logits(base, IDS), result.logits.detach().numpy(), atol=1e-4)

    model, layout = load(base, loss_chunk=17)
    batch = Batch(IDS[None, :, :-1], np.tile(np.arange(40), (1, 2, 1)), IDS[None, :, 1:])
    with jax.set_mesh(layout.mesh):
        trainer = Trainer(model, Stage("all", 1e-3, 1), 1, layout)
        (loss, *_), gradients = jax.jit(trainer.gradients)(trainer.pick_trained(model), trainer.frozen, batch)
        ours = dict(hugging_face.hugging_face_tensors(trainer.model(gradients), base, "float32"))
        out.mkdir()
        monkeypatch.setattr(hugging_face, "SHARD_BYTES", 60_000)
        hugging_face.write_model(model, base, base, "float32", out)
    assert len(list(out.glob("*.safetensors"))) > 1
    np.testing.assert_allclose(their_logits(transformers, out, IDS), result.logits.detach().numpy(), atol=1e-6)

    assert loss == pytest.approx(result.loss.item(), rel=1e-5)
    result.loss.backward()
    with torch.no_grad():  # Saving gradients as weights lets transformers name and lay them out.
        for parameter in reference.parameters():
            parameter.copy_(parameter.grad)
    reference.save_pretrained(theirs_out)
    theirs = builders.tensors(theirs_out)
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        np.testing.assert_allclose(ours[name], gradient, atol=2e-6, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", [builders.DISTILGPT2, builders.SMOLLM2])
def test_real_models_match_transformers_to_rounding(transformers, tmp_path, name):
    base = model_folder(name, weights=True)
    ids = np.array(Tokenizer(base).encode(["The lighthouse keeper counted 42 ships. " + prose.documents("hi")[0][:20]]))
    theirs = their_logits(transformers, base, ids)
    np.testing.assert_allclose(our_logits(base, ids), theirs, atol=2e-5 * np.abs(theirs).max())
    model, layout = load(base)
    with jax.set_mesh(layout.mesh):
        hugging_face.write_model(model, base, base, Checkpoint(base).dtype, tmp_path)
    np.testing.assert_allclose(their_logits(transformers, tmp_path, ids), theirs, atol=2e-6 * np.abs(theirs).max())


@pytest.mark.parametrize("family", ["gpt2", "mistral", "lfm2-moe"])
def test_r9_packed_documents_score_as_they_do_alone(tmp_path, family):
    model, layout = load(builders.write_model(tmp_path / "model", family))
    lengths = [1, 100, 2, 120, 77]  # Longer than one block of queries.
    ids, targets = np.random.default_rng(0).integers(999, size=(2, sum(lengths)))
    positions = np.concatenate([np.arange(length) for length in lengths])
    alone = Batch.empty(len(lengths), max(lengths))
    for row, (start, length) in enumerate(zip(np.cumsum([0, *lengths]), lengths, strict=False)):
        for field, packed in zip(alone, (ids, positions, targets), strict=True):
            field[row, :length] = packed[start : start + length]
    score = jax.jit(lambda batch: token_scores(model, batch, layout)[0])
    packed_losses = score(Batch(ids[None], positions[None], targets[None]))[0]
    np.testing.assert_allclose(packed_losses, score(alone)[alone.targets != NO_TARGET], atol=2e-5)


def test_bfloat16_and_rematerialisation_give_nearly_the_same_gradients(tmp_path):
    folder, found = builders.write_model(tmp_path / "model", "lfm2-moe"), []
    batch = Batch(IDS[None, :, :-1], np.tile(np.arange(40), (1, 2, 1)), IDS[None, :, 1:])
    for hardware in ({}, {"remat": True}, {"compute_dtype": "bfloat16"}):
        model, layout = load(folder, **hardware)
        trainer = Trainer(model, Stage("all", 1e-3, 1), 1, layout)
        _, gradients = jax.jit(trainer.gradients)(trainer.pick_trained(model), trainer.frozen, batch)
        found.append(np.concatenate([np.ravel(each) for each in gradients.values()]))
    exact, rematerialised, rounded = found
    np.testing.assert_allclose(rematerialised, exact, atol=1e-6)
    assert rounded.dtype == jnp.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


def test_a_checkpoint_saved_without_its_head_or_prefix_loads(tmp_path):
    folder = builders.write_model(tmp_path / "model", "gpt2")
    expected = our_logits(folder, IDS)
    bare = {name.removeprefix("transformer."): tensor for name, tensor in builders.tensors(folder).items()}
    save_file(bare | {"h.0.attn.bias": np.ones((1, 1, 4, 4), "float32")}, folder / "model.safetensors")
    np.testing.assert_array_equal(our_logits(folder, IDS), expected)


@pytest.mark.parametrize(
    ("config", "extra", "message"),
    [
        ({}, {"lm_head.bias": (1000,)}, "lm_head.bias"),  # R3
        ({}, {"lm_head.weight": (1000, 32)}, "tie_word_embeddings"),
        ({"tie_word_embeddings": False}, {}, "lm_head.weight is missing"),
        ({"vocab_size": 999}, {}, "model.embed_tokens.weight"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, {}, "yarn"),
        ({"hidden_act": "relu"}, {}, "hidden_act"),
        ({"model_type": "mamba"}, {}, "mamba"),
        ({"quantization_config": {"bits": 4}}, {}, "quantised"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused_by_name(tmp_path, tiny_model, config, extra, message):
    builders.write(tmp_path / "config.json", builders.read(tiny_model / "config.json") | config)
    added = {name: np.ones(shape, "float32") for name, shape in extra.items()}
    save_file(builders.tensors(tiny_model) | added, tmp_path / "model.safetensors")
    with pytest.raises(iptx_jax.UserError, match=message):
        Checkpoint(tmp_path)


def test_a_pickle_is_never_loaded(tmp_path):
    builders.write(tmp_path / "config.json", builders.CONFIGS["llama"])
    (tmp_path / "pytorch_model.bin").write_bytes(b"pickle")
    with pytest.raises(iptx_jax.UserError, match="safetensors"):
        Checkpoint(tmp_path)
