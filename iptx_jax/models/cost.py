"""FLOPs and working memory of a training step, and what accelerators offer."""

import math
import time
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp

from iptx_jax.models.decoder import Decoder, arrays
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import batch_shards
from iptx_jax.models.spec import LayerKind, Spec


@dataclass(frozen=True)
class Accelerator:
    kind: str  # As it appears in JAX's device_kind.
    platform: str
    flops: float  # Dense bfloat16, as the maker states it, for one JAX device.
    memory: float


ACCELERATORS = {
    "tpu-v4": Accelerator("TPU v4", "tpu", 275e12, 32e9),
    "tpu-v5e": Accelerator("TPU v5 lite", "tpu", 197e12, 16e9),
    "tpu-v5p": Accelerator("TPU v5", "tpu", 459e12, 95e9),
    "tpu-v6e": Accelerator("TPU v6 lite", "tpu", 918e12, 32e9),
    "a100": Accelerator("A100", "gpu", 312e12, 80e9),
    "h100": Accelerator("H100", "gpu", 989e12, 80e9),
    "h200": Accelerator("H200", "gpu", 989e12, 141e9),
}


@cache
def peak_flops(dtype: str) -> float:
    """Of all devices: the maker's figure, or for other hardware the rate of one large matrix product."""
    kind = jax.local_devices()[0].device_kind
    if known := next((each for each in ACCELERATORS.values() if each.kind in kind), None):
        return known.flops * jax.device_count()
    size = 2048 if jax.default_backend() == "cpu" else 8192
    with jax.set_mesh(None):
        matrix, seconds = jnp.ones((size, size), dtype), []
        for _ in range(3):
            started = time.perf_counter()
            jnp.matmul(matrix, matrix, preferred_element_type="float32").block_until_ready()
            seconds.append(time.perf_counter() - started)
    # A host's CPU devices share its cores.
    return 2 * size**3 / min(seconds) * (jax.process_count() if kind == "cpu" else jax.device_count())


def training_flops(model: Decoder, trained: set[str], seq_len: int) -> float:
    """For one token: what the mathematics needs, without rematerialisation or masked attention."""
    spec, head = model.spec, "embedding/" if model.spec.tied else "head/"
    if head + "lora/first" in trained:  # It is trained through the whole head's gradient.
        trained = trained | {head + "weight"}
    flops = 0.0
    for name, array in arrays(model).items():
        in_projection = name.startswith("layers/") and name.endswith(("kernel", "lora/first", "lora/second"))
        if in_projection or name in (head + "weight", head + "new"):
            share = spec.routing.active / spec.routing.experts if spec.routing and "/experts/" in name else 1
            flops += (6 if name in trained else 4) * math.prod(array.shape) * share
    reaches = [min(seq_len / 2, kind.window or seq_len) for kind in spec.layers if kind.mixer == "attention"]
    return flops + 12 * sum(reaches) * spec.heads * spec.head_width


def _layer_footprint(spec: Spec, kind: LayerKind, layout: Layout, seq_len: int) -> tuple[float, float]:
    """Numbers on one device while a layer's gradient is taken: for each token, and for its gathered weights."""
    tensor, expert = layout.mesh.shape["tensor"], layout.mesh.shape["expert"]
    channels = (spec.heads + spec.kv_heads) * spec.head_width if kind.mixer == "attention" else 2 * spec.width
    activations, weights = 6 * spec.width + 3 * channels / tensor, 2 * channels * spec.width / tensor
    if kind.mixer == "attention" and layout.compute.kernels == "plain":
        activations += 2 * spec.heads * seq_len / tensor
    if spec.routing and kind.feed_forward == "experts":
        # There is room for every token of the expert axis to choose this device's experts.
        activations += expert * spec.routing.active * (4 * spec.width + 6 * spec.routing.hidden_width / tensor)
        weights += 3 * spec.routing.experts / expert * spec.width * spec.routing.hidden_width / tensor
    else:
        activations += 6 * spec.hidden_width / tensor
        weights += 3 * spec.width * spec.hidden_width / tensor
    return activations, weights


def working_memory(model: Decoder, trained: set[str], layout: Layout, batch_size: int, seq_len: int) -> int:
    """An estimate of the bytes on one device beyond weights, gradients and moments."""
    spec, size = model.spec, jnp.dtype(layout.compute.dtype).itemsize
    tokens = layout.micro_batches(batch_size, seq_len)[1] // batch_shards(layout.mesh) * seq_len
    activations, weights = zip(*(_layer_footprint(spec, kind, layout, seq_len) for kind in spec.layers), strict=True)
    saved = len(spec.layers) * spec.width + max(activations) if layout.compute.remat else sum(activations)
    body_trains = any(name.startswith("layers") and name.endswith("kernel") for name in trained)
    layers = tokens * saved * size + max(weights) * (size + 4 * body_trains)
    table_gradients = sum(
        math.prod(array.shape)
        for name, array in arrays(model).items()
        if name in trained and name.startswith(("embedding", "head"))
    )
    tables = len(model.token_tables) * model.embedding.size * spec.width * size + table_gradients * (4 + size)
    return int(layers + tables + min(tokens, layout.loss_chunk) * model.embedding.size * (8 + size))
