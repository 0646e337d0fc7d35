"""The README.md of an expanded model: its base, what was added, the results, and how to run it."""

import json
import re
from pathlib import Path

from iptx_jax.storage import Json
from iptx_jax.tokenizer import expansion

FILE_NAME = "README.md"

_TRANSFORMERS = """```python
from transformers import pipeline

print(pipeline("text-generation", "PATH/TO/THIS/FOLDER")({prompt}, max_new_tokens=50))
```"""
_LLAMA_CPP = """```sh
iptx export PATH/TO/THIS/FOLDER --gguf model.gguf
llama-quantize model.gguf model-q4.gguf Q4_0
llama-server -m model-q4.gguf
```

Do not use llama.cpp's own converter. It guesses the split rule, and can guess wrongly without saying so."""


def _as_text(text: str) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", text)


def _results_table(results: Json) -> str:
    rows = ["| Text | Times fewer tokens | Bits per byte: base | This model |", "|---|--:|--:|--:|"]
    for name, source in results["sources"].items():
        base, last = source["bits_per_byte"]["base"], source["final_bits_per_byte"]
        label = _as_text(name) + (" (kept)" if source["kept"] else "")
        rows.append(f"| {label} | {source['times_fewer_tokens']:.2f} | {base:.3f} | {last:.3f} |")
    return "\n".join(rows)


def render_card(results: Json, chats: bool) -> str:
    local = Path(results["base_model"]).expanduser().is_dir()  # Its path is nobody else's business.
    base = Path(results["base_model"]).expanduser().resolve().name if local else results["base_model"]
    front = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [tokenizer-expansion]"]
    front += [] if local else [f"base_model: {json.dumps(base)}"]
    stages = [f"{stage['tokens']:,} tokens (`{stage['trains']}`)" for stage in results["stages"].values()]
    prompt = '[{"role": "user", "content": "Hello"}]' if chats else '"Hello"'
    usage = {"transformers": _TRANSFORMERS.format(prompt=prompt), "llama.cpp": _LLAMA_CPP}
    parts = [
        "\n".join(["---", *front, "---"]),
        f"# {_as_text(base)} with a larger tokenizer",
        f"Made with iptx_jax from {_as_text(base)}, whose licence and limits still apply.",
        "## What was added",
        f"{results['new_tokens']:,} tokens, which take the vocabulary from {results['base_size']:,} to "
        f"{results['size']:,}. `{expansion.FILE_NAME}` lists them. The split rule is `{results['split']}`: "
        f"{results['split_reason']}.",
        f"It was trained on {', then on '.join(stages)}." if stages else "It was not trained after the swap.",
        "## Results",
        "On held-out text. Lower bits per byte is better, and compares across tokenizers.",
        _results_table(results),
        *map(_as_text, results["notes"]),
    ]
    for runtime, obstacle in results["runtimes"].items():
        parts += [
            f"## In {runtime}",
            f"It does not tokenise as it was trained: {obstacle}." if obstacle else usage[runtime],
        ]
    return "\n\n".join(parts) + "\n"


def read_card(folder: Path) -> str | None:
    path = folder / FILE_NAME
    return path.read_text(encoding="utf-8") if path.exists() and (folder / expansion.FILE_NAME).exists() else None
