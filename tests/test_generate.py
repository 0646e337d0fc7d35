"""Cached decoding, against transformers and against the uncached decoder."""

import json

import jax
import numpy as np
import pytest

import iptx_jax
from iptx_jax.cli import main
from iptx_jax.evaluate.folder import open_model
from iptx_jax.models.decoding import Decoding
from iptx_jax.settings import Sampling
from tests import builders, prose
from tests.test_families import our_logits

PROMPT = " ".join(prose.documents("en", 1) * 2)[:110]  # Longer than one block of the prompt.


@pytest.mark.parametrize("family", builders.CONFIGS)
def test_greedy_output_is_that_of_transformers(transformers, tmp_path, family):
    import torch

    reference = builders.write_reference_model(tmp_path, family)
    ours = iptx_jax.generate(tmp_path, PROMPT, 20)
    theirs = reference.generate(torch.tensor([ours.prompt_ids]), max_new_tokens=20, do_sample=False)[0].tolist()
    assert len(ours.prompt_ids) > 32
    assert ours.prompt_ids + ours.ids + [999] * ours.stopped == theirs


def test_prompts_of_several_lengths_decode_together_as_they_do_alone(tmp_path):
    prompts = [[5], [7, 8, 9], list(range(40))]
    with open_model(builders.write_model(tmp_path / "model", "lfm2-moe", scale=0.2)) as (model, _, layout):
        decoding = Decoding(model, 1000, layout)
        together = decoding.complete(prompts, 8, Sampling(), [])
        assert together == [decoding.complete([prompt], 8, Sampling(), [])[0] for prompt in prompts]
        stop = together[0][3]
        assert decoding.complete(prompts, 8, Sampling(), [stop])[0] == together[0][: together[0].index(stop)]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (3, 1), (0, 0.3)])
def test_e4_samples_follow_the_distribution_and_no_spare_row_is_drawn(tmp_path, top_k, top_p):
    folder = builders.write_model(tmp_path / "model", scale=0.2, vocab_size=1500)
    shares = np.array(jax.nn.softmax(our_logits(folder, np.array([[5, 6]]))[0, -1, :1000] / 0.5))
    order = np.argsort(-shares)
    shares[order[top_k or np.searchsorted(shares[order].cumsum(), top_p) + 1 :]] = 0
    with open_model(folder) as (model, tokenizer, layout):
        (drawn,) = Decoding(model, tokenizer.size, layout).steps([[5, 6]] * 1000, 1, Sampling(0.5, top_k, top_p))
    assert shares[drawn].all()
    np.testing.assert_allclose(np.bincount(drawn, minlength=1000) / 1000, shares / shares.sum(), atol=0.045)


def test_the_command_streams_what_it_returns_and_a_seed_repeats(chat_model, capsys):
    def printed(*flags):
        assert (
            main(["generate", str(chat_model), "--prompt", "hi", "--max-tokens", "30", "--temperature", "1", *flags])
            == 0
        )
        return capsys.readouterr().out

    assert printed() == json.loads(printed("--json"))["text"] + "\n" != printed("--seed", "1")
    assert json.loads(printed("--json", "--system", "Be brief."))["prompt_ids"].count(1000) == 3


def test_mistakes_are_named(tiny_model):
    with pytest.raises(iptx_jax.UserError, match="no chat template"):
        iptx_jax.generate(tiny_model, [{"role": "user", "content": "hi"}])
    with pytest.raises(iptx_jax.UserError, match="512 positions"):
        iptx_jax.generate(tiny_model, "क" * 600)
    with pytest.raises(iptx_jax.UserError, match="give a temperature"):
        iptx_jax.generate(tiny_model, "a", top_k=4)
