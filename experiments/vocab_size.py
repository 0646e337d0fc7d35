"""How many tokens should be added? Each size is trained, and then timed in llama.cpp at Q4_0.

    iptx sweep experiments/vocab_size.py --workdir runs/vocab_size --data hi=hi.jsonl --keep en=en.jsonl

The sizes are multiples of --new-tokens. Timing needs llama.cpp, as `iptx speed` does, and a local work folder.
"""

from pathlib import Path

from ml_collections import ConfigDict

import iptx_jax
from iptx_jax.config import read_config_file
from iptx_jax.settings import RunSettings

MULTIPLES = {"sixteenth": 1 / 16, "quarter": 1 / 4, "as_given": 1, "fourfold": 4}

SEEDS = [0, 1, 2]
ARMS = {
    name: {
        "tokenizer.new_tokens": lambda base, multiple=multiple: round(multiple * base.tokenizer.token_budget),
        "tokenizer.runtime": "llama.cpp",
    }
    for name, multiple in MULTIPLES.items()
}


def get_config() -> ConfigDict:
    return read_config_file(Path(__file__).parent.parent / "configs/report.py")


def measure(model: str, settings: RunSettings) -> dict[str, float]:
    texts = settings.data | settings.keep | settings.held_out
    speed = iptx_jax.speed(settings.model, model, texts, settings.columns)
    figures = {}
    for name, pair in speed["sources"].items():
        base, expanded = (pair[role]["reference_characters_per_second"] for role in ("base", "expanded"))
        figures[f"{name}.characters_per_second"] = expanded
        figures[f"{name}.percent_of_base_speed"] = 100 * expanded / base
    memory = speed["models"]["expanded"]
    return figures | {f"{part}_MB": memory[f"{part}_bytes"] / 1e6 for part in ("embedding_and_head", "file")}
