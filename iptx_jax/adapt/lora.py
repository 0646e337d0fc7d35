"""Attaches LoRA updates for a stage, and merges them into the weights after it."""

from collections.abc import Iterator

import jax
from flax import nnx

from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layers import Linear, LowRank
from iptx_jax.models.table import Table


def _matrices(model: Decoder) -> Iterator[tuple[Linear | Table, nnx.Param]]:
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Linear) and path[-1] != "router":
            yield module, module.kernel
        elif isinstance(module, Table) and module is not model.positions:
            yield module, module.weight


def attach(model: Decoder, trains: str, rank: int, seed: int) -> Decoder:
    """On the embeddings and head, or on the body's projections. Experts and their router get none."""
    kind = {"lora_embeddings": Table, "lora_body": Linear}.get(trains)
    model, rngs = nnx.clone(model), nnx.Rngs(seed)
    for module, matrix in list(_matrices(model)):
        if kind and isinstance(module, kind):
            module.lora = LowRank(matrix.shape, rank, rngs)
    return model


def merge(model: Decoder) -> Decoder:
    model = nnx.clone(model)
    for module, matrix in list(_matrices(model)):
        if module.lora is not None:
            weights = matrix.get_value()
            matrix.set_value(jax.jit(LowRank.added_to, out_shardings=weights.sharding)(module.lora, weights))
            module.lora = None
    return model
