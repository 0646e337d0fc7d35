"""How much sooner than the published recipe does the default recover, and what does each of its parts add?

    iptx sweep experiments/recovery.py --workdir runs/recovery --data hi=hi.jsonl --keep en=en.jsonl

The arms share a tokenizer. All but `default_shorter` read as many tokens as the default, which takes about as long.
"""

from pathlib import Path

from ml_collections import ConfigDict

from iptx_jax import default_config
from iptx_jax.config import read_config_file
from iptx_jax.settings import RunSettings

REPORT_SHARES = (0.6, 0.4)  # Of the tokens, by stage, as published.
REPORT_RATE = 1.5e-4  # Stage 2's: the best of three; see docs/recovery.md.


def in_both_stages(key: str, value: object) -> dict[str, object]:
    return {f"{stage}.{key}": value for stage in ("stage1", "stage2")}


def all_tokens(base: RunSettings) -> float:
    return sum(stage.tokens or 0 for stage in base.stages.values())


def lengths(first: float, second: float) -> dict[str, object]:
    """Each stage's share of the default's tokens."""
    return {
        "stage1.tokens": lambda base: first * all_tokens(base),
        "stage2.tokens": lambda base: second * all_tokens(base),
    }


def report_arm() -> dict[str, object]:
    report = read_config_file(Path(__file__).parent.parent / "configs/report.py")
    method = {f"{part}.{key}": value for part in ("init", "stage1", "stage2") for key, value in report[part].items()}
    return {
        **{key: value for key, value in method.items() if not key.endswith(("steps", "passes"))},
        **lengths(*REPORT_SHARES),
        "stage2.learning_rate": REPORT_RATE,
    }


SEEDS = [0, 1, 2]
ARMS = {
    "default": {},
    "report": report_arm(),
    "default_shorter": lengths(0, 0.4),
    "two_stages": lengths(0.2, 0.8),
    "no_calibration": {"init.calibrate": False},
    "no_shared_updates": in_both_stages("row_updates", "adamw"),
    "no_soft_targets": in_both_stages("soft_targets", False),
    "no_new_tokens": {"tokenizer.new_tokens": lambda base: 0, "stage2.tokens": all_tokens},
}


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M"
    return config
