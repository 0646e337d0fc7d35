"""The one decoder. It returns hidden states, and leaves the head to the loss."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from iptx_jax.models.attention import Attention, Turn, rotation
from iptx_jax.models.experts import Experts
from iptx_jax.models.layers import FeedForward, Norm, ShortConvolution
from iptx_jax.models.sharding import BATCH, constrain
from iptx_jax.models.spec import Compute, LayerKind, Spec
from iptx_jax.models.table import Table


class Layer(nnx.Module):
    def __init__(self, spec: Spec, kind: LayerKind, rngs: nnx.Rngs) -> None:
        self.mixer_norm = Norm(spec, spec.width)
        self.mixer = Attention(spec, kind.window, rngs) if kind.mixer == "attention" else ShortConvolution(spec, rngs)
        self.feed_forward_norm = Norm(spec, spec.width)
        self.feed_forward = (
            Experts(spec.width, spec.routing, rngs)
            if spec.routing and kind.feed_forward == "experts"
            else FeedForward(spec, kind.feed_forward == "swiglu", rngs)
        )

    def __call__(
        self, x_BLD: jax.Array, positions_BL: jax.Array, turn: Turn, compute: Compute, past: Any = None
    ) -> tuple[jax.Array, Any]:
        """`past` is what the mixer keeps between the steps of decoding. It comes back with these tokens added."""
        y = self.mixer_norm(x_BLD)
        if isinstance(self.mixer, Attention):
            y, past = self.mixer(y, positions_BL, turn, compute, past)
        else:
            y, past = self.mixer(y, positions_BL, past)
        x_BLD = constrain(x_BLD + y, BATCH)
        y = self.feed_forward_norm(x_BLD)
        y = self.feed_forward(y, compute) if isinstance(self.feed_forward, Experts) else self.feed_forward(y)
        return constrain(x_BLD + y, BATCH), past


class Decoder(nnx.Module):
    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.embedding = Table(spec.rows, spec.width, rngs)
        self.positions = Table(spec.context, spec.width, rngs) if spec.rope is None else None
        self.layers = nnx.List(
            nnx.vmap(partial(Layer, spec, spec.layers[run[0]]))(rngs.split(len(run))) for run in spec.groups
        )
        self.final_norm = Norm(spec, spec.width)
        self.head = None if spec.tied else Table(spec.rows, spec.width, rngs)

    @property
    def output_table(self) -> Table:
        return self.embedding if self.head is None else self.head

    @property
    def token_tables(self) -> list[Table]:
        return [self.embedding] if self.head is None else [self.embedding, self.head]

    def embed(self, ids_BL: jax.Array, positions_BL: jax.Array, compute: Compute) -> tuple[jax.Array, Turn]:
        x_BLD = self.embedding(ids_BL, compute.dtype)
        if self.positions is not None:
            x_BLD += self.positions(positions_BL, compute.dtype)
        return constrain(x_BLD, BATCH), rotation(self.spec, positions_BL)

    def __call__(self, ids_BL: jax.Array, positions_BL: jax.Array, compute: Compute) -> jax.Array:
        """A row may pack several documents: each starts where the position is 0."""
        x_BLD, turn = self.embed(ids_BL, positions_BL, compute)

        def apply(x_BLD: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
            return layer(x_BLD, positions_BL, turn, compute)

        for stack in self.layers:
            body = jax.checkpoint(apply) if compute.remat else apply
            x_BLD, _ = jax.lax.scan(body, x_BLD, stack, unroll=compute.unroll)
        return self.final_norm(x_BLD)

    def logits(self, ids_BL: jax.Array) -> jax.Array:
        """Full float32 logits of unpacked rows, for small inputs."""
        positions_BL = jnp.broadcast_to(jnp.arange(ids_BL.shape[1]), ids_BL.shape)
        return self(ids_BL, positions_BL, Compute()) @ self.output_table.whole().T


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def arrays(model: Decoder, kind: type = nnx.Variable) -> dict[str, Any]:
    """The model's arrays by name, such as layers/0/mixer/query/kernel."""
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(model, kind))}


def with_arrays(model: Decoder, replacements: Mapping[str, Any]) -> Decoder:
    """A copy of the model with some of its arrays replaced."""
    graph, state = nnx.split(model)

    def replace(path: tuple[Any, ...], variable: Any) -> Any:
        return variable.replace(replacements.get(_name(path), variable.get_value()))

    return nnx.merge(graph, nnx.map_state(replace, state))
