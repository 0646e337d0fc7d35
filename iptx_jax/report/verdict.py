"""What a run or a sweep comes to, in plain words: a `headline`, and `findings`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, variance

from iptx_jax.storage import Json

USES_ITS_TOKENS = 0.8  # Of the characters a token that reference text has.

_TOLERANCE = 0.02  # Of bits per byte.
_WORTHWHILE = 1.05
_NOTABLE_SHARE = 0.25  # Of the samples. With 16 of them, a smaller difference is noise.
_SYMPTOMS = {"looping": (1, "loop"), "in_language": (-1, "stay in its language"), "valid_utf8": (-1, "are valid UTF-8")}


def _mean(seeds: Sequence[Json], *path: str) -> float:
    values: list = list(seeds)
    for key in path:
        values = [each[key] for each in values]
    return fmean(values)


def _change(seeds: Sequence[Json], name: str) -> float:
    source = "sources", name
    return _mean(seeds, *source, "final_bits_per_byte") / _mean(seeds, *source, "bits_per_byte", "base") - 1


def _targets(results: Json) -> list[str]:
    return [name for name, source in results["sources"].items() if not source["kept"]]


def _worst_loss(seeds: Sequence[Json]) -> float:
    return max((_change(seeds, name) for name, source in seeds[0]["sources"].items() if source["kept"]), default=0)


def _forgetting(seeds: Sequence[Json]) -> Iterator[str]:
    for name, source in seeds[0]["sources"].items():
        if source["kept"] and (change := _change(seeds, name)) > _TOLERANCE:
            cure = "try a lower stage2.learning_rate"
            yield f"{name}, which was to be kept, is {change:.1%} worse in bits per byte ({cure})"
    for name, task in seeds[0]["tasks"].items():
        base, final = (_mean(seeds, "tasks", name, role, "accuracy") for role in ("base", "final"))
        if final < task["base"]["interval"][0]:
            yield f"accuracy on {name} fell from {base:.1%} to {final:.1%}, below the base's 95% interval"


def _shortfalls(seeds: Sequence[Json]) -> Iterator[str]:
    for name in _targets(seeds[0]):
        if (change := _change(seeds, name)) > _TOLERANCE:
            yield f"{name} is {change:.1%} worse than the base in bits per byte, and needs more training"
    for name in seeds[0]["writing"]:
        for key, (sign, words) in _SYMPTOMS.items():
            base, final = (_mean(seeds, "writing", name, role, key) for role in ("base", "final"))
            if sign * (final - base) > _NOTABLE_SHARE:
                yield f"{final:.0%} of the samples for {name} {words}, against {base:.0%} of the base's"
        final_figures = "writing", name, "final"
        own, due = (_mean(seeds, *final_figures, f"{kind}characters_per_token") for kind in ("", "reference_"))
        if own < USES_ITS_TOKENS * due and _mean(seeds, "sources", name, "times_fewer_tokens") > _WORTHWHILE:
            yield f"writing {name}, it gets {own / due:.0%} of the characters a token that the tokenizer allows"


def _savings(results: Json) -> str:
    ratios = {name: results["sources"][name]["times_fewer_tokens"] for name in _targets(results)}
    if max(ratios.values()) < _WORTHWHILE:
        return "hardly any tokens are saved" if results["new_tokens"] else "no tokens are saved"
    (first, ratio), *others = ratios.items()
    return ", ".join([f"{first} needs {ratio:.2f} times fewer tokens", *(f"{x} {each:.2f}" for x, each in others)])


def judge_run(results: Json) -> Json:
    findings = [*_forgetting([results]), *_shortfalls([results])]
    state = "The model is not ready" if findings else "The model is as good as the base in every check"
    return {"headline": f"{state}. With it, {_savings(results)}.", "findings": [f"{each}." for each in findings]}


def _lead(scores: Mapping[str, list[float]], best: str, second: str) -> str:
    pair, gap = (scores[best], scores[second]), fmean(scores[second]) - fmean(scores[best])
    words = f"{second} is next, {gap / fmean(scores[best]):.1%} behind"
    if min(map(len, pair)) < 2:
        return f"{words}. With one seed, a small gap may be luck."
    error = math.sqrt(sum(variance(each) / len(each) for each in pair))
    return f"{words}, which is {'more than' if gap > 2 * error else 'within'} twice the standard error over seeds."


def judge_sweep(runs: Mapping[str, Sequence[Json]]) -> Json:
    """The best arm has the lowest mean bits per byte on the targets, among those that forgot nothing, or least."""
    if not runs:
        return {"headline": "No arm has finished.", "findings": []}
    scores = {
        arm: [fmean(each["sources"][name]["final_bits_per_byte"] for name in _targets(each)) for each in seeds]
        for arm, seeds in runs.items()
    }
    harm = {arm: list(_forgetting(seeds)) for arm, seeds in runs.items()}
    lost = {arm: _worst_loss(seeds) for arm, seeds in runs.items()}
    fit = [arm for arm in runs if not harm[arm]] or [
        arm for arm in runs if lost[arm] <= min(lost.values()) + _TOLERANCE
    ]
    best, *others = sorted(fit, key=lambda arm: fmean(scores[arm]))
    among = "Of the arms that kept what they had to, " if any(harm.values()) else ""
    among = "Every arm forgot something. Of those that forgot least, " if harm[best] else among
    findings = [_lead(scores, best, others[0])] if others else []
    findings += [f"{arm}: {'; '.join(found)}." for arm in runs if (found := [*harm[arm], *_shortfalls(runs[arm])])]
    headline = f"{among}{best} is best: {fmean(scores[best]):.3f} bits per byte, and {_savings(runs[best][0])}."
    return {"headline": headline, "findings": findings}
