"""What a stage trains, and its AdamW."""

from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx

from iptx_jax.models.decoder import Decoder, arrays
from iptx_jax.settings import Stage

_USUAL_SPREAD = 0.02


def is_new_rows(name: str) -> bool:
    return name.endswith("/new")


def _is_table(name: str) -> bool:
    return name.startswith(("embedding/", "head/"))


def _is_feed_forward_output(name: str) -> bool:
    return "/feed_forward/" in name and name.endswith("/down/kernel")


def training_mask(model: Decoder, trains: str) -> dict[str, bool]:
    """For each parameter, whether it trains. New rows always do, and LoRA is attached only to be trained."""
    picks: dict[str, Any] = {"all": bool, "embeddings": _is_table, "feed_forward_outputs": _is_feed_forward_output}
    picked = picks.get(trains, is_new_rows)
    return {name: is_new_rows(name) or "/lora/" in name or picked(name) for name in arrays(model, nnx.Param)}


def rate_factor(stage: Stage, steps: int, step: Any) -> Any:
    """The share of the peak rate at a step counted from 0. It is never zero, so no step is wasted."""
    warmup = max(1, round(stage.warmup * steps))
    rising, falling = ((step + 1) / warmup, (steps - step) / (steps - warmup + 1) if stage.decay == "linear" else 1)
    return jnp.minimum(rising, falling)


def make_adamw(stage: Stage, steps: int, mask: dict[str, bool]) -> optax.GradientTransformation:
    """For all that trains, except new rows that get shared updates."""

    def adamw(rate: float) -> optax.GradientTransformation:
        decays = {name: name.endswith("kernel") or _is_table(name) for name in mask}
        return optax.adamw(
            lambda step: rate * rate_factor(stage, steps, step),
            b2=stage.adam_b2,
            weight_decay=stage.weight_decay,
            mask=decays,
        )

    rows = {name: is_new_rows(name) and stage.row_updates == "adamw" for name in mask}
    body = adamw(stage.learning_rate)
    if stage.trains == "feed_forward_outputs":  # Models differ tenfold in their weights' size; one rate serves all.
        body = optax.chain(body, optax.scale_by_param_block_rms(), optax.scale(1 / _USUAL_SPREAD))
    return optax.chain(
        optax.clip_by_global_norm(stage.clip_norm),
        optax.masked(adamw(stage.row_rate), rows),
        optax.masked(body, {name: on and not is_new_rows(name) for name, on in mask.items()}),
    )
