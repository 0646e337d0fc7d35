"""The published recipe (Liquid AI, arXiv 2607.15232), unimproved, at a size for one machine.

    iptx run --config configs/report.py --workdir runs/report --data hi=hi.jsonl --keep en=en.jsonl

It is the baseline for comparisons, so it sets the whole method itself and ignores later changes of default.
Each value is marked: published (the abstract and blog post), second-hand (others' notes on the paper), or ours.
"""

from ml_collections import ConfigDict

from iptx_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M"  # Ours.
    config.tokenizer.split = "keep"  # Second-hand: their regex still cuts at combining marks.
    config.tokenizer.guard = 1e9  # No guard is published.

    config.init.input = "pieces"  # Published: the mean of a token's old pieces.
    config.init.calibrate = False

    config.stage1.trains = "new_rows"  # Published.
    config.stage1.tokens = 300e3  # Ours, in the published ratio of 600 to 400.
    config.stage1.learning_rate = 3e-3  # Ours. Second-hand: higher than stage 2's.
    config.stage1.keep_share = 0.1  # Ours. Second-hand: it leans towards the under-served languages.

    config.stage2.trains = "all"  # Published.
    config.stage2.tokens = 200e3
    config.stage2.learning_rate = 5e-5  # Ours.
    config.stage2.keep_share = 0.25  # Ours. Published: a balanced mixture.

    for stage in (config.stage1, config.stage2):
        stage.warmup = 0.1  # Ours. Second-hand: each stage has its own warm-up, then a constant rate.
        stage.decay = "none"
        stage.new_row_rate = None  # One rate for all that trains.
        stage.row_updates = "adamw"
        stage.soft_targets = False
    return config
