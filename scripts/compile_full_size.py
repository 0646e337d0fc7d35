"""Checks a config at its full size without the hardware: nothing is allocated and nothing runs.

    python scripts/compile_full_size.py configs/lfm2_8b_a1b.py --devices 256

Each stage's step is lowered for TPU and for an H100, with their kernels, and compiled for simulated CPU devices.
The CPU compiler has neither those kernels nor bfloat16 arithmetic, so that step uses the plain ones in float32,
and its memory is printed beside the plan's estimate for the same settings. CUDA needs tokamax.
"""

import argparse
import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import iptx_jax
from iptx_jax.adapt.batches import Batch
from iptx_jax.adapt.step import Guide, Trainer
from iptx_jax.adapt.teacher import Lesson, count_draws
from iptx_jax.config import read_config_file, resolve
from iptx_jax.models.layout import choose_layout
from iptx_jax.models.sharding import BATCH, make_mesh
from iptx_jax.planning import stage_models
from iptx_jax.settings import RunSettings

KERNEL_CALLS = {"tpu": "tpu_custom_call", "cuda": "@mosaic_gpu_v2"}


@contextmanager
def stand_in_gpu(capability: str, cores: int = 132) -> Iterator[None]:
    """Kernels are chosen and tiled for the card that JAX reports."""
    import tokamax

    card = mock.Mock(platform="gpu", device_kind="NVIDIA", compute_capability=capability, core_count=cores)
    with mock.patch.object(backend, "get_default_device", lambda: card), tokamax.config.cross_compile(True):
        yield


def trace_step(settings: RunSettings, stage: str, platform: str) -> Any:
    mesh = make_mesh(settings.mesh)
    model = stage_models(settings, mesh)[stage]
    layout = choose_layout(settings, model.spec, mesh, platform)
    shape = (*layout.micro_batches(settings.batch_size, settings.seq_len), settings.seq_len)
    field = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, P(None, BATCH)))
    lesson = Lesson(field, field.update(shape=(*shape, count_draws(settings.batch_tokens))))
    taught = settings.stages[stage].soft_targets
    with jax.set_mesh(mesh):
        trainer = Trainer(model, settings.stages[stage], 1000, layout, Guide(None, np.ones(1) if taught else None))
        batch = Batch(field, field, field)
        return trainer.step.trace(trainer.abstract_state, trainer.frozen, batch, lesson if taught else None)


def lower(settings: RunSettings, stage: str, platform: str) -> None:
    with stand_in_gpu("9.0") if platform == "cuda" else nullcontext():
        traced = trace_step(settings, stage, platform.replace("cuda", "gpu"))
        program = traced.lower(lowering_platforms=(platform,)).as_text()
    print(f"{stage} lowers for {platform} with {program.count(KERNEL_CALLS[platform])} kernel calls")


def compile_for_cpu(settings: RunSettings, stage: str) -> None:
    settings = dataclasses.replace(settings, kernels="plain", compute_dtype="float32")
    started = time.perf_counter()
    memory = trace_step(settings, stage, "tpu").lower().compile().memory_analysis()
    plan = iptx_jax.plan(dataclasses.asdict(settings), devices=jax.device_count())
    print(
        f"{stage} compiles for {jax.device_count()} devices in {time.perf_counter() - started:.0f} s: "
        f"{(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9:.2f} GB a device, "
        f"planned {plan['stages'][stage]['bytes_per_device']['total'] / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--devices", type=int, default=256)
    parser.add_argument("--platforms", nargs="+", default=["tpu", "cuda", "cpu"], choices=["tpu", "cuda", "cpu"])
    parser.add_argument("--stages", nargs="+", default=["stage1", "stage2"], choices=["stage1", "stage2"])
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    settings = resolve(read_config_file(arguments.config))
    for stage in arguments.stages:
        for platform in arguments.platforms:
            if platform == "cpu":
                compile_for_cpu(settings, stage)
            else:
                lower(settings, stage, platform)


if __name__ == "__main__":
    main()
