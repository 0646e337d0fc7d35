"""The shape of a decoder, and how it is to be computed."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerKind:
    mixer: str = "attention"  # Or "convolution".
    feed_forward: str = "swiglu"  # Or "gelu", or "experts".
    window: int | None = None  # How far back attention reaches.


@dataclass(frozen=True)
class Rope:
    base: float
    # Llama 3 stretches long wavelengths by `factor`, keeps short ones, and blends those between.
    factor: float = 1.0
    stretched_from: float = 1.0
    kept_up_to: float = 0.0


@dataclass(frozen=True)
class Routing:
    experts: int
    active: int
    hidden_width: int
    biased: bool
    normalised: bool
    scale: float


@dataclass(frozen=True)
class Spec:
    rows: int
    width: int
    hidden_width: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    layers: tuple[LayerKind, ...]
    tied: bool
    norm_epsilon: float
    rope: Rope | None  # None means learned positions.
    layer_norm: bool = False  # Otherwise RMS norm.
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    taps: int = 0
    convolution_bias: bool = False
    routing: Routing | None = None

    @property
    def groups(self) -> list[list[int]]:
        """Runs of like layers. Each run is stacked and compiled once."""
        return [list(run) for _, run in itertools.groupby(range(len(self.layers)), self.layers.__getitem__)]


@dataclass(frozen=True)
class Compute:
    dtype: str = "float32"
    remat: bool = False
    unroll: bool = False  # Slower to compile, but a CPU then copies no activations in and out of a loop.
    kernels: str = "plain"  # Or "tpu", or "gpu".
