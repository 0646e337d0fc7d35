"""`iptx run`: the recipe, from a base model and text to an expanded model and its results."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from iptx_jax.adapt.batches import Corpus
from iptx_jax.adapt.cache import build_caches
from iptx_jax.adapt.loop import StageRun, stage_steps
from iptx_jax.adapt.rows import add_rows
from iptx_jax.config import resolve
from iptx_jax.corpus.held_out import sample_passages
from iptx_jax.evaluate.bits_per_byte import measure
from iptx_jax.export.hugging_face import write_model
from iptx_jax.hub import Location
from iptx_jax.inputs import Inputs, Texts
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.loading import Checkpoint, random_model
from iptx_jax.results import compile_results
from iptx_jax.storage import Json, check_outside, digest, is_remote, read_json, write_json
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.extend import write_extension
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.workdir import Workdir, check_workdir, locate, open_workdir

_PROBE_BYTES = 1500  # Of each source, to see how much probability the swap moves.


def run(workdir: Location, config: ConfigDict | Mapping[str, Any]) -> Json:
    """Runs the recipe in `workdir`, or goes on with it, and returns what results.json holds."""
    settings, root = resolve(config), locate(workdir)
    check_workdir(root)
    inputs = Inputs(settings)
    if not is_remote(root):
        check_outside(Path(root), inputs.base)
    with open_workdir(root) as work, jax.set_mesh(inputs.layout.mesh):
        return work.begin(inputs.key, asdict(settings)) or _follow_recipe(inputs, work)


def _score(inputs: Inputs, texts: Texts, size: int, label: str, tokenizer: Tokenizer, model: Decoder) -> Json:
    return {
        name: asdict(
            measure(
                model, tokenizer, sample_passages(documents, size), inputs.layout, f"Scoring {name} ({label})"
            )
        )
        for name, documents in texts.items()
    }


def _follow_recipe(inputs: Inputs, work: Workdir) -> Json:
    settings, layout, base = inputs.settings, inputs.layout, inputs.base_tokenizer
    held_out = work.folder(
        "held-out", inputs.text_key, lambda out: write_json(out / "texts.json", inputs.choose_held_out())
    )
    texts = inputs.divide(read_json(held_out / "texts.json"))

    extend = partial(write_extension, str(settings.model), inputs.base, texts.training, settings.tokenizer)
    tokenizer_folder = work.folder("tokenizer", inputs.tokenizer_key, extend)
    expansion, tokenizer = Expansion.read(tokenizer_folder), Tokenizer(tokenizer_folder)
    folders = {
        work.step_folder("tokens", inputs.tokenizer_key) / source.name: source for source in texts.training
    }
    corpus = Corpus(texts.training, build_caches(folders, tokenizer), tokenizer.start_id, tokenizer.end_id)

    scores, stages, records = {}, {}, []

    def score(
        point: str, key: str, model: Decoder, encoder: Tokenizer = tokenizer, size: int = settings.eval_bytes
    ) -> None:
        scores[point] = work.record(
            f"score-{point}", key, lambda: _score(inputs, texts.evaluation, size, point, encoder, model)
        )

    def validate(model: Decoder) -> dict[str, float]:
        found = _score(inputs, texts.validation, settings.eval_bytes, "validation", tokenizer, model)
        return {name: each["bits_per_byte"] for name, each in found.items()}

    model = (
        inputs.checkpoint.load(layout.mesh)
        if inputs.checkpoint
        else random_model(inputs.spec, layout.mesh, settings.seed)
    )
    score("base", inputs.model_key, add_rows(model, base.size, {}), base)
    model = add_rows(model, expansion.base_size, {token.id: token.pieces for token in expansion.tokens})
    point, key = "swap", digest(inputs.model_key, inputs.tokenizer_key)
    score("old-ids", key, model, base, _PROBE_BYTES)

    for name in settings.stages:
        if stage_steps(model, name, settings, corpus):
            score(point, key, model)
            point, key = name, inputs.stage_key(name)
            stage = StageRun(model, name, settings, corpus, layout, validate)
            del model  # So that weights which get float32 masters are freed.
            model, stages[name], stage_records = stage.run(work.step_folder(name, key))
            records += stage_records

    exported = work.write_model(
        partial(write_model, model, inputs.base, tokenizer_folder, inputs.export_dtype)
    )
    score(point, digest(key, inputs.export_dtype), Checkpoint(exported).load(layout.mesh))
    results = compile_results(inputs, expansion, texts.evaluation, tokenizer, scores, stages)
    return work.finish(results, "".join(json.dumps(record) + "\n" for record in records).encode())
