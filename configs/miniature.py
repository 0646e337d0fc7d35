"""Pre-trains the miniature that the experiments screen on: LFM2-shaped, with 3.2M parameters and 4,096 tokens.

    iptx run --config configs/miniature.py --workdir runs/miniature --data en=en.jsonl

It starts from a tokenizer of single bytes, so its merges are learned as an extension of that.
"""

from pathlib import Path

from ml_collections import ConfigDict

from iptx_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = str(Path(__file__).with_suffix(""))
    config.random_start = True
    config.tokenizer.new_tokens = 4096 - 257
    config.tokenizer.split = "keep"
    config.init.input = "random"
    config.init.calibrate = False
    config.stage1.steps = 0
    config.stage2.trains = "all"
    config.stage2.row_updates = "adamw"
    config.stage2.soft_targets = False
    config.stage2.tokens = 4e6
    config.stage2.learning_rate = config.stage2.new_row_rate = 3e-3
    config.stage2.warmup = 0.1
    config.stage2.weight_decay = 0.1
    config.stage2.adam_b2 = 0.95
    config.batch_size = 8
    config.checkpoint_every = 500
    config.checks.cloze_items = 0
    return config
