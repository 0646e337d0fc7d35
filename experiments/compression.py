"""How much each split rule saves in each language, when that language gets all the new tokens.

    python experiments/compression.py DATA

DATA holds corpus/LANGUAGE.jsonl.gz to learn from and parallel/LANGUAGE.txt to count on. It prints the
table in docs/benchmarks.md: times fewer tokens than the base, and in brackets tokens relative to English.
"""

import argparse
import tempfile
from pathlib import Path

import iptx_jax
from iptx_jax.corpus.sources import open_sources
from iptx_jax.hub import model_folder
from iptx_jax.tokenizer.folder import Tokenizer

SPLITS = ("keep", "auto", "phrases")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--new-tokens", type=int, default=8192)
    arguments = parser.parse_args()
    corpora = {path.name.partition(".")[0]: path for path in sorted(arguments.data.glob("corpus/*.jsonl.gz"))}
    base = model_folder(arguments.model)

    def count(folder: Path, language: str) -> int:
        (source,) = open_sources({language: arguments.data / f"parallel/{language}.txt"})
        return sum(map(len, Tokenizer(folder).encode(list(source.documents()))))

    english = count(base, "en")
    print("| language | base |", " | ".join(SPLITS), "| auto chose |\n|---|" + "--:|" * (len(SPLITS) + 1) + "---|")
    for language, corpus in corpora.items():
        before, cells, chosen = count(base, language), [], {}
        keep = {} if language == "en" else {"en": corpora["en"]}
        for split in SPLITS:
            with tempfile.TemporaryDirectory() as out:
                settings = {"new_tokens": arguments.new_tokens, "split": split}
                chosen[split] = iptx_jax.extend(base, out, {language: corpus}, keep, **settings).split
                after = count(Path(out), language)
            cells.append(f"{before / after:.2f} ({after / english:.2f})")
        print(f"| {language} | ({before / english:.2f}) |", " | ".join(cells), f"| {chosen['auto']} |", flush=True)


if __name__ == "__main__":
    main()
