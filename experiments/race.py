"""Times the default recipe against half an hour of the published one, with the same tokenizer.

    python experiments/race.py DATA hi:200e3 vi:200e3 hi:200e3:0 --out runs/race

A heat is LANGUAGE:TOKENS, or LANGUAGE:TOKENS:NEW_TOKENS. Each is a whole command, timed in a fresh folder, so keep
the machine idle. What has finished is not done again. DATA is the folder that docs/benchmarks.md describes.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from recovery import REPORT_RATE, REPORT_SHARES

import iptx_jax
from iptx_jax.report.charts import chart_style, panels
from iptx_jax.storage import Json, read_json, write_json

REPORT = Path(__file__).parent.parent / "configs/report.py"
REPORT_TOKENS = 900e3  # Half an hour at the speeds in docs/benchmarks.md.
REPORT_KEYS: Json = {f"stage{at}.tokens": share * REPORT_TOKENS for at, share in enumerate(REPORT_SHARES, start=1)}
REPORT_KEYS |= {"stage2.learning_rate": REPORT_RATE, "curve_points": 3}
UNCHECKED = {"checks.samples": 0, "checks.cloze_items": 0, "checkpoint_every": 1000}
HELD_OUT_BYTES, NEWS_BYTES = 24_000, 60_000


class Race:
    def __init__(self, data: Path, out: Path, model: str, report_flags: list[str]) -> None:
        self._data, self._out, self._model, self._report_flags = data, out, model, report_flags

    def _run(self, folder: Path, language: str, keys: Json, *flags: str) -> float:
        """In minutes."""
        corpus, started = self._data / "corpus", time.perf_counter()
        flags += (f"--data={language}={corpus}/{language}.jsonl.gz", f"--keep=en={corpus}/en.jsonl.gz")
        settings = [f"--config.{key}={value}" for key, value in (UNCHECKED | keys).items()]
        command = [sys.executable, "-m", "iptx_jax", "run", f"--workdir={folder}", f"--model={self._model}"]
        subprocess.run([*command, *settings, *flags], check=True)
        return (time.perf_counter() - started) / 60

    def _bits(self, folder: Path, texts: dict[str, Path], size: int) -> list[float]:
        (scores,) = iptx_jax.score([folder / "model"], texts, max_bytes=size).values()
        return [round(source["bits_per_byte"], 4) for source in scores["sources"].values()]

    def _row(self, folder: Path, language: str, recipe: str, held_out: list[float], minutes: float | None) -> Json:
        results, news = read_json(folder / "results.json"), self._data / "parallel"
        on_news = self._bits(folder, {name: news / f"{name}.txt" for name in (language, "en")}, NEWS_BYTES)
        return {
            "language": language,
            "recipe": recipe,
            "tokens": results["curve"][-1]["tokens"],
            "minutes": minutes and round(minutes, 2),
            **dict(zip(("held_out", "held_out_english", "news", "news_english"), held_out + on_news, strict=True)),
        }

    def report(self, language: str) -> Json:
        folder = self._out / f"report-{language}"
        if not (folder / "results.json").exists():
            keys = REPORT_KEYS | {"tokenizer.new_tokens": 2048, "tokenizer.split": "auto", "tokenizer.guard": 0.02}
            self._run(folder, language, keys, f"--config={REPORT}", *self._report_flags)
        if not (kept := folder / "race.json").exists():
            sources = read_json(folder / "results.json")["sources"].values()
            held_out = [round(source["final_bits_per_byte"], 4) for source in sources]
            write_json(kept, self._row(folder, language, "published", held_out, None))
        return read_json(kept)

    def heat(self, language: str, tokens: str, new_tokens: str = "2048") -> Json:
        folder = self._out / f"default-{language}-{tokens}-{new_tokens}"
        if not (kept := folder / "race.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            # Scoring is not preparation, so the timed command does little of it.
            keys = {"stage2.tokens": tokens, "tokenizer.new_tokens": new_tokens, "eval_bytes": 1000, "curve_points": 0}
            minutes = self._run(folder, language, keys)
            (stored,) = folder.glob("steps/held-out-*/texts.json")
            texts = {name: folder / f"{name}.jsonl" for name in (language, "en")}
            for name, documents in read_json(stored)["evaluation"].items():
                texts[name].write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
            recipe = "default" if int(new_tokens) else "no new tokens"
            write_json(kept, self._row(folder, language, recipe, self._bits(folder, texts, HELD_OUT_BYTES), minutes))
        return read_json(kept)


def plot(rows: list[Json], out: Path) -> None:
    """The default's rate falls to zero as it ends, so each of its points is a run of its own."""
    languages = list(dict.fromkeys(row["language"] for row in rows))
    with chart_style():
        figure, lines = Figure(figsize=(9.6, 3.4), layout="constrained"), {}
        for axes, name in zip(panels(figure, len(languages)), languages, strict=True):
            report = read_json(out / f"report-{name}/results.json")
            curve = [(point["tokens"], point["bits_per_byte"][name]) for point in report["curve"]]
            (lines["published recipe"],) = axes.plot(*zip(*curve, strict=True), "C1.-")
            for recipe, style in {"default": "C0o-", "no new tokens": "C2s"}.items():
                if found := [row for row in rows if (row["language"], row["recipe"]) == (name, recipe)]:
                    points = sorted((row["tokens"], row["held_out"]) for row in found)
                    (lines[recipe],) = axes.plot(*zip(*points, strict=True), style)
            base = report["sources"][name]["bits_per_byte"]["base"]
            lines["base model"] = axes.axhline(base, color="grey", linestyle="--", linewidth=1)
            axes.set(title=name, xlabel="training tokens", ylabel="held-out bits per byte")
            axes.set_ylim(0.96 * axes.dataLim.ymin, 1.2 * base)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(out / "results.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("heats", nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.epilog = "Any other flag goes to the published recipe's runs."
    arguments, report_flags = parser.parse_known_args()
    race = Race(arguments.data, arguments.out, arguments.model, report_flags)
    heats = [heat.split(":") for heat in arguments.heats]
    rows = [race.heat(*heat) for heat in heats]
    rows += map(race.report, dict.fromkeys(language for language, *_ in heats))
    with (arguments.out / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: row["language"]))
    plot(rows, arguments.out)


if __name__ == "__main__":
    main()
