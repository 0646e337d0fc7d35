"""Turns a stage's steps into log records: loss, speed, and what text was used."""

import math
import time
from typing import Any

import jax

from iptx_jax.adapt.batches import Mixture
from iptx_jax.adapt.metrics import MetricsLog
from iptx_jax.errors import Diverged
from iptx_jax.storage import Json


class Meter:
    """An accelerator's figures are fetched a step late, so that it never waits for the host."""

    def __init__(self, log: MetricsLog, mixture: Mixture, peak_tokens_per_second: float) -> None:
        self._log, self._mixture, self._peak = log, mixture, peak_tokens_per_second
        self._pending: tuple[int, dict[str, Any]] | None = None
        self.status: dict[str, str] = {}
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def add(self, step: int, figures: dict[str, Any]) -> None:
        self.catch_up()
        self._pending = step, figures
        # On a CPU, a step queued behind another goes to a worker thread, and so would every later one.
        if jax.default_backend() == "cpu":
            self.catch_up()

    def catch_up(self) -> None:
        if self._pending is None:
            return
        (step, arrays), self._pending = self._pending, None
        figures = {key: float(value) for key, value in arrays.items()}
        if not all(map(math.isfinite, figures.values())):
            raise Diverged(self._log.stage, step)
        seconds, tokens = time.perf_counter() - self._clock, self._mixture.tokens_by_source(step - 1)
        self._clock += seconds
        speed = sum(tokens.values()) / seconds
        self.status |= {
            "loss": f"{figures['loss']:.3f}",
            "tokens/s": f"{speed:,.0f}",
            "MFU": f"{speed / self._peak:.0%}",
        }
        self._log.add(step, **figures, seconds=seconds, tokens_per_second=speed, mfu=speed / self._peak, tokens=tokens)

    def totals(self) -> Json:
        corpus, steps = self._mixture.corpus, [record for record in self._log.records if "loss" in record]
        tokens = {source.name: sum(record["tokens"][source.name] for record in steps) for source in corpus.sources}
        return {
            "steps": len(steps),
            "tokens": sum(tokens.values()),
            "seconds": sum(record["seconds"] for record in steps),
            "shares": {name: count / sum(tokens.values()) for name, count in tokens.items()},
            "passes": {name: tokens[name] / len(cache) for name, cache in zip(tokens, corpus.caches, strict=True)},
        }
