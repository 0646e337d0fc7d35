"""Moves each new output row until the model predicts its token as often as the text has it."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from iptx_jax.adapt.batches import NO_TARGET, Batch, Mixture
from iptx_jax.adapt.corpus import Corpus
from iptx_jax.adapt.row_updates import INPUT, OUTPUT
from iptx_jax.models.decoder import Decoder, with_arrays
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import constrain_by_rule

_ROWS_A_SOURCE, _LENGTH = 4, 128
_MOST_ROWS = 32
_FITS, _FIT_RATE = 15, 0.7


@partial(jax.jit, static_argnums=3)
@jax.default_matmul_precision("highest")
def _shifted(model: Decoder, batches: Batch, wanted_N: jax.Array, layout: Layout) -> jax.Array:
    compute = replace(layout.compute, unroll=False)
    hidden = jax.lax.map(lambda batch: model(batch.ids, batch.positions, compute), batches)
    hidden_TD = hidden.reshape(-1, hidden.shape[-1]).astype(jnp.float32)
    weights_T = (counted := (batches.targets != NO_TARGET).ravel()) / counted.sum()
    # A head has no bias. This direction acts as one: its product with every hidden state is about 1.
    moment_DD = (hidden_TD.T * weights_T) @ hidden_TD
    ridge_DD = jnp.diag(moment_DD).mean() * jnp.eye(len(moment_DD))
    bias_D = jnp.linalg.solve(moment_DD + ridge_DD, weights_T @ hidden_TD)
    old, new = model.output_table.parts("float32")
    old_T, new_TN = jax.nn.logsumexp(hidden_TD @ old.T, 1), hidden_TD @ new.T

    def fit(_: int, shifts_N: jax.Array) -> jax.Array:
        logits_TN = new_TN + jnp.outer(hidden_TD @ bias_D, shifts_N)
        logits_TN -= jnp.logaddexp(old_T, jax.nn.logsumexp(logits_TN, 1))[:, None]
        return shifts_N + _FIT_RATE * (wanted_N - jax.nn.logsumexp(logits_TN, 0, weights_T[:, None]))

    return constrain_by_rule("table/new", new + jnp.outer(jax.lax.fori_loop(0, _FITS, fit, 0 * wanted_N), bias_D))


def _frequencies(corpus: Corpus, ids: np.ndarray, size: int) -> np.ndarray:
    shares = corpus.shares(keep_share=0)
    counts = {source: np.bincount(sample.ravel(), minlength=size) for source, sample in corpus.samples.items()}
    return np.sum([shares[source] * (each[ids] + 0.5) / each.sum() for source, each in counts.items()], 0)


def calibrate(model: Decoder, corpus: Corpus, layout: Layout) -> Decoder:
    table = model.output_table
    if table.new is None:
        return model
    wanted_N = np.log(_frequencies(corpus, table.new_ids(), table.size)).astype(np.float32)
    ways = layout.mesh.shape["tensor"]
    rows, length = min(_MOST_ROWS, _ROWS_A_SOURCE * len(corpus.samples)), min(_LENGTH, model.spec.context)
    mixture = Mixture(corpus, 0, rows, length - length % ways, seed=0)
    for step in range(2 if model.spec.tied else 1):  # Tied rows are inputs too, so the hidden states move with them.
        shifted = _shifted(model, mixture.batch(step, layout), wanted_N, layout)
        model = with_arrays(model, {INPUT if model.spec.tied else OUTPUT: shifted})
    return model
