"""The device mesh, and one rule for laying any array over it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from iptx_jax.settings import MeshShape

AXES = ("data", "fsdp", "expert", "tensor")
BATCH = ("data", "fsdp", "expert")  # Outside the experts themselves, the expert axis is more FSDP.

_SPLIT_OUTPUTS = ("query", "key", "value", "gate", "up", "input_gate", "output_gate", "signal")
_SPLIT_INPUTS = ("output", "down")


def _slice_of(device: Any) -> int:
    return getattr(device, "slice_index", 0)


def make_mesh(shape: MeshShape) -> Mesh:
    sizes, kinds = shape.sizes(jax.device_count()), (AxisType.Auto,) * len(AXES)
    devices = sorted(jax.devices(), key=lambda device: (_slice_of(device), device.id))
    if _slice_of(devices[0]) == _slice_of(devices[-1]):
        return jax.make_mesh(sizes, AXES, axis_types=kinds)
    # JAX lays out one slice only, and each GPU node is a slice. In this order the outer axes cross them.
    return Mesh(np.reshape(devices, sizes), AXES, axis_types=kinds)


def batch_shards(mesh: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in BATCH)


def partition(name: str, shape: tuple[int, ...], mesh: Any) -> P:
    """Experts and hidden units go on their own axes; FSDP takes the largest axis left that it divides."""
    *modules, leaf = name.split("/")
    axes: list[Any] = [None] * len(shape)
    first = 1 if modules[0] == "layers" else 0  # Stacked layers are scanned over, so they stay whole.
    if len(shape) - first < 2:
        return P()
    fsdp: tuple[str, ...] = ("fsdp", "expert")
    if "experts" in modules:
        axes[first], fsdp = "expert", ("fsdp",)
    if leaf == "kernel" and modules[-1] in _SPLIT_OUTPUTS + _SPLIT_INPUTS:
        axes[-1 if modules[-1] in _SPLIT_OUTPUTS else -2] = "tensor"
    elif first == 0:
        fsdp = (*fsdp, "tensor")
    while fsdp:
        ways = math.prod(mesh.shape[axis] for axis in fsdp)
        if free := [index for index in range(first, len(shape)) if not axes[index] and shape[index] % ways == 0]:
            axes[max(free, key=shape.__getitem__)] = fsdp
            break
        fsdp = fsdp[:-1]
    return P(*axes)


def sharding_of(name: str, shape: tuple[int, ...], mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, partition(name, shape, mesh))


def constrain(x: jax.Array, *axes: Any) -> jax.Array:
    return x if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(x, P(*axes))


def constrain_by_rule(name: str, x: jax.Array) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.empty else constrain(x, *partition(name, x.shape, mesh))


def on_each_device(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Runs `function` on each device's own shards, for kernels and loops that XLA cannot partition."""
    mesh: Any = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = Mesh([[[jax.local_devices()[:1]]]], AXES)
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
