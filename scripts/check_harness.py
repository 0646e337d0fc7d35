"""Scores a model on task files with `iptx eval` and with lm-evaluation-harness, and prints both.

    python scripts/check_harness.py runs/hindi/model arc_easy.jsonl xcopa_th.jsonl

It needs the `reference` extra.
"""

import argparse
import json
from pathlib import Path

import datasets
import lm_eval

import iptx_jax
from iptx_jax.corpus.tasks import Item, read_task
from iptx_jax.settings import Checks

METRICS = {"accuracy": "acc", "normalised_accuracy": "acc_norm"}


def harness_task(name: str, items: list[Item]) -> dict:
    rows = datasets.Dataset.from_list([item._asdict() for item in items])
    return {
        "task": name,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=rows),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": items[0].separator,
        "metric_list": [{"metric": x, "aggregation": "mean", "higher_is_better": True} for x in METRICS.values()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--max-items", type=int, default=Checks.task_items)
    arguments = parser.parse_args()
    paths, limit = {path.stem: path for path in arguments.tasks}, arguments.max_items
    (ours,) = iptx_jax.score([arguments.model], tasks=paths, max_items=limit).values()
    theirs = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": arguments.model, "dtype": "float32"},
        [harness_task(name, read_task(path, limit)) for name, path in paths.items()],
        device="cpu",
        batch_size=16,
        bootstrap_iters=0,
    )["results"]
    scores = {
        name: {
            "iptx": {key: ours["tasks"][name][key] for key in METRICS},
            "harness": {key: theirs[name][f"{metric},none"] for key, metric in METRICS.items()},
        }
        for name in paths
    }
    for name, pair in scores.items():
        print(name, json.dumps(pair))


if __name__ == "__main__":
    main()
