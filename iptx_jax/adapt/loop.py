"""The one training loop: resume, step, log, validate, save."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from iptx_jax.adapt import lora
from iptx_jax.adapt.batches import Corpus, Mixture, count_steps
from iptx_jax.adapt.checkpoints import Checkpoints
from iptx_jax.adapt.metrics import MetricsLog
from iptx_jax.adapt.step import Arrays, State, Trainer
from iptx_jax.adapt.stopping import judge
from iptx_jax.console import say, track
from iptx_jax.errors import Preempted, UserError
from iptx_jax.hosts import preemption_watch
from iptx_jax.models.cost import peak_flops, training_flops
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layout import Layout
from iptx_jax.settings import RunSettings
from iptx_jax.storage import AnyPath, Json

Validate = Callable[[Decoder], dict[str, float]]  # Bits per byte on each source's validation text.


class StageResult(NamedTuple):
    model: Decoder
    summary: Json
    records: list[Json]


def stage_steps(model: Decoder, name: str, settings: RunSettings, corpus: Corpus) -> int:
    stage = settings.stages[name]
    if stage.trains == "new_rows" and model.embedding.new is None:
        return 0
    return count_steps(stage, corpus.stage_tokens(stage), settings.batch_size * settings.seq_len)


class StageRun:
    """One stage in one folder. It goes on from the folder's last checkpoint."""

    def __init__(
        self,
        model: Decoder,
        name: str,
        settings: RunSettings,
        corpus: Corpus,
        layout: Layout,
        validate: Validate,
    ) -> None:
        self.name, self.stage, self.settings = name, settings.stages[name], settings
        self.layout, self.validate = layout, validate
        self.steps = stage_steps(model, name, settings, corpus)
        seed = settings.seed + list(settings.stages).index(name)
        self.mixture = Mixture(corpus, self.stage.keep_share, settings.batch_size, settings.seq_len, seed)
        model = lora.attach(model, self.stage.trains, self.stage.lora_rank, seed)
        self.trainer = Trainer(model, self.stage, self.steps, layout)
        self._initial = self.trainer.pick_trained(model)
        self._flops_a_token = training_flops(model, self.trainer.trained_names, settings.seq_len)
        self._status: dict[str, str] = {}

    def run(self, folder: AnyPath) -> StageResult:
        with Checkpoints(folder / "checkpoints") as checkpoints:
            self._log = MetricsLog(folder, self.name, checkpoints.latest)
            state, self._best = self._resume(checkpoints)
            if (done := checkpoints.latest or 0) < self.steps and not self._stop_reason():
                say(
                    f"{self.name}: {self.steps:,} steps, training {self.stage.trains}"
                    + (f", from step {done:,}" if done else "")
                )
                state = self._take_steps(state, done, checkpoints)
        return StageResult(
            lora.merge(self.trainer.model(self._best or state.trained)), self._summary(), self._log.records
        )

    def _resume(self, checkpoints: Checkpoints) -> tuple[State, Arrays]:
        """The state, and when validating the best weights so far."""
        initial, self._initial = self._initial, {}  # So that the stored weights can be freed.
        if checkpoints.latest is not None:
            abstract = self.trainer.abstract_state
            saved = checkpoints.restore(
                {"state": abstract, "best": abstract.trained if self.stage.validate_every else {}}
            )
            return saved["state"], saved["best"]
        state, self._best = self.trainer.start(initial), {}
        if self.stage.validate_every:
            self._validate(state, 0)
        return state, self._best

    def _take_steps(self, state: State, done: int, checkpoints: Checkpoints) -> State:
        self._peak_flops, self._clock = peak_flops(self.layout.compute.dtype), time.perf_counter()
        unlogged = None
        with preemption_watch() as preempted:
            for step in track(range(done + 1, self.steps + 1), self.name, self._status):
                state, figures = self.trainer.step(
                    state, self.trainer.frozen, self.mixture.batch(step - 1, self.layout)
                )
                if unlogged:  # Fetched a step late, so that the devices never wait for the host.
                    self._record(*unlogged)
                unlogged = step, figures
                leaving, last = preempted(), step == self.steps
                validating = self.stage.validate_every and (last or step % self.stage.validate_every == 0)
                saving = leaving or last or step % self.settings.checkpoint_every == 0
                if not (validating or saving):
                    continue
                self._record(*unlogged)
                unlogged = None
                if validating:
                    self._validate(state, step)
                stopping = validating and self._stop_reason()
                if saving or stopping:
                    self._log.flush()
                    checkpoints.save(step, {"state": state, "best": self._best})
                if leaving:
                    raise Preempted(
                        f"stopped by a signal at {self.name} step {step}; the same command resumes there"
                    )
                if stopping:
                    break
                self._clock = time.perf_counter()
        return state

    def _record(self, step: int, figures: dict[str, Any]) -> None:
        figures = {key: float(value) for key, value in figures.items()}
        if not all(map(math.isfinite, figures.values())):
            raise UserError(
                f"the loss is not finite at {self.name} step {step}; lower {self.name}.learning_rate"
            )
        seconds, self._clock = time.perf_counter() - self._clock, time.perf_counter()
        speed = self.settings.batch_size * self.settings.seq_len / seconds
        mfu = speed * self._flops_a_token / self._peak_flops
        self._status.update(
            {"loss": f"{figures['loss']:.3f}", "tokens/s": f"{speed:,.0f}", "MFU": f"{mfu:.0%}"}
        )
        tokens = self.mixture.tokens_by_source(step - 1)
        self._log.add(step, **figures, seconds=seconds, tokens_per_second=speed, mfu=mfu, tokens=tokens)

    def _validate(self, state: State, step: int) -> None:
        self._log.add(step, validation=self.validate(self.trainer.model(state.trained)))
        if judge(self._log.records, self.stage, self.mixture.corpus.sources)[0] == step:
            self._best = jax.tree.map(jnp.copy, state.trained)

    def _stop_reason(self) -> str | None:
        return judge(self._log.records, self.stage, self.mixture.corpus.sources)[1] if self._best else None

    def _summary(self) -> Json:
        corpus, steps = self.mixture.corpus, [record for record in self._log.records if "loss" in record]
        tokens = {
            source.name: sum(record["tokens"][source.name] for record in steps) for source in corpus.sources
        }
        return {
            "trains": self.stage.trains,
            "steps": len(steps),
            "tokens": sum(tokens.values()),
            "seconds": sum(record["seconds"] for record in steps),
            "shares": {name: count / sum(tokens.values()) for name, count in tokens.items()},
            "passes": {
                name: tokens[name] / len(cache) for name, cache in zip(tokens, corpus.caches, strict=True)
            },
            "kept_step": judge(self._log.records, self.stage, corpus.sources)[0]
            if self._best
            else len(steps),
            "stopped_because": self._stop_reason(),
        }
