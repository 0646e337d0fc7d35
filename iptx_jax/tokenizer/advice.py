"""What each vocabulary size saves and costs, and which to choose."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iptx_jax.corpus.sources import Source
from iptx_jax.storage import read_optional_json
from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.expansion import new_token_parts
from iptx_jax.tokenizer.growth import Growth

_SMALLEST_SIZE = 64
_WORTHWHILE_SAVING = 0.10  # Of tokens. Less does not repay the training.
_DOUBLING_SAVING = 0.04  # Of the tokens left, which is about what a doubled head costs in decoding speed.
_USES_TO_LEARN = 20  # A token seen less often is mostly an accident of this text, and too rare to train.


@dataclass(frozen=True)
class CurvePoint:
    new_tokens: int
    megabytes: float | None  # Of the added embedding and head rows at 16 bits, if config.json is there.
    last_token_uses: int
    times_fewer_tokens: dict[str, float]


@dataclass(frozen=True)
class Advice:
    new_tokens: int  # 0 means that expansion is not worth it.
    reason: str


def _bytes_a_token(folder: Path) -> int | None:
    config = read_optional_json(folder / "config.json")
    if not (width := config.get("hidden_size") or config.get("n_embd")):
        return None
    tied = config.get("tie_word_embeddings", config.get("model_type") in ("gpt2", "lfm2", "lfm2_moe"))
    return 2 * width * (1 if tied else 2)


def trace_curve(growth: Growth, base_tokens: Sequence[int], folder: Path) -> list[CurvePoint]:
    """A smaller extension is a prefix of a larger, so undoing merges from the last gives every size exactly."""
    old_size, added = len(growth.base), len(growth.vocabulary) - len(growth.base)
    uses = np.stack(list(map(WordEncoder(growth.vocabulary).histogram, growth.words)), 1)
    sizes = {added, *(2**power for power in range(added.bit_length()) if 2**power >= _SMALLEST_SIZE)}
    row_bytes, names = _bytes_a_token(folder), [scan.source.name for scan in growth.scans]
    curve = []
    for token, parts in reversed(new_token_parts(growth.base, growth.vocabulary).items()):
        if (size := token + 1 - old_size) in sizes:
            ratios = dict(zip(names, (np.array(base_tokens) / uses[: token + 1].sum(0)).tolist(), strict=True))
            curve.append(CurvePoint(size, row_bytes and size * row_bytes / 1e6, int(uses[token].sum()), ratios))
        for part in parts:
            uses[part] += uses[token]
    return curve[::-1]


def advise(curve: Sequence[CurvePoint], targets: Sequence[Source]) -> Advice:
    """Doubles the size for as long as that pays and the text can train the tokens."""

    def tokens_left(point: CurvePoint) -> np.ndarray:
        return np.array([1 / point.times_fewer_tokens[source.name] for source in targets])

    if not curve:
        return Advice(0, "the text has no pair that is frequent enough to merge")
    trainable = [curve[0], *itertools.takewhile(lambda point: point.last_token_uses >= _USES_TO_LEARN, curve[1:])]
    largest = trainable[-1]
    limit = "the largest size tried" if largest is curve[-1] else "the most that this text can train"
    if (saved := 1 - tokens_left(largest).min()) < _WORTHWHILE_SAVING:
        return Advice(0, f"even {largest.new_tokens:,} new tokens, {limit}, would save only {saved:.0%}")
    chosen = next(point for point in trainable if 1 - tokens_left(point).min() >= _WORTHWHILE_SAVING)
    for point in trainable:
        if 1 - np.min(tokens_left(point) / tokens_left(chosen)) >= _DOUBLING_SAVING:
            chosen = point
    savings = ", ".join(
        f"{1 - left:.0%} in {each.name}" for each, left in zip(targets, tokens_left(chosen), strict=True)
    )
    why = f"it is {limit}" if chosen is largest else f"a larger size saves under {_DOUBLING_SAVING:.0%} more"
    return Advice(chosen.new_tokens, f"that saves {savings}, and {why}")
