"""The `shared` optimiser for new rows: whitened gradients, shared between tokens that are used alike.

Hidden states lie mostly along a few directions, so Adam's steps on a head are too long in those and too short in all
others. And a rare token gets few gradients of its own, but its like get many.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from iptx_jax.models.sharding import constrain

INPUT, OUTPUT = "embedding/new", "head/new"

_COVARIANCE_MEMORY = 0.9
_SIZE_MEMORY = 0.99
_INPUT_FLOOR, _OUTPUT_FLOOR = 1e-2, 1e-4  # Of the mean variance: weaker directions are not amplified further.
_SHARED = 0.8
_USUAL_SPREAD, _SPREAD_ROWS = 0.04, 1024
_DAMPED_FROM = 0.1  # The spread of logits along one direction.
_TINY = 1e-30


class Side(NamedTuple):
    """The state for the rows as inputs, or as outputs."""

    covariance: jax.Array
    row_sizes: jax.Array
    feature_sizes: jax.Array


class State(NamedTuple):
    features: jax.Array  # Of each row. They never change, and are saved so that a run resumes with the very same.
    input: Side
    output: Side


def start(rows_ND: jax.Array, features_NF: jax.Array | None) -> State:
    """Without features, nothing is shared."""
    (count, width), features_NF = rows_ND.shape, 0 * rows_ND[:, :1] if features_NF is None else features_NF
    side = Side(jnp.zeros((width, width)), jnp.zeros(count), jnp.zeros(features_NF.shape[1]))
    return State(features_NF, side, side)


def _spread(old_rows: jax.Array) -> jax.Array:
    """Tables differ tenfold in this, so steps are scaled by it, and one rate serves them all."""
    sample = old_rows[:: max(1, len(old_rows) // _SPREAD_ROWS)]
    return jnp.sqrt(sample.astype(jnp.float32).var(0).mean())


def _average(old: jax.Array, new: jax.Array, memory: float, step: jax.Array) -> jax.Array:
    return old + (new - old) * (1 - memory) / (1 - memory ** (step + 1))


def _evened(x: jax.Array, sizes: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row over its own recent size."""
    squares = jnp.square(x).mean(1)
    overall = squares.mean() + _TINY
    sizes = _average(sizes, squares / overall, _SIZE_MEMORY, step)
    return x * (jax.lax.rsqrt(overall) * jax.lax.rsqrt(sizes + 1e-12))[:, None], sizes


def _side(
    gradient_ND: jax.Array, covariance_DD: jax.Array, floor: float, state: Side, features_NF: jax.Array, step: jax.Array
) -> tuple[jax.Array, Side, tuple[jax.Array, jax.Array]]:
    covariance_DD = _average(state.covariance, covariance_DD, _COVARIANCE_MEMORY, step)
    variances, axes = jnp.linalg.eigh(constrain(covariance_DD))
    variances = variances.clip(0)
    white_ND = gradient_ND @ (axes * jax.lax.rsqrt(variances / (variances.mean() + _TINY) + floor) @ axes.T)
    own_ND, row_sizes = _evened(white_ND, state.row_sizes, step)
    shared_FD, feature_sizes = _evened(features_NF.T @ white_ND, state.feature_sizes, step)
    state = Side(covariance_DD, row_sizes, feature_sizes)
    return own_ND + _SHARED * features_NF @ shared_FD, state, (variances, axes)


@jax.default_matmul_precision("highest")  # The variances span seven powers of ten.
def directions(
    state: State,
    weights: Mapping[str, jax.Array],
    gradients: Mapping[str, jax.Array],
    hidden_DD: jax.Array,
    step: jax.Array,
) -> tuple[dict[str, jax.Array], State]:
    """Each table's step at a rate of 1, and the next state. A tied table has gradients for both INPUT and OUTPUT."""
    unit_ND = gradients[INPUT] / (jnp.linalg.norm(gradients[INPUT], axis=1, keepdims=True) + _TINY)
    as_input, input_state, _ = _side(
        gradients[INPUT], unit_ND.T @ unit_ND, _INPUT_FLOOR, state.input, state.features, step
    )
    as_output, output_state, (variances, axes) = _side(
        gradients[OUTPUT], hidden_DD, _OUTPUT_FLOOR, state.output, state.features, step
    )
    state, input_spread = State(state.features, input_state, output_state), _spread(weights["embedding/weight"])
    spread = _spread(weights["head/weight"]) if OUTPUT in weights else input_spread
    # A step along a strong direction of the hidden states moves every logit, so it is shortened.
    lengths_D = spread / _USUAL_SPREAD * jax.lax.rsqrt(1 + variances * (spread / _DAMPED_FROM) ** 2)
    damping_DD = axes * lengths_D @ axes.T
    if OUTPUT in weights:
        return {INPUT: as_input * input_spread / _USUAL_SPREAD, OUTPUT: as_output @ damping_DD}, state
    return {INPUT: (as_input + as_output) @ damping_DD}, state
