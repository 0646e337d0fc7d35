"""A mixture of SwiGLU experts that drops no token."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

from iptx_jax.models import kernels
from iptx_jax.models.layers import Buffer, Linear, random_weights
from iptx_jax.models.sharding import BATCH, on_each_device
from iptx_jax.models.spec import Compute, Routing


@jax.custom_vjp
def _permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """x[order], with a gather for its gradient: the automatic one is a much slower scatter."""
    return x[order]


_permute.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, dy: (dy[inverse], None, None))


def _route(routing: Routing, scores_BLE: jax.Array, bias_E: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their shares. The bias steers the choice, and leaves the shares alone."""
    _, chosen_BLA = jax.lax.top_k(scores_BLE + bias_E, routing.active)
    shares_BLA = jnp.take_along_axis(scores_BLE, chosen_BLA, -1)
    if routing.normalised:
        shares_BLA /= shares_BLA.sum(-1, keepdims=True) + 1e-6
    return chosen_BLA, shares_BLA * routing.scale


def _apply_experts(
    routing: Routing, compute: Compute, x_BLD: jax.Array, scores_BLE: jax.Array, bias_E: jax.Array, *weights: jax.Array
) -> jax.Array:
    """On one device: applies its experts to the tokens of its whole expert axis, and hands the sums back."""
    gate, up, down = weights
    routed = x_BLD, *_route(routing, scores_BLE, bias_E)
    x_BLD, chosen_BLA, shares_BLA = jax.lax.all_gather(routed, "expert", tiled=True)
    local_M = chosen_BLA.ravel() - jax.lax.axis_index("expert") * len(gate)
    local_M = jnp.where((local_M >= 0) & (local_M < len(gate)), local_M, len(gate))  # Others' go last.
    order = jnp.argsort(local_M)
    inverse = jnp.argsort(order)
    sizes_E = jnp.sum(local_M[:, None] == jnp.arange(len(gate)), 0, jnp.int32)
    ours_M1 = (jnp.arange(len(order)) < sizes_E.sum())[:, None]

    def multiply(x: jax.Array, matrices: jax.Array) -> jax.Array:
        # Masked on both sides, because a kernel leaves others' rows undefined in its gradient too.
        return jnp.where(ours_M1, kernels.grouped_product(jnp.where(ours_M1, x, 0), matrices, sizes_E, compute), 0)

    x_MD = _permute(jnp.repeat(x_BLD.reshape(-1, x_BLD.shape[-1]), chosen_BLA.shape[-1], 0), order, inverse)
    y_MD = _permute(multiply(jax.nn.silu(multiply(x_MD, gate)) * multiply(x_MD, up), down), inverse, order)
    y_BLD = jnp.sum(y_MD.reshape(*chosen_BLA.shape, -1) * shares_BLA[..., None], 2).astype(x_BLD.dtype)
    return jax.lax.psum(jax.lax.psum_scatter(y_BLD, "expert", tiled=True), "tensor")


class _Matrices(nnx.Module):
    def __init__(self, experts: int, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.kernel = random_weights(rngs, experts, inputs, outputs)


class Experts(nnx.Module):
    def __init__(self, width: int, routing: Routing, rngs: nnx.Rngs) -> None:
        self.routing = routing
        self.router = Linear(width, routing.experts, False, rngs)
        self.expert_bias = Buffer(jnp.zeros(routing.experts)) if routing.biased else None
        self.experts = nnx.Dict(
            gate=_Matrices(routing.experts, width, routing.hidden_width, rngs),
            up=_Matrices(routing.experts, width, routing.hidden_width, rngs),
            down=_Matrices(routing.experts, routing.hidden_width, width, rngs),
        )

    def __call__(self, x_BLD: jax.Array, compute: Compute) -> jax.Array:
        scores_BLE = jax.nn.sigmoid(self.router(x_BLD.astype(jnp.float32)))
        bias_E = jnp.zeros(self.routing.experts) if self.expert_bias is None else self.expert_bias[...]
        weights = (self.experts[name].kernel[...].astype(x_BLD.dtype) for name in ("gate", "up", "down"))
        widening, narrowing = P("expert", None, "tensor"), P("expert", "tensor")
        specs = (P(BATCH), P(BATCH), P(), widening, widening, narrowing)
        apply = on_each_device(partial(_apply_experts, self.routing, compute), specs, P(BATCH))
        return apply(x_BLD, scores_BLE, bias_E, *weights)
