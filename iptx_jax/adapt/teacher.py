"""Soft targets: an n-gram model of each target source says what else could have come next.

It counts millions of tokens in seconds, so a model learns from text that it has no time to read.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from iptx_jax.adapt.ngrams import NgramModel

_HELD_OUT_EVERY = 32
_DRAWS_A_BATCH = 2**17  # A large batch averages over its own tokens, and needs fewer draws for each.
_FEWEST_DRAWS, _MOST_DRAWS = 4, 128
_MEMORY = 0.8
_SHARE_WHEN_LEVEL = 0.3


class Lesson(NamedTuple):
    """Beside each token of a batch."""

    teachers: Any  # Which teacher speaks, or -1 for none.
    drawn: Any  # [..., draws]: next tokens, as that teacher expects them.


class Teacher:
    """Its ids are a batch's inputs, where `start_id` opens a document. As a target, that is the end of the last."""

    def __init__(self, ids_BL: np.ndarray, start_id: int, end_id: int) -> None:
        self._start_id, self._end_id = start_id, end_id
        held_out = ids_BL[::_HELD_OUT_EVERY]
        self._model = NgramModel(ids_BL[np.arange(len(ids_BL)) % _HELD_OUT_EVERY > 0])
        self.loss = -np.log(self._model.probabilities(held_out[:, :-1], held_out[:, 1:])).mean()

    def draw(self, ids_L: np.ndarray, targets_L: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
        # Evenly spaced quantiles vary far less than independent draws.
        drawn = self._model.draw(ids_L, (np.arange(draws) + rng.random((len(ids_L), 1))) / draws, targets_L.clip(0))
        return np.where(drawn == self._start_id, self._end_id, drawn)


def count_draws(batch_tokens: int) -> int:
    return min(_MOST_DRAWS, max(_FEWEST_DRAWS, _DRAWS_A_BATCH // batch_tokens))


class Progress(NamedTuple):
    """The model's recent loss on each teacher's source, as fading sums.

    Once a source repeats, that loss shows what the model knows by heart, so the last fresh figure stands.
    """

    nats: Any
    tokens: Any

    @classmethod
    def of(cls, teachers: jax.Array, losses: jax.Array, count: int) -> Progress:
        owned = teachers[..., None] == jnp.arange(count)
        return cls(jnp.einsum("blt,bl->t", owned, losses, precision="highest"), owned.sum((0, 1), jnp.float32))

    def after(self, step: Progress, fresh: jax.Array) -> Progress:
        fade = jnp.where(fresh & (step.tokens > 0), _MEMORY, 1)
        return Progress(fade * self.nats + fresh * step.nats, fade * self.tokens + fresh * step.tokens)

    def soft_shares(self, teacher_losses: np.ndarray, fresh: jax.Array) -> jax.Array:
        """The teachers' shares of the targets. Each falls to nothing as the model overtakes its teacher."""
        behind = self.nats / jnp.maximum(self.tokens, 1) - teacher_losses
        return jnp.clip(_SHARE_WHEN_LEVEL + behind, 0, jnp.where(fresh, 1, _SHARE_WHEN_LEVEL))
