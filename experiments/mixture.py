"""What should stage 2 train on? The report balances its languages, and found that mostly English fails.

    iptx sweep experiments/mixture.py --workdir runs/mixture --data hi=hi.jsonl --keep en=en.jsonl

The arms differ only in stage 2, so stage 1 trains once for each seed.
"""

from pathlib import Path

from ml_collections import ConfigDict

from iptx_jax.config import read_config_file

SEEDS = [0, 1, 2]
ARMS = {
    "balanced": {},
    "english_only": {"stage2.keep_share": 1},
    "target_only": {"stage2.keep_share": 0},
}


def get_config() -> ConfigDict:
    return read_config_file(Path(__file__).parent.parent / "configs/report.py")
