"""Does it matter how the new rows start? The report takes the mean of a token's old pieces.

iptx sweep experiments/init.py --workdir runs/init --data hi=hi.jsonl --keep en=en.jsonl
"""

from pathlib import Path

from ml_collections import ConfigDict

from iptx_jax.config import read_config_file
from iptx_jax.settings import INITIALISERS

SEEDS = [0, 1, 2]
ARMS = {name: {"init.input": name} for name in INITIALISERS}


def get_config() -> ConfigDict:
    return read_config_file(Path(__file__).parent.parent / "configs/report.py")
