"""Give a pre-trained language model a better tokenizer, in place."""

import importlib
from typing import Any

# Loaded on first use, so that the tokenizer half never pays for importing JAX.
_HOMES = {
    "UserError": "errors",
    "default_config": "config",
    "demo_config": "config",
    "export_gguf": "export.gguf_file",
    "extend": "tokenizer.extend",
    "generate": "evaluate.generate",
    "join_hosts": "hosts",
    "list_sweep": "sweeps.listing",
    "plan": "planning",
    "profile": "tokenizer.profile",
    "run": "pipeline",
    "score": "evaluate.score",
    "speed": "evaluate.speed",
    "sweep": "sweeps.running",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
