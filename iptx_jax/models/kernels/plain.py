"""Kernels in ordinary JAX. They run anywhere, and are tuned for the CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_QUERY_BLOCK = 128
_MAX_QUERY_BLOCKS = 8
_KEPT_KEYS = 256  # Scores over more keys are recomputed for the gradient, or they would fill most of the memory.


def product(x: jax.Array, y: jax.Array) -> jax.Array:
    """x @ y in x's type. XLA uses a CPU's bfloat16 instructions only when it is asked for a float32 result."""
    return jnp.matmul(x, y.astype(x.dtype), preferred_element_type="float32").astype(x.dtype)


def outer_sum(x_TD: jax.Array, y_TF: jax.Array) -> jax.Array:
    """x.T @ y in float32, as a weight's gradient is."""
    # XLA's quick CPU kernel takes no transposed left side, and without the barrier it falls back to a slow one.
    x_DT = jax.lax.platform_dependent(x_TD.T, cpu=jax.lax.optimization_barrier, default=lambda x: x)
    return jnp.dot(x_DT, y_TF, preferred_element_type="float32")


@jax.custom_vjp
def project(x: jax.Array, weights_DF: jax.Array) -> jax.Array:
    return product(x, weights_DF)


def _projection_gradients(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weights_DF = saved
    dw_DF = outer_sum(x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1]))
    return product(dy, weights_DF.T), dw_DF.astype(weights_DF.dtype)


project.defvjp(lambda *inputs: (project(*inputs), inputs), _projection_gradients)


def _attend_block(q: jax.Array, k: jax.Array, v: jax.Array, first_B1Q1: jax.Array, last_Q1: jax.Array) -> jax.Array:
    keys = jnp.arange(k.shape[2])
    scores = jnp.einsum("bhqk,bhsk->bhqs", q, k, preferred_element_type="float32")
    scores += jnp.where((keys >= first_B1Q1) & (keys <= last_Q1), 0, -jnp.inf)
    odds = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    # Dividing after the product touches far fewer numbers than a softmax would.
    return (odds.astype(v.dtype) @ v / odds.sum(-1, keepdims=True)).astype(v.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions_BL: jax.Array, window: int | None) -> jax.Array:
    batch, length, heads, width = q.shape
    group = heads // k.shape[2]
    # The query heads that share a key head become rows of one matrix product.
    q = (q * width**-0.5).reshape(batch, length, -1, group, width).swapaxes(1, 2)
    q, k, v = q.reshape(batch, -1, length * group, width), k.swapaxes(1, 2), v.swapaxes(1, 2)
    reach_BL = positions_BL if window is None else jnp.minimum(positions_BL, window - 1)
    last_Q1 = jnp.repeat(jnp.arange(length), group)[:, None]
    first_B1Q1 = last_Q1 - jnp.repeat(reach_BL, group, 1)[:, None, :, None]
    # Each block of queries stops at its own last key, which skips up to half the work.
    block = max(_QUERY_BLOCK, length // _MAX_QUERY_BLOCKS)
    mixed = []
    for start in range(0, length, block):
        stop = min(start + block, length)
        rows = slice(start * group, stop * group)
        attend_block = jax.checkpoint(_attend_block) if stop > _KEPT_KEYS else _attend_block
        mixed.append(attend_block(q[:, :, rows], k[:, :, :stop], v[:, :, :stop], first_B1Q1[:, :, rows], last_Q1[rows]))
    mixed_BHLGK = jnp.concatenate(mixed, 2).reshape(batch, -1, length, group, width)
    return mixed_BHLGK.swapaxes(1, 2).reshape(batch, length, heads, width)


def _over_tiles(visit: Callable[..., jax.Array], total: jax.Array, rows: int, sizes_E: jax.Array) -> jax.Array:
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
    def visit(y: jax.Array, group: jax.Array, rows_of: Callable, inside: jax.Array, start: jax.Array) -> jax.Array:
        product = rows_of(x_MD) @ (weights[group].T if transposed else weights[group])
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.where(inside, product, rows_of(y)), start, 0)

    outputs = weights.shape[1 if transposed else 2]
    return _over_tiles(visit, jnp.zeros((len(x_MD), outputs), x_MD.dtype), len(x_MD), sizes_E)


@jax.custom_vjp
def grouped_product(x_MD: jax.Array, weights_EDF: jax.Array, sizes_E: jax.Array) -> jax.Array:
    return _product(x_MD, weights_EDF, sizes_E, transposed=False)


def _product_gradients(saved: tuple[jax.Array, ...], dy_MF: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x_MD, weights_EDF, sizes_E = saved

    def visit(dw: jax.Array, group: jax.Array, rows_of: Callable, inside: jax.Array, start: jax.Array) -> jax.Array:
        update = outer_sum(jnp.where(inside, rows_of(x_MD), 0), jnp.where(inside, rows_of(dy_MF), 0))
        return jax.lax.dynamic_update_index_in_dim(dw, dw[group] + update.astype(dw.dtype), group, 0)

    dw_EDF = _over_tiles(visit, jnp.zeros_like(weights_EDF), len(x_MD), sizes_E)
    return _product(dy_MF, weights_EDF, sizes_E, transposed=True), dw_EDF, None


grouped_product.defvjp(lambda *inputs: (grouped_product(*inputs), inputs), _product_gradients)
