"""`iptx run`: the recipe, from a base model and text to an expanded model and its results."""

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
from iptx_jax.adapt.metrics import as_json_lines
from iptx_jax.adapt.rows import add_rows
from iptx_jax.config import resolve
from iptx_jax.console import describe_runtimes, say
from iptx_jax.export import model_card
from iptx_jax.export.hugging_face import write_model
from iptx_jax.hub import Location
from iptx_jax.inputs import Inputs
from iptx_jax.models.loading import Checkpoint
from iptx_jax.results import Scoreboard
from iptx_jax.storage import Json, check_outside, digest, is_remote
from iptx_jax.tokenizer.chat import read_template
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.extend import write_extension
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.workdir import Workdir, check_workdir, locate, open_workdir


def run(workdir: Location, config: ConfigDict | Mapping[str, Any]) -> Json:
    """Runs the recipe in `workdir`, or goes on with it, and returns what results.json holds."""
    settings, root = resolve(config), locate(workdir)
    check_workdir(root)
    inputs = Inputs(settings)
    if not is_remote(root):
        check_outside(Path(root), inputs.base)
    with open_workdir(root) as work, jax.set_mesh(inputs.layout.mesh):
        return work.begin(inputs.key, asdict(settings)) or _follow_recipe(inputs, work)


def _follow_recipe(inputs: Inputs, work: Workdir) -> Json:
    settings, layout = inputs.settings, inputs.layout
    texts = inputs.divide(work.folder("held-out", inputs.text_key, inputs.write_held_out))

    extend = partial(write_extension, str(settings.model), inputs.base, texts.training, settings.tokenizer)
    extended = work.folder("tokenizer", inputs.tokenizer_key, extend)
    expansion, tokenizer = Expansion.read(extended), Tokenizer(extended)
    say("\n".join([describe_runtimes(expansion.runtimes), *expansion.notes]))  # While stopping is cheap.
    folders = {work.step_folder("tokens", inputs.tokenizer_key) / source.name: source for source in texts.training}
    corpus = Corpus(texts.training, build_caches(folders, tokenizer), tokenizer.start_id, tokenizer.end_id)

    model, board = inputs.load_model(), Scoreboard(inputs, work, texts, tokenizer)
    board.score("base", inputs.model_key, add_rows(model, expansion.base_size, {}))
    model = add_rows(model, expansion.base_size, {token.id: token.pieces for token in expansion.tokens})
    point, key = "swap", digest(inputs.model_key, inputs.tokenizer_key)
    board.score("old-ids", key, model)

    stages, records = {}, []
    for name in settings.stages:
        if stage_steps(model, name, settings, corpus):
            board.score(point, key, model)  # The last point waits, to be scored as it is stored.
            point, key = name, inputs.stage_key(name)
            stage = StageRun(model, name, settings, corpus, layout)
            del model  # So that weights which get float32 masters are freed.
            model, stages[name], stage_records = stage.run(work.step_folder(name, key), board.validate)
            records += stage_records

    exported = work.write_model(partial(write_model, model, inputs.base, extended, inputs.export_dtype))
    board.score(point, digest(key, inputs.export_dtype), Checkpoint(exported).load(layout.mesh))
    results = board.results(expansion, stages)
    card = model_card.render_card(results, chats=read_template(extended) is not None)
    return work.finish(
        results, {"metrics.jsonl": as_json_lines(records), f"model/{model_card.FILE_NAME}": card.encode()}
    )
