"""The charts of a run or a sweep."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from iptx_jax.report.figures import BASE_ROW, Summary, compare
from iptx_jax.storage import Json

type Runs = Mapping[str, Sequence[Json]]  # Each arm's results, a seed at a time.

_COLUMNS = 3
_HEADROOM = 1.7  # A bad start may be many times the final score, and would flatten the rest.
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",  # The browser draws the text, and has fonts for every script.
    "svg.hashsalt": "iptx",
}


@contextmanager
def chart_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def panels(figure: Any, count: int, columns: int = _COLUMNS, **options: Any) -> list[Any]:
    columns = min(columns, count)
    grid = list(figure.subplots(-(-count // columns), columns, squeeze=False, **options).flat)
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def _draw_curves(figure: Any, runs: Runs, sources: Sequence[str]) -> None:
    """Arms spend different amounts on a token, so they are compared by FLOPs."""
    spent, lines = "flops" if len(runs) > 1 else "tokens", {}
    for axes, name in zip(panels(figure, len(sources)), sources, strict=True):
        found = [(at, arm, each) for at, arm in enumerate(runs) for each in runs[arm] if name in each["sources"]]
        for at, arm, results in found:
            points = [(point[spent], point["bits_per_byte"][name]) for point in results["curve"]]
            (lines[arm],) = axes.plot(*zip(*points, strict=True), f"C{at % 10}.-", linewidth=1.2, alpha=0.85)
        base = found[0][2]["sources"][name]["bits_per_byte"]["base"]
        low, high = axes.get_ylim()
        ceiling = _HEADROOM * max(each["sources"][name]["final_bits_per_byte"] for *_, each in found)
        if base < ceiling:
            lines[BASE_ROW] = axes.axhline(base, color="grey", linestyle="--", linewidth=1)
            low, high = axes.get_ylim()
        if high > ceiling:
            low = 0.97 * axes.dataLim.ymin
        axes.set(ylim=(min(low, 0.99 * base), min(max(high, 1.01 * min(base, high)), ceiling)))
        axes.set(title=f"{name} (base: {base:.3f})", ylabel="bits per byte")
        axes.set_xlabel("training " + {"flops": "FLOPs", "tokens": "tokens"}[spent])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=min(len(lines), 4), frameon=False)


def _draw_outcomes(figure: Any, rows: Mapping[str, Summary], keys: Sequence[str]) -> None:
    arms = [arm for arm in rows if arm != BASE_ROW]
    for axes, key in zip(panels(figure, len(keys), sharey=True), keys, strict=True):
        for at, arm in enumerate(arms):
            if found := rows[arm].get(key):
                axes.errorbar(found["mean"], at, xerr=found["sd"], fmt=f"C{at % 10}o", capsize=3)
        axes.set_yticks(range(len(arms)), arms)
        axes.locator_params("x", nbins=5)
        axes.set(title=key.replace(".", ": ").replace("_", " "), ylim=(len(arms) - 0.5, -0.5))


def draw(runs: Runs, kind: str) -> bytes:
    """Recovery curves, a line a seed; and for a sweep, where each arm ended. `kind` is svg or png."""
    everything = [results for seeds in runs.values() for results in seeds]
    sources = list(dict.fromkeys(name for results in everything for name in results["sources"]))
    keys = [f"{name}.bits_per_byte" for name in sources]
    keys += [f"{name}.accuracy" for results in everything for name in results["tasks"]]
    keys += [key for results in everything for key in results.get("measured", {})]
    keys = list(dict.fromkeys(keys))
    heights = [0.5 + 2.7 * -(-len(sources) // _COLUMNS)]
    heights += [(0.7 + 0.24 * len(runs)) * -(-len(keys) // _COLUMNS)] if len(runs) > 1 else []
    with chart_style():
        figure, out = Figure(figsize=(9.6, sum(heights)), layout="constrained"), io.BytesIO()
        curves, *outcomes = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
        _draw_curves(curves, runs, sources)
        for part in outcomes:
            _draw_outcomes(part, compare(runs), keys)
        figure.savefig(out, format=kind, dpi=110, metadata={"Date": None})
    return out.getvalue()
