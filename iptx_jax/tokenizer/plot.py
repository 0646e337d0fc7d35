"""The picture of tokens saved against tokens added."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from iptx_jax.tokenizer.advice import Advice, CurvePoint


def plot_curve(curve: Sequence[CurvePoint], advice: Advice, path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    sizes = [point.new_tokens for point in curve]
    for name in curve[0].times_fewer_tokens if curve else []:
        ratios = [point.times_fewer_tokens[name] for point in curve]
        label = f"{name} (up to {ratios[-1]:.2f}× fewer)".replace("$", r"\$")
        axes.plot(sizes, [1 - 1 / ratio for ratio in ratios], marker="o", markersize=4, label=label)
    if advice.new_tokens:
        axes.axvline(advice.new_tokens, color="grey", linestyle="--", label="recommended")
    axes.set_xscale("log", base=2)
    axes.minorticks_off()
    ticked = [point for point in curve if point.new_tokens.bit_count() == 1] or curve
    labels = [f"{point.new_tokens:,}" + (f"\n{point.megabytes:.3g} MB" if point.megabytes else "") for point in ticked]
    axes.set_xticks([point.new_tokens for point in ticked], labels, fontsize=8)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    verdict = f"Add {advice.new_tokens:,} tokens" if advice.new_tokens else "Expansion is not worth it"
    axes.set(title=verdict, xlabel="Tokens added, and the memory of their rows at 16 bits", ylabel="Tokens saved")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if curve:
        figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=120)
