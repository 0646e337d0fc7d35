"""Resolves the hardware settings for a platform and a model."""

import ctypes
from dataclasses import dataclass
from importlib.util import find_spec
from platform import libc_ver
from typing import Any

import jax

from iptx_jax.console import say
from iptx_jax.errors import UserError
from iptx_jax.models.sharding import batch_shards, make_mesh
from iptx_jax.models.spec import Compute, Spec
from iptx_jax.settings import Hardware

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From malloc.h.


@dataclass(frozen=True)
class Layout:
    mesh: Any
    compute: Compute
    micro_batch_tokens: int  # On one device.
    loss_chunk: int

    def micro_batches(self, rows: int, length: int) -> tuple[int, int]:
        """How many micro-batches hold `rows` rows, and the rows of each, which every device shares."""
        shards = batch_shards(self.mesh)
        rows_a_shard = -(-rows // shards)
        count = -(-rows_a_shard // max(1, self.micro_batch_tokens // length))
        return count, -(-rows_a_shard // count) * shards


def _reuse_freed_memory() -> None:
    """XLA's CPU runtime takes gigabytes of scratch from malloc at every step, and glibc returns them after it.

    Faulting those pages in again costs a quarter of the step. glibc keeps them if asked, but only for the main
    thread, which is where XLA allocates when it does not dispatch asynchronously.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() == "cpu" and libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Hands back what `_reuse_freed_memory` keeps, before a phase with other needs piles its own on top."""
    if libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def choose_layout(hardware: Hardware, spec: Spec, mesh: Any = None, platform: str | None = None) -> Layout:
    """For this process's devices, unless a mesh and a platform stand in for others."""
    _reuse_freed_memory()
    mesh, platform = mesh or make_mesh(hardware.mesh), platform or jax.default_backend()
    cpu = platform == "cpu"
    divided = [("tensor", "key and value heads", spec.kv_heads), ("tensor", "hidden units", spec.hidden_width)]
    divided += [("tensor", "channels", spec.width)]
    if spec.routing:
        divided += [
            ("expert", "experts", spec.routing.experts),
            ("tensor", "units an expert", spec.routing.hidden_width),
        ]
    for axis, what, count in divided:
        if count % mesh.shape[axis]:
            raise UserError(f"mesh.{axis} is {mesh.shape[axis]}, but the model has {count} {what}; choose a divisor")
    remat = not cpu if hardware.remat is None else hardware.remat
    kernels = "plain" if cpu or hardware.kernels == "plain" else platform
    if kernels == "gpu" and jax.default_backend() == "gpu" and not find_spec("tokamax"):
        say("Using plain kernels. For flash attention and grouped products, install the `gpu` extra.")
        kernels = "plain"
    compute = Compute(
        dtype=("float32" if cpu else "bfloat16") if hardware.compute_dtype == "auto" else hardware.compute_dtype,
        remat=remat,
        unroll=cpu and not remat,
        kernels=kernels,
    )
    return Layout(
        mesh,
        compute,
        hardware.micro_batch_tokens or (1024 if cpu else 16384),
        hardware.loss_chunk or (1024 if cpu else 2048),
    )
