"""report.html: one page that needs no other file, for a run or for a sweep."""

import base64
from collections.abc import Collection, Mapping
from pathlib import PurePath

import jinja2

from iptx_jax.report import charts
from iptx_jax.report.figures import Summary, compare
from iptx_jax.report.tokens import Groups
from iptx_jax.storage import Json

_COLOURS = ("#ffd9a8", "#b9dcff", "#c9efb8", "#f6c6e4", "#e0d4ff")
_HEADINGS = {
    "times_fewer_tokens": ("times fewer tokens", ".2f"),
    "swap_bits_per_byte": ("after the swap", ".3f"),
    "stage1_bits_per_byte": ("after stage 1", ".3f"),
    "bits_per_byte": ("bits per byte", ".3f"),
    "bits_per_byte_change": ("change", "+.1%"),
    "cloze_accuracy": ("cloze", ".0%"),
    "cloze_gain": ("cloze, over the base", "+.0%"),
    "accuracy": ("accuracy", ".1%"),
    "accuracy_margin": ("95% margin", ".1%"),
    "normalised_accuracy": ("by loss a character", ".1%"),
    "looping": ("looping", ".0%"),
    "in_language": ("in language", ".0%"),
    "valid_utf8": ("valid UTF-8", ".0%"),
    "new_token_share": ("new tokens", ".0%"),
    "characters_per_token": ("characters a token", ".2f"),
    "reference_characters_per_token": ("in real text", ".2f"),
    "new_tokens": ("new tokens", ",.0f"),
    "training_tokens": ("training tokens", ",.0f"),
    "training_flops": ("FLOPs", ".2e"),
    "training_seconds": ("seconds", ",.0f"),
}


def _cell(figure: Json | None, style: str) -> tuple[str, str]:
    if figure is None:
        return "", ""
    return format(figure["mean"], style), f"±{figure['sd']:{style.removeprefix('+')}}" if figure["sd"] else ""


def _table(rows: Mapping[str, Summary], keys: Collection[str]) -> Json:
    """Of those keys and rows that have anything to show."""
    columns = {
        key: _HEADINGS.get(key.rpartition(".")[2], (key.replace(".", ": ").replace("_", " "), ",.1f"))
        for key in keys
        if any(key in row for row in rows.values())
    }
    cells = {
        label: [_cell(row.get(key), style) for key, (_, style) in columns.items()]
        for label, row in rows.items()
        if row.keys() & columns.keys()
    }
    return {"headings": [heading for heading, _ in columns.values()], "keys": list(columns), "rows": cells}


def paint(groups: Groups) -> list[tuple[str, str]]:
    """Each stretch with its background, which has a stripe for each of its tokens."""
    painted, first = [], 0
    for text, count in groups:
        stripes = (f"{_COLOURS[(first + at) % len(_COLOURS)]} 0 {(at + 1) / count:.0%}" for at in range(count))
        painted.append((text, f"linear-gradient(90deg, {', '.join(stripes)})"))
        first += count
    return painted


def render_page(title: str, verdict: Json, runs: charts.Runs) -> bytes:
    rows, first_seeds = compare(runs), {arm: seeds[0] for arm, seeds in runs.items()}

    def gather(part: str) -> Json:
        return {name: each for results in first_seeds.values() for name, each in results.get(part, {}).items()}

    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = templates.get_template("page.html").render(
        title=title,
        verdict=verdict,
        runs=first_seeds,
        seeds=max(map(len, runs.values()), default=0),
        **{part: gather(part) for part in ("sources", "tasks", "writing", "measured")},
        table=lambda keys, name="": _table(rows, [f"{name}.{key}" if name else key for key in keys]),
        paint=paint,
        chart=runs and base64.b64encode(charts.draw(runs, "svg")).decode(),
    )
    return page.encode()


def render_run(results: Json) -> bytes:
    title = f"{PurePath(results['base_model']).name} with {results['new_tokens']:,} new tokens"
    return render_page(title, results["verdict"], {"this model": [results]})
