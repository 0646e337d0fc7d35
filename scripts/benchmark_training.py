"""Times both training stages and scoring beside transformers with PEFT, each in a process of its own.

    python scripts/benchmark_training.py                                   # SmolLM2-135M, batch 4 by 256
    python scripts/benchmark_training.py --seq-len 1024 --steps 1          # peak memory
    python scripts/benchmark_training.py --model lfm2-moe                  # random weights
    python scripts/benchmark_training.py --model llama-1b --batch-size 16 --seq-len 2048   # on a GPU

Both sides use float32 on a CPU, and bfloat16 with float32 masters on a GPU. Needs the `reference` extra.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from iptx_jax.hub import model_folder

NEW_ROWS = 8192
THEIR_MICRO_BATCH_TOKENS = 8192  # They hold several copies of the full logits, at 4.5 GB each for llama-1b.
_LFM2 = {
    "vocab_size": 65536,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "layer_types": ["conv", "conv", "full_attention"] * 4,
}
RANDOM_MODELS = {
    "lfm2": _LFM2 | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False},
    "lfm2-moe": _LFM2
    | {
        "model_type": "lfm2_moe",
        "num_dense_layers": 2,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
    },
    "llama-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
}


def tokens_per_second(step: Callable[[], object], arguments: argparse.Namespace) -> float:
    step()  # Compiles and warms up.
    seconds = []
    for _ in range(arguments.steps):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    return arguments.batch_size * arguments.seq_len / statistics.median(seconds)


def random_ids(rows: int, arguments: argparse.Namespace) -> np.ndarray:
    return np.random.default_rng(0).integers(rows + NEW_ROWS, size=(arguments.batch_size, arguments.seq_len))


def time_ours(folder: Path, task: str, arguments: argparse.Namespace) -> dict[str, float]:
    import jax

    from iptx_jax.adapt.batches import Batch, distribute
    from iptx_jax.adapt.rows import add_rows
    from iptx_jax.adapt.step import Trainer
    from iptx_jax.evaluate.likelihood import batch_scores
    from iptx_jax.models.cost import peak_flops, training_flops
    from iptx_jax.models.families import read_config
    from iptx_jax.models.layout import choose_layout
    from iptx_jax.models.loading import Checkpoint, random_model
    from iptx_jax.settings import PLAIN_STAGE, RunSettings, Stage

    settings, (_, spec) = RunSettings(), read_config(folder)
    layout, ids = choose_layout(settings, spec), random_ids(spec.rows, arguments).astype(np.int32)
    whole = Batch(ids, np.tile(np.arange(ids.shape[1], dtype=np.int32), (len(ids), 1)), np.roll(ids, -1, 1))
    with jax.set_mesh(layout.mesh):
        random = arguments.model in RANDOM_MODELS
        model = random_model(spec, layout.mesh, 0) if random else Checkpoint(folder).load(layout.mesh)
        model = add_rows(model, spec.rows, {spec.rows + new: [new, new + 1] for new in range(NEW_ROWS)})
        shape = (*layout.micro_batches(*ids.shape), ids.shape[1])
        batch = distribute(lambda rows: Batch(*(field[rows] for field in whole)), shape, layout)
        if task == "scoring":
            return {
                "speed": tokens_per_second(
                    lambda scored=model: np.asarray(batch_scores(scored, batch, layout)), arguments
                )
            }
        stage = Stage({"stage1": "new_rows", "stage2": "all"}[task], 1e-4, 1, **PLAIN_STAGE)  # As the other side's.
        trainer = Trainer(model, stage, 100, layout)
        flops = training_flops(model, trainer.trained_names, arguments.seq_len)
        state = trainer.start(trainer.pick_trained(model))
        del model

        def step() -> None:
            nonlocal state
            state, _ = jax.block_until_ready(trainer.step(state, trainer.frozen, batch))

        speed = tokens_per_second(step, arguments)
        return {"speed": speed, "mfu": speed * flops / peak_flops(layout.compute.dtype)}


def time_transformers(folder: Path, task: str, arguments: argparse.Namespace) -> dict[str, float]:
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config, gpu = AutoConfig.from_pretrained(folder), torch.cuda.is_available()
    rows, device = config.vocab_size, "cuda" if gpu else "cpu"
    if arguments.model in RANDOM_MODELS:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.resize_token_embeddings(rows + NEW_ROWS, mean_resizing=False)
    if task == "stage1":
        model = peft.get_peft_model(model, peft.TrainableTokensConfig(token_indices=list(range(rows, rows + NEW_ROWS))))
    model.to(device).train(task != "scoring")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    ids = torch.tensor(random_ids(rows, arguments), device=device)
    micro_batches = ids.split(max(1, THEIR_MICRO_BATCH_TOKENS // arguments.seq_len))

    def step() -> float:
        for part in micro_batches:
            with torch.autocast(device, torch.bfloat16, enabled=gpu), torch.set_grad_enabled(task != "scoring"):
                loss = model(part, labels=part, use_cache=False).loss / len(micro_batches)
            if task != "scoring":
                loss.backward()
        if task != "scoring":
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimiser.step()
            optimiser.zero_grad()
        return loss.item()

    return {"speed": tokens_per_second(step, arguments)}


def measure(side: str, task: str, arguments: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.model in RANDOM_MODELS:
            (folder / "config.json").write_text(json.dumps(RANDOM_MODELS[arguments.model]))
        else:
            folder = model_folder(arguments.model, weights=True)
        figures = (time_ours if side == "ours" else time_transformers)(folder, task, arguments)
    return figures | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help=f"or one of {list(RANDOM_MODELS)}")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", default=["stage1", "stage2", "scoring"])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure, arguments)))
        return
    print("| task | ours, tokens/s | transformers | ratio | our MFU | ours, peak host GB | transformers | ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for task in arguments.tasks:
        ours, theirs = (
            json.loads(subprocess.check_output([sys.executable, *sys.argv, "--measure", side, task]))
            for side in ("ours", "transformers")
        )
        print(
            f"| {task} | {ours['speed']:,.0f} | {theirs['speed']:,.0f} | {ours['speed'] / theirs['speed']:.2f} "
            f"| {format(ours['mfu'], '.0%') if 'mfu' in ours else ''} "
            f"| {ours['peak_gb']:.1f} | {theirs['peak_gb']:.1f} | {ours['peak_gb'] / theirs['peak_gb']:.2f} |"
        )


if __name__ == "__main__":
    main()
