"""A sweep's one table, as JSON and CSV, with its chart and its page."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from iptx_jax.report import charts
from iptx_jax.report.figures import BASE_ROW, compare, final_figures
from iptx_jax.report.pages import render_page
from iptx_jax.report.verdict import judge_sweep
from iptx_jax.storage import AnyPath, Json, write_bytes, write_json
from iptx_jax.sweeps.arms import Job
from iptx_jax.sweeps.outcomes import Outcome

FORMAT_VERSION = 1
FILES = ("results.json", "results.csv", "results.png", "report.html")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str):
        return "'" + value if value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r") else value
    return value if value is None else f"{value:.6g}"


def _as_csv(table: Json) -> bytes:
    rows = {arm: (each["status"], each["finished_seeds"], each["figures"]) for arm, each in table["arms"].items()}
    keys = list(dict.fromkeys(key for *_, figures in rows.values() for key in figures))
    lines = [["arm", "status", "seeds", *(key + suffix for key in keys for suffix in ("", "_sd"))]]
    for arm, (status, seeds, figures) in (rows | {BASE_ROW: ("", None, table["base"])}).items():
        lines.append([arm, status, seeds, *(figures.get(key, {}).get(x) for key in keys for x in ("mean", "sd"))])
    csv.writer(out := io.StringIO(), lineterminator="\n").writerows(map(_cell, line) for line in lines)
    return out.getvalue().encode()


def _describe(job: Job, outcome: Outcome) -> Json:
    figures = outcome.results and final_figures(outcome.results)
    facts = {"seed": job.seed, "folder": job.folder, "status": outcome.status}
    return facts | {"error": outcome.error, "figures": figures}


def _status(seeds: Sequence[Json]) -> str:
    found = {seed["status"] for seed in seeds}
    return "failed" if "failed" in found else "partly done" if len(found) > 1 else found.pop()


def tabulate(name: str, outcomes: Sequence[tuple[Job, Outcome]]) -> tuple[Json, charts.Runs]:
    arms = {job.arm: [pair for pair in outcomes if pair[0].arm == job.arm] for job, _ in outcomes}
    runs = {arm: found for arm, each in arms.items() if (found := [x.results for _, x in each if x.results])}
    rows, verdict = compare(runs), judge_sweep(runs)
    failures = dict.fromkeys(f"{job.arm} failed: {outcome.error}." for job, outcome in outcomes if outcome.error)
    waiting = sum(outcome.status == "not run" for _, outcome in outcomes)
    verdict["findings"] += [*failures, *[f"{waiting} of {len(outcomes)} jobs have not run."] * bool(waiting)]
    table: Json = {"format_version": FORMAT_VERSION, "sweep": name, "verdict": verdict, "base": rows[BASE_ROW]}
    table["arms"] = {}
    for arm, pairs in arms.items():
        seeds = [_describe(*pair) for pair in pairs]
        summary = {"status": _status(seeds), "finished_seeds": len(runs.get(arm, [])), "figures": rows.get(arm, {})}
        table["arms"][arm] = summary | {"seeds": seeds}
    return table, runs


def write_table(root: AnyPath, table: Json, runs: Mapping[str, Sequence[Json]]) -> None:
    write_bytes(root / "results.csv", _as_csv(table))
    write_bytes(root / "report.html", render_page(f"Sweep: {table['sweep']}", table["verdict"], runs))
    if runs:
        write_bytes(root / "results.png", charts.draw(runs, "png"))
    else:
        (root / "results.png").unlink(missing_ok=True)
    write_json(root / "results.json", table)
