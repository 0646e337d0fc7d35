"""The small parts: projections, norms, dense feed-forwards and the gated short convolution."""

import jax
import jax.numpy as jnp
from flax import nnx

from iptx_jax.models.kernels.plain import project
from iptx_jax.models.sharding import BATCH, constrain
from iptx_jax.models.spec import Spec

INITIAL_SCALE = 0.02


class Buffer(nnx.Variable):
    """State that is never trained."""


def random_weights(rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    return nnx.Param(INITIAL_SCALE * rngs.normal(shape))


class LowRank(nnx.Module):
    """A LoRA update of a matrix, `first @ second`, which starts at zero."""

    def __init__(self, shape: tuple[int, ...], rank: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Param(rngs.normal((*shape[:-1], rank)) * min(shape[-2:]) ** -0.5)
        self.second = nnx.Param(jnp.zeros((*shape[:-2], rank, shape[-1])))

    def added_to(self, matrix: jax.Array) -> jax.Array:
        return matrix + self.first[...] @ self.second[...]


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, rngs: nnx.Rngs) -> None:
        self.kernel = random_weights(rngs, inputs, outputs)
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.lora: LowRank | None = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.kernel[...])
        if self.lora is not None:
            y += x @ self.lora.first[...].astype(x.dtype) @ self.lora.second[...].astype(x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class Norm(nnx.Module):
    def __init__(self, spec: Spec, width: int) -> None:
        self.epsilon = spec.norm_epsilon
        self.weight = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width)) if spec.layer_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon) * self.weight[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def _split_units(x_BLF: jax.Array) -> jax.Array:
    return constrain(x_BLF, BATCH, None, "tensor")


class FeedForward(nnx.Module):
    def __init__(self, spec: Spec, gated: bool, rngs: nnx.Rngs) -> None:
        self.gate = Linear(spec.width, spec.hidden_width, spec.feed_forward_bias, rngs) if gated else None
        self.up = Linear(spec.width, spec.hidden_width, spec.feed_forward_bias, rngs)
        self.down = Linear(spec.hidden_width, spec.width, spec.feed_forward_bias, rngs)

    def __call__(self, x_BLD: jax.Array) -> jax.Array:
        up_BLF = _split_units(self.up(x_BLD))
        if self.gate is None:
            return self.down(jax.nn.gelu(up_BLF, approximate=True))
        return self.down(jax.nn.silu(_split_units(self.gate(x_BLD))) * up_BLF)


class Taps(nnx.Module):
    """A causal depthwise convolution that does not reach into the document before."""

    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((spec.width, 1, spec.taps)) * spec.taps**-0.5)
        self.bias = nnx.Param(jnp.zeros(spec.width)) if spec.convolution_bias else None

    def __call__(self, x_BLD: jax.Array, positions_BL: jax.Array) -> jax.Array:
        newest_first = self.weight[...][:, 0, ::-1].T.astype(x_BLD.dtype)
        y_BLD = x_BLD * newest_first[0]
        for back in range(1, len(newest_first)):
            y_BLD += jnp.where(positions_BL[..., None] >= back, jnp.roll(x_BLD, back, 1), 0) * newest_first[back]
        return y_BLD if self.bias is None else y_BLD + self.bias[...].astype(x_BLD.dtype)


class ShortConvolution(nnx.Module):
    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        self.input_gate = Linear(spec.width, spec.width, spec.convolution_bias, rngs)
        self.output_gate = Linear(spec.width, spec.width, spec.convolution_bias, rngs)
        self.signal = Linear(spec.width, spec.width, spec.convolution_bias, rngs)
        self.taps = Taps(spec, rngs)
        self.down = Linear(spec.width, spec.width, spec.convolution_bias, rngs)

    def __call__(
        self, x_BLD: jax.Array, positions_BL: jax.Array, past_BTD: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """`past_BTD` is the taps' input for the tokens just before, when decoding."""
        gated_BLD = _split_units(self.input_gate(x_BLD)) * _split_units(self.signal(x_BLD))
        before = 0 if past_BTD is None else past_BTD.shape[1]
        if past_BTD is not None:
            gated_BLD = jnp.concatenate([past_BTD, gated_BLD], 1)
            past_BTD, positions_BL = gated_BLD[:, -before:], jnp.pad(positions_BL, ((0, 0), (before, 0)))
        mixed_BLD = self.taps(gated_BLD, positions_BL)[:, before:]
        return self.down(_split_units(self.output_gate(x_BLD)) * mixed_BLD), past_BTD
