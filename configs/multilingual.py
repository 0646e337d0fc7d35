"""The real job: new languages for SmolLM2-135M, from your own text.

    iptx run --config configs/multilingual.py --workdir runs/multilingual \\
        --data hi=hi.jsonl --data th=th.jsonl --data vi=vi.jsonl --keep en=en.jsonl

This length suits a laptop. With an accelerator, raise it a hundredfold:
    --config.stage2.tokens=4e7 --config.batch_size=32 --config.seq_len=1024
"""

from ml_collections import ConfigDict

from iptx_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M"
    config.tokenizer.new_tokens = 8192
    config.stage2.tokens = 370e3
    return config
