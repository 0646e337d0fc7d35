"""`iptx eval`: bits per byte of any supported model."""

from collections.abc import Mapping, Sequence

from iptx_jax.corpus.held_out import sample_text
from iptx_jax.corpus.sources import Locations, open_sources
from iptx_jax.evaluate.bits_per_byte import Score, measure
from iptx_jax.evaluate.folder import open_model
from iptx_jax.hub import Location, model_folder
from iptx_jax.models.families import read_config
from iptx_jax.settings import DEFAULT_EVAL_LIMIT, check_range


def score(
    models: Sequence[Location],
    data: Locations,
    columns: Mapping[str, str] | None = None,
    max_bytes: int = DEFAULT_EVAL_LIMIT,
) -> dict[str, dict[str, Score]]:
    """Each model's score on each source. A source over `max_bytes` is sampled, alike for every model."""
    check_range("max_bytes", max_bytes, 1)
    sources = open_sources(data, columns=columns)
    for name in models:
        read_config(model_folder(name))
    texts = {source.name: sample_text(source, max_bytes) for source in sources}
    scores = {}
    for name in models:
        with open_model(name) as (model, tokenizer, layout):
            scores[str(name)] = {
                source: measure(model, tokenizer, documents, layout, f"{name} on {source}")
                for source, documents in texts.items()
            }
    return scores
