"""Times every command, with its peak memory, at a usual size and at ten times that.

    python scripts/benchmark_growth.py DATA MINIATURE [JOB ...]

DATA is the folder that docs/benchmarks.md describes, and MINIATURE the model from configs/miniature.py.
Needs the `reference` extra, and llama.cpp for `speed`.
"""

import argparse
import json
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from timing import iptx, run

from iptx_jax.corpus.passages import in_batches
from iptx_jax.corpus.sources import open_sources
from iptx_jax.hub import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M"
UNCHECKED = ["--config.checks.samples=0", "--config.checks.cloze_items=0"]

type Job = tuple[str, list[object]]  # What its size is, and its arguments.


class Jobs:
    """Each public method gives a job at a scale, for the command that its name begins with."""

    def __init__(self, data: Path, miniature: Path, scratch: Path) -> None:
        self._data, self._miniature, self._scratch = data, miniature, scratch

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _russian(self, megabytes: int, document_characters: int = 1) -> str:
        """Each further copy has its letters shuffled, so that the distinct words grow with the text."""
        documents = list(open_sources({"ru": self._data / "corpus/ru.jsonl.gz"})[0].documents())
        letters, texts, size = [chr(point) for point in range(0x430, 0x450)], [], 0
        while size < megabytes * 1e6:
            shuffled = str.maketrans(dict(zip(letters, random.Random(size).sample(letters, 32), strict=True)))
            for text in documents:
                if size < megabytes * 1e6:
                    size += len(text.encode())
                    texts.append(text.translate(shuffled))
        with (path := self._new_folder() / "ru.jsonl").open("w", encoding="utf-8") as file:
            for batch in in_batches(texts, document_characters):
                print(json.dumps({"text": "\n".join(batch)}, ensure_ascii=False), file=file)
        return f"--data=ru={path}"

    def _learning(self, scale: int) -> Job:
        return f"{10 * scale} MB", ["--model", MODEL, self._russian(10 * scale), "--out", self._new_folder()]

    profile = extend = _learning

    def run(self, scale: int) -> Job:
        flags = ["--model", self._miniature, self._russian(10 * scale), "--new-tokens", 1024]
        length = f"--config.stage2.steps={50 * scale}"
        return f"{10 * scale} MB, {50 * scale} steps", [*flags, length, "--workdir", self._new_folder()]

    def run_on_books(self, scale: int) -> Job:
        flags = ["--model", self._miniature, self._russian(10 * scale, 1_200_000 * scale), "--new-tokens", 1024]
        return f"5 documents of {2 * scale} MB", [*flags, "--config.stage2.steps=2", "--workdir", self._new_folder()]

    def sweep(self, scale: int) -> Job:
        arms = {f"arm{index}": {"stage2.keep_share": index / 100} for index in range(2 * scale)}
        (file := self._new_folder() / "arms.py").write_text(f"ARMS = {arms}")
        flags = ["--model", self._miniature, self._russian(1), "--new-tokens", 256, "--config.stage2.steps=2"]
        return f"{len(arms)} arms", [file, *flags, *UNCHECKED, "--workdir", self._new_folder()]

    def eval(self, scale: int) -> Job:
        text = [f"--data=en={self._data}/corpus/en.jsonl.gz", "--max-bytes", 200_000 * scale]
        return f"{0.2 * scale:g} MB", [self._miniature, *text]

    def generate(self, scale: int) -> Job:
        return f"{50 * scale} tokens", [MODEL, "--prompt", "The history of the city", "--max-tokens", 50 * scale]

    def export(self, scale: int) -> Job:
        import torch
        import transformers

        folder = shutil.copytree(
            model_folder(MODEL), self._new_folder() / "base", ignore=lambda *_: ["model.safetensors"]
        )
        config = transformers.AutoConfig.from_pretrained(folder)
        config.num_hidden_layers = 30 * scale + 8 * (scale - 1)  # The table weighs as much as eight layers.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        return f"{model.num_parameters() / 1e6:,.0f}M weights", [folder, "--gguf", self._new_folder() / "model.gguf"]

    def speed(self, scale: int) -> Job:
        text = [f"--data=en={self._data}/parallel/en.txt", "--tokens", 100 * scale]
        return f"{100 * scale:,} tokens", [MODEL, MODEL, *text]

    def plan(self, scale: int) -> Job:
        config = Path(__file__).parent.parent / "configs/lfm2_8b_a1b.py"
        return f"{256 * scale:,} devices", ["--config", config, "--devices", 256 * scale]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("miniature", type=Path)
    parser.add_argument("jobs", nargs="*", default=[name for name in vars(Jobs) if not name.startswith("_")])
    arguments = parser.parse_args()
    print("| Command | Usual | Seconds | GB | Tenfold | Seconds | GB |\n|---|---|--:|--:|---|--:|--:|")
    print(f"| `--help` | | {min(run(iptx('--help'))[0] for _ in range(3)):.2f} | | | | |")
    for name in arguments.jobs:
        command, cells = name.partition("_")[0], []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as scratch:
                job: Callable[[int], Job] = getattr(Jobs(arguments.data, arguments.miniature, Path(scratch)), name)
                size, flags = job(scale)
                seconds, gigabytes = run(iptx(command, *flags), watch_memory=True)
            cells += [size, f"{seconds:.1f}", f"{gigabytes:.2f}"]
        print(f"| `{command}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
