"""The report at full size: LFM2-8B-A1B from 65K to 128K tokens, then 600B and 400B tokens of training.

    iptx plan --config configs/lfm2_8b_a1b.py --accelerator tpu-v5p --devices 256
    iptx run --config configs/lfm2_8b_a1b.py --model LiquidAI/LFM2-8B-A1B --distributed \\
        --workdir gs://BUCKET/run --data hi=tfds:c4/multilingual@hi ... --keep en=tfds:c4/multilingual@en

It has been planned and compiled for 256 simulated devices, and never trained. Each value is marked:
published (the abstract and blog post of arXiv 2607.15232), second-hand (others' notes on the paper), or ours.
"""

from pathlib import Path

from ml_collections import ConfigDict

from iptx_jax.config import read_config_file

_HERE = Path(__file__).parent


def get_config() -> ConfigDict:
    config = read_config_file(str(_HERE / "report.py"))  # The method, with its own marks.
    # Only the shape, second-hand from copies of the model's config, so that planning needs no download.
    config.model = str(_HERE / "lfm2_8b_a1b")
    config.tokenizer.new_tokens = 128_000 - 65_536  # Published as "128K"; the exact figure is ours.
    config.stage1.tokens = 600e9  # Published.
    config.stage2.tokens = 400e9  # Published.

    # Everything below is ours.
    config.tokenizer.memory_gb = 64
    config.stage1.learning_rate = 1e-3
    config.stage2.learning_rate = 1e-4
    config.stage2.weight_decay = 0.1
    for stage in (config.stage1, config.stage2):
        stage.warmup = 0.01
        stage.adam_b2 = 0.95
    config.batch_size = 1024
    config.seq_len = 4096
    config.checkpoint_every = 1000
    config.eval_bytes = 2_000_000
    return config
