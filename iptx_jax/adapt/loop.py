"""The one training loop: resume, step, log, validate, save."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from iptx_jax.adapt import lora
from iptx_jax.adapt.batches import Batch, Mixture
from iptx_jax.adapt.checkpoints import Checkpoints
from iptx_jax.adapt.corpus import Corpus
from iptx_jax.adapt.meter import Meter
from iptx_jax.adapt.metrics import MetricsLog
from iptx_jax.adapt.step import Arrays, Guide, State, Trainer, is_finite
from iptx_jax.adapt.stopping import EarlyStopping
from iptx_jax.adapt.teacher import Lesson
from iptx_jax.console import say, track
from iptx_jax.errors import Diverged, Preempted
from iptx_jax.hosts import preemption_watch
from iptx_jax.models.cost import peak_flops, training_flops
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layout import Layout, release_freed_memory
from iptx_jax.settings import RunSettings, Stage
from iptx_jax.storage import AnyPath, Json

type Measure = Callable[[Decoder, str], dict[str, float]]  # Bits per byte on the "validation" or "evaluation" text.

_STEPS_BETWEEN_CURVE_POINTS = 20  # Any closer, and scoring would take longer than training.


class StageResult(NamedTuple):
    model: Decoder
    summary: Json
    records: list[Json]


def stage_steps(model: Decoder, name: str, settings: RunSettings, corpus: Corpus) -> int:
    stage = settings.stages[name]
    if stage.trains == "new_rows" and model.embedding.new is None:
        return 0
    return stage.count_steps(settings.batch_tokens, corpus.pass_tokens(stage.keep_share))


def _guide(model: Decoder, stage: Stage, corpus: Corpus, batch_tokens: int) -> Guide:
    features = corpus.features(model.embedding) if stage.row_updates == "shared" else None
    if not stage.soft_targets:
        return Guide(features)
    shares = corpus.shares(stage.keep_share)
    return Guide(
        features,
        np.array([teacher.loss for teacher in corpus.teachers.values()], np.float32),
        np.array([len(corpus.caches[at]) / max(1e-9, shares[at] * batch_tokens) for at in corpus.teachers], np.float32),
    )


class StageRun:
    """One stage in one folder. It goes on from the folder's last checkpoint."""

    def __init__(self, model: Decoder, name: str, settings: RunSettings, corpus: Corpus, layout: Layout) -> None:
        self.name, self.stage, self.settings, self.layout = name, settings.stages[name], settings, layout
        self.steps = stage_steps(model, name, settings, corpus)
        seed = settings.seed + list(settings.stages).index(name)
        self.mixture = Mixture(corpus, self.stage.keep_share, settings.batch_size, settings.seq_len, seed)
        model = lora.attach(model, self.stage.trains, self.stage.lora_rank, seed)
        guide = _guide(model, self.stage, corpus, settings.batch_tokens)
        self.trainer = Trainer(model, self.stage, self.steps, layout, guide)
        self._initial = self.trainer.pick_trained(model)
        self._flops_a_token = training_flops(model, self.trainer.trained_names, settings.seq_len)

    def run(self, folder: AnyPath, measure: Measure) -> StageResult:
        def score(text: str, trained: Arrays) -> dict[str, float]:
            return measure(self.trainer.model(trained), text)

        with Checkpoints(folder / "checkpoints") as checkpoints:
            log = MetricsLog(folder, self.name, checkpoints.latest)
            meter = Meter(log, self.mixture, peak_flops(self.layout.compute.dtype) / self._flops_a_token)
            sources = self.mixture.corpus.sources
            stopping = EarlyStopping(self.stage, sources, log, partial(score, "validation"))
            state = self._take_steps(
                self._resume(checkpoints, stopping), checkpoints, meter, stopping, partial(score, "evaluation")
            )
        summary = {"trains": self.stage.trains, **meter.totals(), "stopped_because": stopping.reason}
        summary["flops"] = summary["tokens"] * self._flops_a_token
        summary["kept_step"] = stopping.best_step if stopping.best else summary["steps"]
        return StageResult(lora.merge(self.trainer.model(stopping.best or state.trained)), summary, log.records)

    def _resume(self, checkpoints: Checkpoints, stopping: EarlyStopping) -> State:
        initial, self._initial = self._initial, {}  # So that the stored weights can be freed.
        if checkpoints.latest is None:
            state = self.trainer.start(initial)
            if self.stage.validate_every:
                stopping.validate(0, state.trained)
            return state
        abstract = self.trainer.abstract_state
        saved = checkpoints.restore({"state": abstract, "best": abstract.trained if self.stage.validate_every else {}})
        stopping.best = saved["best"]
        return saved["state"]

    def _inputs(self, step: int) -> tuple[Batch] | tuple[Batch, Lesson]:
        if self.stage.soft_targets:
            return self.mixture.batch_and_lesson(step, self.layout)
        return (self.mixture.batch(step, self.layout),)

    def _take_steps(
        self,
        state: State,
        checkpoints: Checkpoints,
        meter: Meter,
        stopping: EarlyStopping,
        score: Callable[[Arrays], Json],
    ) -> State:
        done, log = checkpoints.latest or 0, stopping.log
        parts = min(self.settings.curve_points + 1, self.steps // _STEPS_BETWEEN_CURVE_POINTS)
        curve_steps = {self.steps * part // parts for part in range(1, parts)}
        if done == self.steps or stopping.reason:
            return state
        resumed = f", from step {done:,}" if done else ""
        say(f"{self.name}: {self.steps:,} steps, training {self.stage.trains}" + resumed)
        meter.restart_clock()
        with preemption_watch() as preempted:
            for step in track(range(done + 1, self.steps + 1), self.name, meter.status):
                state, figures = self.trainer.step(state, self.trainer.frozen, *self._inputs(step - 1))
                meter.add(step, figures)
                leaving, last, stop = preempted(), step == self.steps, False
                if step in curve_steps:
                    meter.catch_up()
                    log.add(step, held_out=score(state.trained))
                    meter.restart_clock()
                if self.stage.validate_every and (last or step % self.stage.validate_every == 0):
                    meter.catch_up()
                    stop = stopping.validate(step, state.trained)
                    meter.restart_clock()
                if leaving or last or stop or step % self.settings.checkpoint_every == 0:
                    meter.catch_up()
                    if not is_finite(state):  # A step's loss is from before its update.
                        raise Diverged(self.name, step)
                    log.flush()
                    release_freed_memory()
                    checkpoints.save(step, {"state": state, "best": stopping.best})
                    meter.restart_clock()
                if leaving or stop:
                    break
            if leaving or preempted():  # A signal may also come during the last validation or save.
                raise Preempted(f"stopped by a signal at {self.name} step {step}; the same command resumes there")
        return state
