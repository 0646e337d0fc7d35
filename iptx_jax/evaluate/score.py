"""`iptx eval`: bits per byte, multiple choice and health, of any supported models."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from iptx_jax.corpus.held_out import sample_text
from iptx_jax.corpus.sources import Locations, open_sources
from iptx_jax.corpus.tasks import Item, read_task
from iptx_jax.errors import UserError
from iptx_jax.evaluate.bits_per_byte import measure
from iptx_jax.evaluate.choices import score_choices
from iptx_jax.evaluate.cloze import cloze_items, new_tokens_in
from iptx_jax.evaluate.folder import open_model
from iptx_jax.evaluate.writing import check_writing
from iptx_jax.hub import Location, model_folder
from iptx_jax.models.decoding import Decoding
from iptx_jax.models.families import read_config
from iptx_jax.settings import DEFAULT_EVAL_LIMIT, Checks, check_range
from iptx_jax.storage import Json
from iptx_jax.tokenizer.expansion import FILE_NAME, Expansion
from iptx_jax.tokenizer.folder import Tokenizer


def _cloze(expansions: dict[Location, Expansion], texts: dict[str, list[str]]) -> dict[str, list[Item]]:
    """Of the last expanded model's new tokens. Every model sits the same test."""
    if not expansions:
        return {}
    name, expansion = list(expansions.items())[-1]
    tokenizer = Tokenizer(model_folder(name))
    found = {source: new_tokens_in(documents, tokenizer, expansion) for source, documents in texts.items()}
    return {source: items for source in found if (items := cloze_items(found[source], Checks.cloze_items))}


def score(
    models: Sequence[Location],
    data: Locations | None = None,
    columns: Mapping[str, str] | None = None,
    max_bytes: int = DEFAULT_EVAL_LIMIT,
    tasks: Locations | None = None,
    max_items: int = Checks.task_items,
    health: bool = False,
) -> dict[str, Json]:
    """For each model: `sources`, `tasks`, and with `health` also `cloze` and `writing`.

    A source over `max_bytes` or a task over `max_items` is sampled, alike for every model.
    """
    check_range("max_bytes", max_bytes, 1)
    check_range("max_items", max_items, 1)
    if not data and (health or not tasks):
        raise UserError("nothing to score on; give --data NAME=PATH" + ("" if health else " or --task PATH"))
    sources = open_sources(data or {}, columns=columns)
    items = {name: read_task(path, max_items) for name, path in (tasks or {}).items()}
    folders = {name: model_folder(name) for name in models}
    for folder in folders.values():
        read_config(folder)
    expansions = {name: Expansion.read(x) for name, x in folders.items() if health and (x / FILE_NAME).exists()}
    texts = {source.name: sample_text(source, max_bytes) for source in sources}
    tests, scores = {"tasks": items, "cloze": _cloze(expansions, texts)}, {}
    for name in models:
        with open_model(name) as (model, tokenizer, layout):
            bits = {x: asdict(measure(model, tokenizer, each, layout, f"{name} on {x}")) for x, each in texts.items()}
            found: Json = {"sources": bits, "tasks": {}, "cloze": {}, "writing": {}}
            if items or health:
                decoding = Decoding(model, tokenizer.size, layout)
                for kind, named in tests.items():
                    found[kind] = {x: score_choices(decoding, tokenizer, named[x], f"{name} on {x}") for x in named}
            if health:
                new_ids = expansions[name].new_ids if name in expansions else set()
                found["writing"] = check_writing(decoding, tokenizer, new_ids, texts, Checks.samples)
        scores[str(name)] = found
    return scores
