"""A run's results as one flat row of numbers, and several seeds' rows as means and spreads."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from iptx_jax.storage import Json

BASE_ROW = "(base model)"

type Figures = dict[str, float]  # By FIGURE, or by NAME.FIGURE for a source or a task.
type Summary = dict[str, Json]  # A `mean` and an `sd` for each figure.

_WRITING = ("looping", "in_language", "valid_utf8", "new_token_share", "characters_per_token")


def _check_figures(results: Json, role: str) -> Figures:
    figures = {f"{name}.cloze_accuracy": test[role]["accuracy"] for name, test in results["cloze"].items()}
    for name, task in results["tasks"].items():
        low, high = task[role]["interval"]
        figures |= {f"{name}.{key}": task[role][key] for key in ("accuracy", "normalised_accuracy")}
        figures[f"{name}.accuracy_margin"] = (high - low) / 2
    for name, writing in results["writing"].items():
        figures |= {f"{name}.{key}": writing[role][key] for key in (*_WRITING, "reference_characters_per_token")}
    return figures


def base_figures(results: Json) -> Figures:
    bits = {f"{name}.bits_per_byte": each["bits_per_byte"]["base"] for name, each in results["sources"].items()}
    return bits | _check_figures(results, "base")


def final_figures(results: Json) -> Figures:
    figures = {"new_tokens": results["new_tokens"]}
    for key in ("tokens", "flops", "seconds"):
        figures[f"training_{key}"] = sum(stage[key] for stage in results["stages"].values())
    for name, source in results["sources"].items():
        bits, final = source["bits_per_byte"], source["final_bits_per_byte"]
        figures[f"{name}.times_fewer_tokens"] = source["times_fewer_tokens"]
        figures |= {f"{name}.{at}_bits_per_byte": bits[at] for at in ("swap", "stage1") if bits[at] is not None}
        figures |= {f"{name}.bits_per_byte": final, f"{name}.bits_per_byte_change": final / bits["base"] - 1}
    figures |= _check_figures(results, "final")
    for name, test in results["cloze"].items():
        figures[f"{name}.cloze_gain"] = test["final"]["accuracy"] - test["base"]["accuracy"]
    return figures | results.get("measured", {})


def summarise(seeds: Sequence[Figures]) -> Summary:
    keys = dict.fromkeys(key for figures in seeds for key in figures)
    values = {key: [figures[key] for figures in seeds if key in figures] for key in keys}
    return {key: {"mean": fmean(each), "sd": stdev(each) if len(each) > 1 else None} for key, each in values.items()}


def compare(runs: Mapping[str, Sequence[Json]]) -> dict[str, Summary]:
    """A row for each name's runs, after one with the base's figures, as far as all runs agree on those."""
    bases = summarise([base_figures(results) for seeds in runs.values() for results in seeds])
    rows = {BASE_ROW: {key: each | {"sd": None} for key, each in bases.items() if not each["sd"]}}
    return rows | {name: summarise([final_figures(results) for results in seeds]) for name, seeds in runs.items()}
