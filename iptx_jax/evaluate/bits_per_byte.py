"""Bits per byte: the measure that stays comparable when the tokenizer changes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from iptx_jax.adapt.batches import Batch, distribute
from iptx_jax.adapt.loss import token_scores
from iptx_jax.console import track
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layout import Layout
from iptx_jax.models.sharding import batch_shards
from iptx_jax.tokenizer.folder import Tokenizer

WINDOW = 1024
_SHORTEST_ROW = 256


@dataclass(frozen=True)
class Score:
    bits_per_byte: float
    bytes: int
    tokens: int
    new_token_probability: float  # The mean share of the next-token distribution that new rows get.


@partial(jax.jit, static_argnums=2, out_shardings=P())
def sum_scores(model: Decoder, batches: Batch, layout: Layout) -> jax.Array:
    """The total loss, and the total probability of new rows, over micro-batches."""
    return jax.lax.map(lambda batch: jnp.stack(token_scores(model, batch, layout)).sum((1, 2)), batches).sum(0)


def _windows(documents: Iterable[list[int]], start_id: int, length: int) -> Iterator[np.ndarray]:
    """Each begins with the id before its first target, so every token is predicted exactly once."""
    for ids in documents:
        framed = np.array([start_id, *ids], np.int32)
        yield from (framed[first : first + length + 1] for first in range(0, len(ids), length))


def _pack(windows: list[np.ndarray], length: int) -> list[list[np.ndarray]]:
    """Fills each row with the longest windows that still fit."""
    by_size: list[list[np.ndarray]] = [[] for _ in range(length + 1)]
    for window in windows:
        by_size[len(window) - 1].append(window)
    rows: list[list[np.ndarray]] = []
    while any(by_size):
        rows.append([])
        room = length
        for size in range(length, 0, -1):
            while by_size[size] and size <= room:
                rows[-1].append(by_size[size].pop())
                room -= size
    return rows


def _as_batch(rows: list[list[np.ndarray]], length: int, wanted: range) -> Batch:
    batch = Batch.empty(len(wanted), length)
    for row, windows in enumerate(rows[wanted.start : wanted.stop]):
        span = row, slice(sum(len(window) - 1 for window in windows))
        batch.ids[span] = np.concatenate([window[:-1] for window in windows])
        batch.positions[span] = np.concatenate([np.arange(len(window) - 1) for window in windows])
        batch.targets[span] = np.concatenate([window[1:] for window in windows])
    return batch


def measure(model: Decoder, tokenizer: Tokenizer, texts: list[str], layout: Layout, label: str) -> Score:
    """Each text is scored alone, after the start token. No end token is scored, as it stands for no bytes."""
    documents = tokenizer.encode(texts)
    windows = list(_windows(documents, tokenizer.start_id, min(WINDOW, model.spec.context)))
    # Few row lengths mean few compilations, and short rows waste less on attention.
    length = max(_SHORTEST_ROW, 2 ** math.ceil(math.log2(max(map(len, windows), default=2) - 1)))
    length += -length % layout.mesh.shape["tensor"]
    rows = _pack(windows, length)
    size = batch_shards(layout.mesh) * max(1, layout.micro_batch_tokens // length)
    sums = np.zeros(2)
    for first in track(range(0, len(rows), size), label):
        batch = distribute(partial(_as_batch, rows[first : first + size], length), (1, size, length), layout)
        sums += np.asarray(sum_scores(model, batch, layout))
    size_in_bytes, tokens = sum(len(text.encode()) for text in texts), sum(map(len, documents))
    return Score(float(sums[0]) / math.log(2) / size_in_bytes, size_in_bytes, tokens, float(sums[1]) / max(1, tokens))
