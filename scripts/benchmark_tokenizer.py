"""Compression, side effects and speed of `iptx extend`, on SmolLM2's tokenizer.

    python scripts/benchmark_tokenizer.py DATA [compression] [speed] [growth] [terms]

DATA holds corpus/LANGUAGE.jsonl.gz and parallel/LANGUAGE.txt, as docs/benchmarks.md describes.
Needs the `reference` extra, whose tokenizers 0.23 counts the tokens and is the trainer to compare with.
"""

import argparse
import gzip
import json
import random
import statistics
import sys
import sysconfig
import tempfile
import timeit
from collections import Counter
from pathlib import Path

from timing import iptx, run
from tokenizers import Tokenizer

from iptx_jax.corpus.sources import open_sources
from iptx_jax.hub import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M"
TARGETS = ("hi", "th", "vi")
NEW_TOKENS = 32768
RUST_TRAINER = """
import gzip, json, sys
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
base, merges, *files = sys.argv[1:]
tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = Tokenizer.from_file(base).pre_tokenizer
alphabet = pre_tokenizers.ByteLevel.alphabet()
trainer = trainers.BpeTrainer(vocab_size=256 + int(merges), initial_alphabet=alphabet, show_progress=False)
tokenizer.train_from_iterator((json.loads(line)["text"] for file in files for line in gzip.open(file)), trainer)
"""


def extend(out: Path, *flags: object) -> list[object]:
    return iptx("extend", "--model", MODEL, "--out", out, *flags)


def job(corpus: Path, split: str) -> list[object]:
    data = [f"--data={name}={corpus}/{name}.jsonl.gz" for name in TARGETS]
    return [*data, f"--keep=en={corpus}/en.jsonl.gz", "--new-tokens", NEW_TOKENS, "--split", split]


def load(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


def documents(path: Path) -> list[str]:
    return list(open_sources({"text": path})[0].documents())


def compression(data: Path, out: Path) -> None:
    texts = {name: documents(data / f"parallel/{name}.txt") for name in (*TARGETS, "en")}
    texts["python"] = documents(Path(sysconfig.get_path("stdlib")) / "*.py")
    base = load(model_folder(MODEL))
    before = {name: encode(base, lines) for name, lines in texts.items()}
    print("| split |", " | ".join(TARGETS), "| English lines changed | English tokens | Python tokens | unreachable |")
    for split in ("keep", "auto", "phrases"):
        run(extend(out, *job(data / "corpus", split)))
        tokenizer = load(out)
        after = {name: encode(tokenizer, lines) for name, lines in texts.items()}
        old, new = ({name: sum(map(len, ids)) for name, ids in each.items()} for each in (before, after))
        cells = [f"{old[name] / new[name]:.3f} ({new[name] / new['en']:.3f})" for name in TARGETS]
        changed = sum(a != b for a, b in zip(before["en"], after["en"], strict=True))
        tokens = json.loads((out / "expansion.json").read_bytes())["tokens"]
        dead = sum([each.id for each in tokenizer.model.tokenize(token["token"])] != [token["id"]] for token in tokens)
        cells += [f"{changed} of {len(before['en']):,}", *(f"{new[name] - old[name]:+}" for name in ("en", "python"))]
        print(f"| {split} |", " | ".join(cells), f"| {dead} of {len(tokens):,} |")


def speed(data: Path, out: Path) -> None:
    files = [data / f"corpus/{name}.jsonl.gz" for name in TARGETS]
    commands = {
        "Rust trainer": [
            sys.executable,
            "-c",
            RUST_TRAINER,
            model_folder(MODEL) / "tokenizer.json",
            NEW_TOKENS,
            *files,
        ],
        "--split keep": extend(out, *job(data / "corpus", "keep")),
        "--split auto": extend(out, *job(data / "corpus", "auto")),
    }
    run(commands["--split keep"])  # Fills Numba's cache.
    rounds = [{name: run(command)[0] for name, command in commands.items()} for _ in range(3)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in commands}
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.1f} s, {seconds / medians['Rust trainer']:.2f} of the trainer's time")


def _write_tenfold(corpus: Path, larger: Path) -> None:
    """Nine more copies with their letters shuffled, so that distinct words grow tenfold too: the worst case."""
    for name in (*TARGETS, "en"):
        texts = documents(corpus / f"{name}.jsonl.gz")
        letters = [each for each, _ in Counter("".join(texts[:500])).most_common(60) if each.isalpha()]
        with gzip.open(larger / f"{name}.jsonl.gz", "wt", compresslevel=1, encoding="utf-8") as file:
            for copy in range(10):
                cipher = list(range(0x2000))  # A list is the quickest table for str.translate.
                for old, new in zip(letters, random.Random(copy).sample(letters, len(letters)), strict=True):
                    cipher[ord(old)] = ord(new if copy else old)
                file.writelines(
                    json.dumps({"text": text.translate(cipher)}, ensure_ascii=False) + "\n" for text in texts
                )


def growth(data: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as larger:
        _write_tenfold(data / "corpus", Path(larger))
        for label, corpus, budget in (("1x", data / "corpus", 4), ("10x", Path(larger), 4), ("10x", Path(larger), 1)):
            seconds, gigabytes = run(extend(out, *job(corpus, "auto"), "--memory-gb", budget), watch_memory=True)
            print(f"{label} text, budget {budget} GB: {seconds:.1f} s, peak {gigabytes:.2f} GB")


def terms(data: Path, out: Path) -> None:
    lines = documents(data / "corpus/de.jsonl.gz")
    words = Counter(word for line in lines for word in line.split() if word.isalpha() and len(word) > 5)

    def report(label: str, folder: Path) -> None:
        loading = min(timeit.repeat(lambda: load(folder), number=1, repeat=3))
        fresh = [load(folder) for _ in range(3)]  # A used tokenizer has cached its words.
        encoding = min(timeit.repeat(lambda: encode(fresh.pop(), lines), number=1, repeat=3))
        print(
            f"{label}: {load(folder).get_vocab_size():,} tokens, loads in {loading:.3f} s, encodes in {encoding:.2f} s"
        )

    report("base", model_folder(MODEL))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as listed:
        for count in (2000, 20000):
            Path(listed.name).write_text("\n".join(word for word, _ in words.most_common(count)), encoding="utf-8")
            seconds, _ = run(extend(out, "--terms", listed.name))
            report(f"{count:,} terms, added in {seconds:.1f} s", out)


def main() -> None:
    parts = {part.__name__: part for part in (compression, speed, growth, terms)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            parts[name](arguments.data, Path(scratch) / "out")


if __name__ == "__main__":
    main()
