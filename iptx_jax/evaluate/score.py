"""`iptx eval`: bits per byte of any supported model."""

from collections.abc import Mapping, Sequence

import jax

from iptx_jax.adapt.rows import add_rows
from iptx_jax.corpus.held_out import lowest_hashes, sample_passages
from iptx_jax.corpus.sources import Locations, open_sources
from iptx_jax.evaluate.bits_per_byte import Score, measure
from iptx_jax.hub import Location, model_folder
from iptx_jax.models.families import read_config
from iptx_jax.models.layout import choose_layout
from iptx_jax.models.loading import Checkpoint
from iptx_jax.settings import DEFAULT_EVAL_LIMIT, Hardware, check_range
from iptx_jax.tokenizer.folder import Tokenizer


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
    texts = {}
    for source in sources:
        documents, _ = lowest_hashes([source], max_bytes)
        fits = sum(len(text.encode()) for text in documents) < max_bytes
        texts[source.name] = list(source.documents()) if fits else sample_passages(documents, max_bytes)
    scores = {}
    for name in models:
        checkpoint = Checkpoint(model_folder(name, weights=True))
        tokenizer, layout = Tokenizer(checkpoint.folder), choose_layout(Hardware(), checkpoint.spec)
        with jax.set_mesh(layout.mesh):
            model = add_rows(checkpoint.load(layout.mesh), tokenizer.size, {})
            scores[str(name)] = {
                source: measure(model, tokenizer, documents, layout, f"{name} on {source}")
                for source, documents in texts.items()
            }
    return scores
