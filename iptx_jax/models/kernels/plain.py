"""Kernels in ordinary JAX. They run anywhere, and are tuned for the CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_QUERY_BLOCK = 256
_MAX_QUERY_BLOCKS = 8


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, positions_BL: jax.Array, window: int | None
) -> jax.Array:
    batch, length, heads, width = q.shape
    kv_heads = k.shape[2]
    q = (q * width**-0.5).reshape(batch, length, kv_heads, -1, width).transpose(0, 2, 1, 3, 4)
    k, v = k.transpose(0, 2, 1, 3), v.transpose(0, 2, 1, 3)
    reach_BL = positions_BL if window is None else jnp.minimum(positions_BL, window - 1)
    # Each block of queries stops at its own last key, which skips nearly half the work on long rows.
    block = max(_QUERY_BLOCK, length // _MAX_QUERY_BLOCKS)
    mixed = []
    for start in range(0, length, block):
        stop = min(start + block, length)
        distance = jnp.arange(start, stop)[:, None] - jnp.arange(stop)
        visible = (distance >= 0) & (distance <= reach_BL[:, start:stop, None])
        scores = jnp.einsum(
            "bhqgk,bhsk->bhqgs", q[:, :, start:stop], k[:, :, :stop], preferred_element_type="float32"
        )
        weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, -1e30))
        mixed.append(jnp.einsum("bhqgs,bhsk->bhqgk", weights.astype(v.dtype), v[:, :, :stop]))
    return jnp.concatenate(mixed, 2).transpose(0, 2, 1, 3, 4).reshape(batch, length, heads, width)


def _over_tiles(
    visit: Callable[..., jax.Array], total: jax.Array, rows: int, sizes_E: jax.Array
) -> jax.Array:
    """Folds `visit(total, group, rows_of, inside, start)` over tiles of rows that each serve one group.

    `jax.lax.ragged_dot` would do on the CPU, but there it multiplies every row by every matrix.
    """
    tile = min(rows, max(8, min(256, rows // len(sizes_E) // 2)))
    ends, tile_ends = jnp.cumsum(sizes_E), jnp.cumsum(-(-sizes_E // tile))

    def step(index: jax.Array, total: jax.Array) -> jax.Array:
        group = jnp.sum(tile_ends <= index)
        stop = ends[group] - (tile_ends[group] - 1 - index) * tile
        start = jnp.maximum(stop - tile, 0)
        row = start + jnp.arange(tile)[:, None]
        inside = (row >= ends[group] - sizes_E[group]) & (row < stop)
        return visit(total, group, lambda x: jax.lax.dynamic_slice_in_dim(x, start, tile), inside, start)

    return jax.lax.fori_loop(0, tile_ends[-1], step, total)


def _product(x_MD: jax.Array, weights: jax.Array, sizes_E: jax.Array, transposed: bool) -> jax.Array:
    def visit(
        y: jax.Array, group: jax.Array, rows_of: Callable, inside: jax.Array, start: jax.Array
    ) -> jax.Array:
        product = rows_of(x_MD) @ (weights[group].T if transposed else weights[group])
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.where(inside, product, rows_of(y)), start, 0)

    outputs = weights.shape[1 if transposed else 2]
    return _over_tiles(visit, jnp.zeros((len(x_MD), outputs), x_MD.dtype), len(x_MD), sizes_E)


@jax.custom_vjp
def grouped_product(x_MD: jax.Array, weights_EDF: jax.Array, sizes_E: jax.Array) -> jax.Array:
    return _product(x_MD, weights_EDF, sizes_E, transposed=False)


def _product_gradients(saved: tuple[jax.Array, ...], dy_MF: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x_MD, weights_EDF, sizes_E = saved

    def visit(
        dw: jax.Array, group: jax.Array, rows_of: Callable, inside: jax.Array, start: jax.Array
    ) -> jax.Array:
        update = jnp.where(inside, rows_of(x_MD), 0).T @ jnp.where(inside, rows_of(dy_MF), 0)
        return jax.lax.dynamic_update_index_in_dim(dw, dw[group] + update, group, 0)

    dw_EDF = _over_tiles(visit, jnp.zeros_like(weights_EDF), len(x_MD), sizes_E)
    return _product(dy_MF, weights_EDF, sizes_E, transposed=True), dw_EDF, None


grouped_product.defvjp(lambda *inputs: (grouped_product(*inputs), inputs), _product_gradients)
