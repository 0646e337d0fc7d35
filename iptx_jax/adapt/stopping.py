"""Early stopping, decided from the logged validation scores alone, so that a resumed run decides alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import jax
import jax.numpy as jnp

from iptx_jax.adapt.metrics import MetricsLog
from iptx_jax.adapt.step import Arrays
from iptx_jax.corpus.sources import Source
from iptx_jax.settings import Stage
from iptx_jax.storage import Json


def judge(records: Sequence[Json], stage: Stage, sources: Sequence[Source]) -> tuple[int, str | None]:
    """The best step so far, and the reason to stop if there is one.

    The best step has the lowest mean bits per byte on the targets, among steps where no kept source is more
    than `keep_tolerance` above its score at the start of the stage.
    """
    history = {record["step"]: record["validation"] for record in records if "validation" in record}

    def harmed(step: int) -> list[str]:
        kept = (source.name for source in sources if source.kept)
        return [name for name in kept if history[step][name] > history[0][name] * (1 + stage.keep_tolerance)]

    def target_score(step: int) -> float:
        return fmean(history[step][source.name] for source in sources if not source.kept)

    best = min((step for step in history if not harmed(step)), key=target_score)
    if sum(step > best for step in history) < stage.patience:
        return best, None
    if worse := harmed(max(history)):
        return best, f"{worse[0]} was more than {stage.keep_tolerance:.1%} worse"
    return best, "the targets stopped improving"


@dataclass
class EarlyStopping:
    stage: Stage
    sources: Sequence[Source]
    log: MetricsLog
    score: Callable[[Arrays], dict[str, float]]
    best: Arrays = field(default_factory=dict)  # A copy of what trains, from the best step. Empty if it is off.

    def validate(self, step: int, trained: Arrays) -> bool:
        """Whether to stop."""
        self.log.add(step, validation=self.score(trained))
        if self.best_step == step:
            self.best = jax.tree.map(jnp.copy, trained)
        return self.reason is not None

    @property
    def best_step(self) -> int:
        return judge(self.log.records, self.stage, self.sources)[0]

    @property
    def reason(self) -> str | None:
        return judge(self.log.records, self.stage, self.sources)[1] if self.best else None
