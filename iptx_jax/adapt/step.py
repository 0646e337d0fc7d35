"""The one training step, for every stage."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from iptx_jax.adapt import row_updates
from iptx_jax.adapt.batches import NO_TARGET, Batch
from iptx_jax.adapt.loss import head_targets, summed_loss
from iptx_jax.adapt.optimiser import is_new_rows, make_adamw, rate_factor, training_mask
from iptx_jax.adapt.row_updates import INPUT, OUTPUT
from iptx_jax.adapt.teacher import Lesson, Progress
from iptx_jax.models.decoder import Decoder, arrays, with_arrays
from iptx_jax.models.kernels.plain import outer_sum
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import constrain_by_rule, sharding_of
from iptx_jax.settings import Stage

type Arrays = dict[str, Any]

# By default the CPU compiler starts every operation as early as it can, and so holds far more at once.
_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class State(NamedTuple):
    trained: Arrays  # Float32 masters.
    optimiser: Any
    steps_taken: Any
    rows: row_updates.State | None = None
    progress: Progress | None = None


class Guide(NamedTuple):
    """What a stage takes from the corpus besides its batches."""

    features: Any = None  # Of each new row, for shared updates.
    teacher_losses: Any = None  # For soft targets.
    fresh_steps: Any = math.inf  # Before each teacher's source repeats.


class Measured(NamedTuple):
    """What a step finds besides its gradients."""

    loss: jax.Array
    hidden_DD: Any = None  # The hidden states' second moment, for shared updates.
    progress: Any = None  # For soft targets.


@jax.jit
def is_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


class Trainer:
    """Only what the mask picks is differentiated, has moments, or is written to. `model` may be abstract."""

    def __init__(self, model: Decoder, stage: Stage, steps: int, layout: Layout, guide: Guide | None = None) -> None:
        self._skeleton = with_arrays(model, dict.fromkeys(arrays(model)))
        self._mask, self._layout = training_mask(model, stage.trains), layout
        self._stage, self._steps = stage, steps
        self._optimiser = make_adamw(stage, steps, self._mask)
        self.trained_names = {name for name, on in self._mask.items() if on}
        self.frozen = {name: array for name, array in arrays(model).items() if name not in self.trained_names}
        self._shares_rows = stage.row_updates == "shared" and INPUT in self.trained_names
        features, self._teacher_losses, self._fresh_steps = guide or Guide()
        shapes = jax.eval_shape(self._start, features, self.pick_trained(model))
        shardings = jax.tree.map_with_path(self._sharding, shapes)
        self.abstract_state = jax.tree.map(
            lambda shape, sharding: jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding), shapes, shardings
        )
        self.start = partial(jax.jit(self._start, out_shardings=shardings), features)
        self.step = jax.jit(self._step, out_shardings=(shardings, None), donate_argnums=0, compiler_options=_FRUGAL)

    def pick_trained(self, model: Decoder) -> Arrays:
        return {name: array for name, array in arrays(model).items() if name in self.trained_names}

    def model(self, trained: Arrays, frozen: Arrays | None = None) -> Decoder:
        return with_arrays(self._skeleton, (self.frozen if frozen is None else frozen) | trained)

    def _sharding(self, path: tuple[Any, ...], leaf: Any) -> Any:
        return sharding_of(getattr(path[-1], "key", "counter/"), leaf.shape, self._layout.mesh)

    def _as_masked(self, trained: Arrays) -> Arrays:
        return {name: trained.get(name) for name in self._mask}

    def _start(self, features: jax.Array | None, trained: Arrays) -> State:
        masters = {name: array.astype(jnp.float32) for name, array in trained.items()}
        rows = row_updates.start(masters[INPUT], features) if self._shares_rows else None
        progress = None if self._teacher_losses is None else Progress(*jnp.zeros((2, len(self._teacher_losses))))
        return State(masters, self._optimiser.init(self._as_masked(masters)), jnp.zeros((), jnp.int32), rows, progress)

    def _loss(
        self, trained: Arrays, frozen: Arrays, tokens: jax.Array, shares: Any, batch: Batch, lesson: Lesson | None
    ) -> tuple[jax.Array, Measured]:
        compute = self._layout.compute
        hidden = self.model(trained, frozen)(batch.ids, batch.positions, compute)
        as_outputs = {INPUT: trained[OUTPUT]} if OUTPUT in trained else {}  # An untied head ignores it.
        head = self.model(trained | as_outputs, frozen).output_table
        targets = head_targets(head, batch.targets)
        if lesson:
            taught = jnp.where(lesson.teachers < 0, 0, shares[lesson.teachers])
            targets = targets._replace(drawn=head.rows(lesson.drawn), shares=taught)
        loss, losses = summed_loss(head.parts(compute.dtype), hidden, targets, self._layout)
        counted_TD = jnp.where(batch.targets[..., None] == NO_TARGET, 0, hidden).reshape(-1, hidden.shape[-1])
        return loss / tokens, Measured(
            loss / tokens,
            outer_sum(counted_TD, counted_TD) / tokens if self._shares_rows else None,
            Progress.of(lesson.teachers, losses, len(shares)) if lesson else None,
        )

    def gradients(
        self, trained: Arrays, frozen: Arrays, batches: Batch, lessons: Lesson | None = None, shares: Any = None
    ) -> tuple[Measured, Arrays]:
        """Of the mean loss a token over micro-batches, which weigh as much as they have targets."""
        tokens = jnp.sum(batches.targets != NO_TARGET)
        of_one = partial(jax.grad(self._loss, has_aux=True), trained, frozen, tokens, shares)

        def add(total: Arrays, inputs: tuple[Batch, Lesson | None]) -> tuple[Arrays, Measured]:
            gradients, measured = of_one(*inputs)
            return {name: constrain_by_rule(name, total[name] + gradients[name]) for name in total}, measured

        gradients, measured = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, trained), (batches, lessons))
        return jax.tree.map(lambda each: each.sum(0), measured), gradients

    def _step(
        self, state: State, frozen: Arrays, batches: Batch, lessons: Lesson | None = None
    ) -> tuple[State, dict[str, jax.Array]]:
        stage, (trained, optimiser, step, rows, progress) = self._stage, state
        fresh = step < self._fresh_steps
        shares = progress.soft_shares(self._teacher_losses, fresh) if progress else None
        # Shared updates treat a tied row's two roles apart, so each role gets a copy to differentiate.
        copy = {OUTPUT: trained[INPUT]} if rows else {}
        measured, gradients = self.gradients(copy | trained, frozen, batches, lessons, shares)
        for_adamw = {name: jnp.zeros_like(x) if rows and is_new_rows(name) else x for name, x in gradients.items()}
        updates, optimiser = self._optimiser.update(self._as_masked(for_adamw), optimiser, self._as_masked(trained))
        factor = rate_factor(stage, self._steps, step)
        if rows:
            directions, rows = row_updates.directions(rows, frozen | trained, gradients, measured.hidden_DD, step)
            for name, direction in directions.items():
                updates[name] = -stage.row_rate * factor * (direction + stage.weight_decay * trained[name])
        figures = {"loss": measured.loss, "gradient_norm": optax.tree.norm(gradients)}
        figures["learning_rate"] = stage.learning_rate * factor
        if progress and shares is not None:
            progress, figures["soft_share"] = progress.after(measured.progress, fresh), shares.mean()
        trained = {name: array + updates[name] for name, array in trained.items()}
        return State(trained, optimiser, step + 1, rows, progress), figures
