"""What should train, and when? The report trains the new rows and then everything.

    iptx sweep experiments/stages.py --workdir runs/stages --data hi=hi.jsonl --keep en=en.jsonl

Every arm has two stages with the same two mixtures, and spends the first arm's FLOPs on each.
"""

from pathlib import Path

from ml_collections import ConfigDict

from iptx_jax.config import read_config_file

STAGE_2_AS_STAGE_1 = {"stage2.trains": "new_rows", "stage2.learning_rate": lambda base: base.stage1.learning_rate}
STAGE_1_AS_STAGE_2 = {"stage1.trains": "all", "stage1.learning_rate": lambda base: base.stage2.learning_rate}
FAST_ROWS = {f"{stage}.new_row_rate": lambda base: base.stage1.learning_rate for stage in ("stage1", "stage2")}
LORA_RATE = {f"{stage}.learning_rate": lambda base: base.stage1.learning_rate / 3 for stage in ("stage1", "stage2")}

SEEDS = [0, 1, 2]
EQUAL_COMPUTE = True
ARMS = {
    "both_stages": {},
    "new_rows_only": STAGE_2_AS_STAGE_1,
    "all_rows_first": {"stage1.trains": "embeddings"},
    "lora": {"stage1.trains": "lora_body", "stage2.trains": "lora_body"} | LORA_RATE | FAST_ROWS,
    "everything": STAGE_1_AS_STAGE_2,
    "everything_fast_rows": STAGE_1_AS_STAGE_2 | FAST_ROWS,
    "no_new_tokens": STAGE_1_AS_STAGE_2 | {"tokenizer.new_tokens": lambda base: 0},
}


def get_config() -> ConfigDict:
    return read_config_file(Path(__file__).parent.parent / "configs/report.py")
