"""The one training step, for every stage."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from iptx_jax.adapt.batches import NO_TARGET, Batch
from iptx_jax.adapt.loss import summed_loss
from iptx_jax.models.decoder import Decoder, arrays, with_arrays
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import constrain_by_rule, sharding_of
from iptx_jax.settings import Stage

Arrays = dict[str, Any]

# By default the CPU compiler starts every operation as early as it can, and so holds far more at once.
_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class State(NamedTuple):
    trained: Arrays  # Float32 masters.
    optimiser: Any
    steps_taken: Any


def _is_new_rows(name: str) -> bool:
    return name.endswith("/new")


def _is_table(name: str) -> bool:
    return name.startswith(("embedding/", "head/"))


def training_mask(model: Decoder, trains: str) -> dict[str, bool]:
    """For each parameter, whether it trains. New rows always do, and LoRA is attached only to be trained."""
    return {
        name: _is_new_rows(name) or "/lora/" in name or trains == "all" or (trains == "embeddings" and _is_table(name))
        for name in arrays(model, nnx.Param)
    }


def rate_factor(stage: Stage, steps: int, step: Any) -> Any:
    """The share of the peak rate at a step counted from 0. It is never zero, so no step is wasted."""
    warmup = max(1, round(stage.warmup * steps))
    rising, falling = ((step + 1) / warmup, (steps - step) / (steps - warmup + 1) if stage.decay == "linear" else 1)
    return jnp.minimum(rising, falling)


def _optimiser(stage: Stage, steps: int, mask: dict[str, bool]) -> optax.GradientTransformation:
    def adamw(rate: float) -> optax.GradientTransformation:
        decays = {name: name.endswith("kernel") or _is_table(name) for name in mask}
        return optax.adamw(
            lambda step: rate * rate_factor(stage, steps, step),
            b2=stage.adam_b2,
            weight_decay=stage.weight_decay,
            mask=decays,
        )

    new_row_rate = stage.learning_rate if stage.new_row_rate is None else stage.new_row_rate
    return optax.chain(
        optax.clip_by_global_norm(stage.clip_norm),
        optax.masked(adamw(new_row_rate), {name: _is_new_rows(name) for name in mask}),
        optax.masked(adamw(stage.learning_rate), {name: on and not _is_new_rows(name) for name, on in mask.items()}),
    )


class Trainer:
    """Only what the mask picks is differentiated, has moments, or is written to. `model` may be abstract."""

    def __init__(self, model: Decoder, stage: Stage, steps: int, layout: Layout) -> None:
        self._skeleton = with_arrays(model, dict.fromkeys(arrays(model)))
        self._mask, self._layout = training_mask(model, stage.trains), layout
        self._stage, self._steps = stage, steps
        self._optimiser = _optimiser(stage, steps, self._mask)
        self.trained_names = {name for name, on in self._mask.items() if on}
        self.frozen = {name: array for name, array in arrays(model).items() if name not in self.trained_names}
        shapes = jax.eval_shape(self._start, self.pick_trained(model))
        shardings = jax.tree.map_with_path(self._sharding, shapes)
        self.abstract_state = jax.tree.map(
            lambda shape, sharding: jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding), shapes, shardings
        )
        self.start = jax.jit(self._start, out_shardings=shardings)
        self.step = jax.jit(self._step, out_shardings=(shardings, None), donate_argnums=0, compiler_options=_FRUGAL)

    def pick_trained(self, model: Decoder) -> Arrays:
        return {name: array for name, array in arrays(model).items() if name in self.trained_names}

    def model(self, trained: Arrays, frozen: Arrays | None = None) -> Decoder:
        return with_arrays(self._skeleton, (self.frozen if frozen is None else frozen) | trained)

    def _sharding(self, path: tuple[Any, ...], leaf: Any) -> Any:
        return sharding_of(getattr(path[-1], "key", "counter/"), leaf.shape, self._layout.mesh)

    def _as_masked(self, trained: Arrays) -> Arrays:
        return {name: trained.get(name) for name in self._mask}

    def _start(self, trained: Arrays) -> State:
        masters = {name: array.astype(jnp.float32) for name, array in trained.items()}
        return State(masters, self._optimiser.init(self._as_masked(masters)), jnp.zeros((), jnp.int32))

    def gradients(self, trained: Arrays, frozen: Arrays, batches: Batch) -> tuple[jax.Array, Arrays]:
        """The mean loss a token over micro-batches, which weigh as much as they have targets."""
        tokens = jnp.sum(batches.targets != NO_TARGET)

        @jax.value_and_grad
        def share_of_loss(trained: Arrays, batch: Batch) -> jax.Array:
            return summed_loss(self.model(trained, frozen), batch, self._layout) / tokens

        def add(total: Any, batch: Batch) -> tuple[Any, None]:
            loss, gradients = jax.tree.map(jnp.add, total, share_of_loss(trained, batch))
            return (loss, {name: constrain_by_rule(name, gradient) for name, gradient in gradients.items()}), None

        return jax.lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, trained)), batches)[0]

    def _step(self, state: State, frozen: Arrays, batches: Batch) -> tuple[State, dict[str, jax.Array]]:
        loss, gradients = self.gradients(state.trained, frozen, batches)
        updates, optimiser = self._optimiser.update(
            self._as_masked(gradients), state.optimiser, self._as_masked(state.trained)
        )
        trained = {name: array + updates[name] for name, array in state.trained.items()}
        rate = self._stage.learning_rate * rate_factor(self._stage, self._steps, state.steps_taken)
        figures = {"loss": loss, "gradient_norm": optax.tree.norm(gradients), "learning_rate": rate}
        return State(trained, optimiser, state.steps_taken + 1), figures
