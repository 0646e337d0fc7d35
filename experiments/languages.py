"""How many tokens each language saves, by the size of the vocabulary and the split rule.

    python experiments/languages.py DATA --out runs/compression

DATA holds corpus/LANGUAGE.jsonl.gz to learn from and parallel/LANGUAGE.txt to count on. English is kept, and the
other languages share the new tokens. It writes results.csv and results.png.
"""

import argparse
import csv
import itertools
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import iptx_jax
from iptx_jax.corpus.sources import open_sources
from iptx_jax.hub import model_folder
from iptx_jax.report.charts import chart_style, panels
from iptx_jax.tokenizer.folder import Tokenizer

SPLITS = ("keep", "auto", "phrases")
KEPT = "en"


def measure(data: Path, model: str, sizes: list[int], alone: bool) -> list[dict]:
    corpora = {path.name.partition(".")[0]: path for path in sorted(data.glob("corpus/*.jsonl*"))}
    sources = open_sources({name: data / f"parallel/{name}.txt" for name in {*corpora, KEPT}})
    sentences = {source.name: list(source.documents()) for source in sources}

    def count(folder: Path, languages: list[str]) -> dict[str, int]:
        tokenizer = Tokenizer(folder)
        return {name: sum(map(len, tokenizer.encode(sentences[name]))) for name in languages}

    before, rows = count(model_folder(model), list(corpora)), []
    groups = [[name] for name in corpora] if alone else [list(corpora)]
    for group, split, size in itertools.product(groups, SPLITS, sizes):
        targets = {name: corpora[name] for name in group if name != KEPT or alone}
        keep = {} if KEPT in targets else {KEPT: corpora[KEPT]}
        with tempfile.TemporaryDirectory() as out:
            chosen = iptx_jax.extend(model, out, targets, keep, new_tokens=size, split=split).split
            after = count(Path(out), group)
        for name in group:
            ratios = {"times_fewer_tokens": before[name] / after[name], "over_english": after[name] / before[KEPT]}
            facts = {"language": name, "new_tokens": size, "split": split, "rule": chosen, "tokens": after[name]}
            rows.append(facts | {key: round(ratio, 3) for key, ratio in ratios.items()})
    return sorted(rows, key=lambda row: row["language"])


def plot(rows: list[dict], path: Path) -> None:
    languages = list(dict.fromkeys(row["language"] for row in rows))
    with chart_style():
        figure = Figure(figsize=(9.6, 0.6 + 2 * -(-len(languages) // 4)), layout="constrained")
        for axes, name in zip(panels(figure, len(languages), 4), languages, strict=True):
            for split, style in zip(SPLITS, ("s-", ".-", ".--"), strict=True):
                found = [row for row in rows if (row["language"], row["split"]) == (name, split)]
                sizes = [row["new_tokens"] for row in found]
                axes.plot(sizes, [row["times_fewer_tokens"] for row in found], style, label=split, markersize=5)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(EngFormatter(places=0, sep=""))
            axes.set(title=name, xticks=sizes, ylim=(0.9, max(2, axes.get_ylim()[1])))
        figure.supxlabel("new tokens", size=10)
        figure.supylabel("times fewer tokens", size=10)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/compression"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--new-tokens", type=int, nargs="+", default=[4096, 8192, 16384, 32768, 65536])
    parser.add_argument("--alone", action="store_true", help="give each language all the new tokens")
    arguments = parser.parse_args()
    rows = measure(arguments.data, arguments.model, sorted(arguments.new_tokens), arguments.alone)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (arguments.out / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    plot(rows, arguments.out / "results.png")


if __name__ == "__main__":
    try:
        main()
    except iptx_jax.UserError as error:
        raise SystemExit(str(error)) from error
