"""Which runtimes reproduce a tokenizer exactly."""

from pathlib import Path

from iptx_jax.storage import read_optional_json
from iptx_jax.tokenizer import llama_cpp
from iptx_jax.tokenizer.vocabulary import Vocabulary


def transformers_obstacle(folder: Path) -> str | None:
    """Why the model would be run with the base's split rule, even if its files had another."""
    if read_optional_json(folder / "config.json").get("model_type") == "qwen2":
        return "transformers applies its own rule to qwen2 models, whatever their files say"
    return None


def runtime_obstacles(folder: Path, base: Vocabulary, extended: Vocabulary) -> dict[str, str | None]:
    inputs = " and ".join(llama_cpp.differences(extended))
    return {
        "transformers": None if extended.cuts_like(base) else transformers_obstacle(folder),
        "llama.cpp": llama_cpp.obstacle(extended) or (f"it differs on {inputs}" if inputs else None),
    }
