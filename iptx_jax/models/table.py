"""An embedding table or head whose new rows are a parameter of their own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from iptx_jax.models.layers import Buffer, LowRank, random_weights
from iptx_jax.models.sharding import constrain


class Table(nnx.Module):
    """The rows are `weight` followed by `new`, and `row_of_id` finds an id's row among them.

    New ids need not be last: a base may have spare rows after them, and pruning reuses old ids.
    """

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs) -> None:
        self.weight = random_weights(rngs, rows, width)
        self.new: nnx.Param | None = nnx.data(None)
        self.row_of_id: Buffer | None = nnx.data(None)
        self.lora: LowRank | None = nnx.data(None)

    @property
    def size(self) -> int:
        return self.weight.shape[0] + (0 if self.new is None else self.new.shape[0])

    def parts(self, dtype: str | None = None) -> tuple[jax.Array, ...]:
        """Apart, so that old rows cost no gradient while only new ones train, and whole on every device."""
        old = self.weight[...] if self.lora is None else self.lora.added_to(self.weight[...])
        return tuple(
            constrain(part.astype(dtype or part.dtype))
            for part in ([old] if self.new is None else [old, self.new[...]])
        )

    def rows(self, ids: Any) -> jax.Array:
        return ids if self.row_of_id is None else self.row_of_id[...][ids]

    def new_ids(self) -> np.ndarray:
        """In the order of their rows."""
        return np.argsort(np.asarray(self.rows(np.arange(self.size))))[self.weight.shape[0] :]

    def __call__(self, ids: jax.Array, dtype: str) -> jax.Array:
        # Cast after the lookup, so that the gradients of a frequent token add up in float32.
        return take_rows(self.parts(), self.rows(ids)).astype(dtype)

    def whole(self) -> jax.Array:
        """One float32 matrix, in the order of ids."""
        return jnp.concatenate(self.parts("float32"))[self.rows(jnp.arange(self.size))]


def take_rows(parts: tuple[jax.Array, ...], rows: jax.Array) -> jax.Array:
    old, *new = parts
    taken = old[jnp.minimum(rows, len(old) - 1)]
    return jnp.where((rows < len(old))[..., None], taken, new[0][jnp.maximum(rows - len(old), 0)]) if new else taken
