"""Multiple choice, by the likelihood of each choice's text, which compares across tokenizers."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from iptx_jax.console import track
from iptx_jax.corpus.tasks import Item
from iptx_jax.errors import UserError
from iptx_jax.evaluate.likelihood import shared_length
from iptx_jax.models.decoding import Decoding
from iptx_jax.storage import Json
from iptx_jax.tokenizer.folder import Tokenizer

_ITEMS_A_DEVICE = 16
_Z = 1.96


def interval(right: int, count: int) -> list[float]:
    """Wilson's, at 95%."""
    middle, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [(middle + sign * spread) / (count + _Z**2) for sign in (-1, 1)]


def _encode(item: Item, tokenizer: Tokenizer, positions: int) -> tuple[list[int], list[list[int]]]:
    """Each choice is tokenised in its context. All are scored from the first token on which any of them differs."""
    start = [] if tokenizer.added_start is None else [tokenizer.added_start]
    texts = [item.context, *(item.context + item.separator + choice for choice in item.choices)]
    context, *wholes = (start + ids for ids in tokenizer.encode(texts))
    shared = min(shared_length(context, whole) for whole in wholes)
    choices = [whole[shared:] for whole in wholes]
    if (room := positions + 1 - max(map(len, choices))) < 1:
        raise UserError(f"a choice after {item.context[:40]!r} is beyond the model's {positions} positions; cut it")
    return context[:shared][-room:] or [tokenizer.start_id], choices


def choice_losses(decoding: Decoding, tokenizer: Tokenizer, items: Sequence[Item], label: str) -> list[np.ndarray]:
    """For each item, each choice's loss in nats."""
    encoded = [_encode(item, tokenizer, decoding.spec.context) for item in items]
    # Like lengths go together, so that little is padding.
    order = sorted(range(len(items)), key=lambda at: (max(map(len, encoded[at][1])).bit_length(), len(encoded[at][0])))
    size = _ITEMS_A_DEVICE * decoding.shards
    losses: dict[int, np.ndarray] = {}
    for rows in track(list(itertools.batched(order, size, strict=False)), label):
        contexts, choices = zip(*(encoded[row] for row in rows), strict=True)
        losses |= dict(zip(rows, decoding.losses(contexts, choices, size), strict=True))
    return [losses[row] for row in range(len(items))]


def score_choices(decoding: Decoding, tokenizer: Tokenizer, items: Sequence[Item], label: str) -> Json:
    scored = list(zip(items, choice_losses(decoding, tokenizer, items, label), strict=True))
    right = sum(int(losses.argmin() == item.label) for item, losses in scored)
    normalised = sum(int((losses / list(map(len, item.choices))).argmin() == item.label) for item, losses in scored)
    return {
        "items": len(items),
        "chance": sum(1 / len(item.choices) for item in items) / len(items),
        "accuracy": right / len(items),
        "interval": interval(right, len(items)),
        "normalised_accuracy": normalised / len(items),
        "normalised_interval": interval(normalised, len(items)),
    }
