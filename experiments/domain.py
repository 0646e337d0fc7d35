"""Are a domain's terms worth tokens of their own, or is plain fine-tuning the better tool?

    iptx profile --model MODEL --data k8s=kubernetes.jsonl --keep en=en.jsonl --out runs/profile
    iptx sweep experiments/domain.py --workdir runs/domain --model MODEL --terms runs/profile/terms.txt \\
        --data k8s=kubernetes.jsonl --keep en=en.jsonl --task arc_easy.jsonl

Each arm is one stage at the first arm's FLOPs, and sits the same cloze test of the terms. Without --terms, tokens
are learned from the text, and plain fine-tuning has no cloze score.
"""

from pathlib import Path

from ml_collections import ConfigDict

from iptx_jax.config import read_config_file

ONE_STAGE = {"stage2.steps": lambda base: 0, "stage1.keep_share": lambda base: base.stage2.keep_share}

SEEDS = [0, 1, 2]
EQUAL_COMPUTE = True
ARMS = {
    "new_rows": ONE_STAGE,
    "lora": {
        **ONE_STAGE,
        "stage1.trains": "lora_body",
        "stage1.learning_rate": lambda base: base.stage1.learning_rate / 3,
        "stage1.new_row_rate": lambda base: base.stage1.learning_rate,
    },
    "fine_tuning": {
        **ONE_STAGE,
        "stage1.trains": "all",
        "stage1.learning_rate": lambda base: base.stage2.learning_rate,
        "tokenizer.new_tokens": lambda base: 0,
        "tokenizer.terms": lambda base: None,
        "checks.cloze_terms": lambda base: base.checks.cloze_terms or base.tokenizer.terms,
    },
}


def get_config() -> ConfigDict:
    return read_config_file(Path(__file__).parent.parent / "configs/report.py")
