"""`iptx plan`: memory, FLOPs and time of a run, from a config.json and a mesh alone."""

import math
from dataclasses import astuple
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh

from iptx_jax.adapt import lora
from iptx_jax.adapt.optimiser import training_mask
from iptx_jax.adapt.rows import add_rows
from iptx_jax.config import Config, resolve
from iptx_jax.corpus.term_lists import read_terms
from iptx_jax.errors import UserError
from iptx_jax.hub import model_folder
from iptx_jax.models.cost import ACCELERATORS, training_flops, working_memory
from iptx_jax.models.decoder import Decoder, arrays, with_arrays
from iptx_jax.models.families import read_config
from iptx_jax.models.layout import Layout, choose_layout
from iptx_jax.models.loading import abstract_model
from iptx_jax.models.sharding import AXES, sharding_of
from iptx_jax.models.spec import Spec
from iptx_jax.settings import RunSettings, Stage, check_range
from iptx_jax.storage import Json, read_json

_ROWS_A_TERM = 4


class Cost(NamedTuple):
    flops_a_token: float
    tokens: int | None  # A length in passes depends on the text, which a plan does not read.
    flops: float | None


@cache
def _grown_model(spec: Spec, stored: str, added: int, prune: bool) -> Decoder:
    base = abstract_model(spec)
    base = with_arrays(base, {name: each.update(dtype=stored) for name, each in arrays(base, nnx.Param).items()})
    first = spec.rows - added if prune else spec.rows
    pieces = {first + index: [0] for index in range(added)}
    return jax.eval_shape(lambda model: add_rows(model, spec.rows, pieces), base)


def _unplaced_models(settings: RunSettings) -> dict[str, Decoder]:
    if not settings.model:
        raise UserError("no model to plan for; give --model NAME or a folder with a config.json")
    folder = model_folder(settings.model)
    (_, spec), config = read_config(folder), read_json(folder / "config.json")
    stored = "float32" if settings.random_start else config.get("dtype") or config.get("torch_dtype") or "float32"
    terms = read_terms(settings.tokenizer.terms) if settings.tokenizer.terms else []
    added = max(settings.tokenizer.token_budget, _ROWS_A_TERM * len(terms))
    model = _grown_model(spec, stored, added, settings.tokenizer.prune)
    return {
        name: jax.eval_shape(partial(lora.attach, trains=stage.trains, rank=stage.lora_rank, seed=0), model)
        for name, stage in settings.stages.items()
    }


def stage_models(settings: RunSettings, mesh: Any) -> dict[str, Decoder]:
    """The model that each stage starts from, as shapes, types and shardings only."""

    def place(name: str, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding_of(name, array.shape, mesh))

    return {
        stage: with_arrays(model, {name: place(name, array) for name, array in arrays(model).items()})
        for stage, model in _unplaced_models(settings).items()
    }


def _trained(model: Decoder, stage: Stage) -> set[str]:
    return {key for key, on in training_mask(model, stage.trains).items() if on}


def _cost(model: Decoder, stage: Stage, settings: RunSettings) -> Cost:
    if not (trained := _trained(model, stage)):
        return Cost(0, 0, 0)
    flops = training_flops(model, trained, settings.seq_len)
    if stage.unit == "passes":
        return Cost(flops, None, None)
    tokens = stage.count_steps(settings.batch_tokens, pass_tokens=0) * settings.batch_tokens
    return Cost(flops, tokens, flops * tokens)


def stage_costs(settings: RunSettings) -> dict[str, Cost]:
    models = _unplaced_models(settings)
    return {name: _cost(models[name], stage, settings) for name, stage in settings.stages.items()}


def _bytes_on_a_device(array: jax.ShapeDtypeStruct, dtype: Any = None) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * jnp.dtype(dtype or array.dtype).itemsize


def _plan_stage(model: Decoder, name: str, settings: RunSettings, layout: Layout, flops_per_second: float) -> Json:
    stage, batch_tokens = settings.stages[name], settings.batch_tokens
    trained, cost = _trained(model, stage), _cost(model, stage, settings)
    masters = sum(_bytes_on_a_device(array, "float32") for key, array in arrays(model).items() if key in trained)
    micro_batches, _ = layout.micro_batches(settings.batch_size, settings.seq_len)
    memory = {
        "weights": masters * (2 if stage.validate_every else 1)
        + sum(_bytes_on_a_device(array) for key, array in arrays(model).items() if key not in trained),
        "optimiser": 2 * masters,
        "gradients": masters * min(2, micro_batches),
        "activations": working_memory(model, trained, layout, settings.batch_size, settings.seq_len),
    }
    return {
        "trained_parameters": sum(math.prod(arrays(model)[key].shape) for key in trained),
        "bytes_per_device": memory | {"total": sum(memory.values())},
        "micro_batches": micro_batches,
        "steps": cost.tokens and cost.tokens // batch_tokens,
        "tokens": cost.tokens,
        "flops": cost.flops,
        "seconds_per_step": cost.flops_a_token * batch_tokens / flops_per_second,
        "hours": cost.flops and cost.flops / flops_per_second / 3600,
    }


def plan(config: Config, accelerator: str = "tpu-v5p", devices: int | None = None, mfu: float = 0.35) -> Json:
    """Needs neither weights, text nor the devices. It assumes that every token asked for is added."""
    settings = resolve(config)
    if (chip := ACCELERATORS.get(accelerator.lower())) is None:
        raise UserError(f"unknown accelerator '{accelerator}'; choose one of {', '.join(ACCELERATORS)}")
    check_range("mfu", mfu, 0.001, 1)
    devices = abs(math.prod(astuple(settings.mesh))) if devices is None else devices
    mesh = AbstractMesh(settings.mesh.sizes(devices), AXES)
    models = stage_models(settings, mesh)
    layout = choose_layout(settings, models["stage1"].spec, mesh, chip.platform)
    stages = {
        name: _plan_stage(model, name, settings, layout, chip.flops * devices * mfu) for name, model in models.items()
    }
    stages = {name: stage for name, stage in stages.items() if stage["steps"] != 0}
    weights = arrays(models["stage1"], nnx.Param)
    return {
        "accelerator": accelerator,
        "devices": devices,
        "mesh": dict(mesh.shape),
        "mfu": mfu,
        "parameters": sum(math.prod(array.shape) for name, array in weights.items() if "/lora/" not in name),
        "device_memory": chip.memory,
        "fits": all(stage["bytes_per_device"]["total"] <= chip.memory for stage in stages.values()),
        "stages": stages,
    }
