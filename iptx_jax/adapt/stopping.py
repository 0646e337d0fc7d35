"""Early stopping, decided from the logged validation scores alone, so that a resumed run decides alike."""

from collections.abc import Sequence
from statistics import fmean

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
