"""`iptx run`: the recipe, from a base model and text to an expanded model and its results."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import jax

from iptx_jax.adapt.cache import build_caches
from iptx_jax.adapt.calibration import calibrate
from iptx_jax.adapt.corpus import Corpus
from iptx_jax.adapt.loop import StageRun, stage_steps
from iptx_jax.adapt.metrics import as_json_lines
from iptx_jax.adapt.rows import add_rows, make_initialiser
from iptx_jax.config import Config, resolve
from iptx_jax.console import describe_runtimes, say
from iptx_jax.corpus.sources import Source
from iptx_jax.export import model_card
from iptx_jax.export.hugging_face import write_model
from iptx_jax.hub import Location
from iptx_jax.inputs import Inputs
from iptx_jax.migration import folder_settings
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.loading import Checkpoint
from iptx_jax.outputs import check_outside
from iptx_jax.report.pages import render_run
from iptx_jax.results import Scoreboard
from iptx_jax.settings import RunSettings
from iptx_jax.storage import AnyPath, Json, digest, is_remote
from iptx_jax.tokenizer.chat import read_template
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.extend import write_extension
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.workdir import Workdir, check_workdir, locate, open_workdir


def run(workdir: Location, config: Config) -> Json:
    """Runs the recipe in `workdir`, or goes on with it, and returns what results.json holds."""
    root = locate(workdir)
    return run_in(root, root / "steps", resolve(config))


def run_in(root: AnyPath, steps: AnyPath, settings: RunSettings) -> Json:
    """Other runs may share the folder `steps`."""
    check_workdir(root)
    settings, version = folder_settings(root, settings)
    inputs = Inputs(settings)
    if not is_remote(root):
        check_outside(Path(root), inputs.base)
    with open_workdir(root, steps) as work, jax.set_mesh(inputs.layout.mesh):
        return work.begin(inputs.key, {"format_version": version, **asdict(settings)}) or _follow_recipe(inputs, work)


def _extend(inputs: Inputs, work: Workdir, sources: list[Source], out: Path) -> None:
    def shelf(key: str, build: Callable[[Path], object]) -> Path:
        return work.folder("counts", digest(inputs.text_key, key), build)

    write_extension(str(inputs.settings.model), inputs.base, sources, inputs.settings.tokenizer, out, shelf)


def _swap(model: Decoder, inputs: Inputs, expansion: Expansion, corpus: Corpus) -> Decoder:
    init, pieces = inputs.settings.init, {token.id: token.pieces for token in expansion.tokens}
    targets = [cache for source, cache in zip(corpus.sources, corpus.caches, strict=True) if not source.kept]
    make = partial(
        make_initialiser, seed=inputs.settings.seed, pieces=pieces, base=inputs.base_vocabulary, caches=targets
    )
    model = add_rows(model, expansion.base_size, pieces, [make(init.input), make(init.head or init.input)])
    return calibrate(model, corpus, inputs.layout) if init.calibrate else model


def _follow_recipe(inputs: Inputs, work: Workdir) -> Json:
    settings, layout = inputs.settings, inputs.layout
    texts = inputs.divide(work.folder("held-out", inputs.text_key, inputs.write_held_out))

    extended = work.folder("tokenizer", inputs.tokenizer_key, partial(_extend, inputs, work, texts.training))
    expansion, tokenizer = Expansion.read(extended), Tokenizer(extended)
    say("\n".join([describe_runtimes(expansion.runtimes), *expansion.notes]))  # While stopping is cheap.
    with work.claim("tokens", inputs.tokenizer_key) as folder:
        caches = build_caches({folder / source.name: source for source in texts.training}, tokenizer)
    corpus = Corpus(texts.training, caches, tokenizer.start_id, tokenizer.end_id)

    model, board = inputs.load_model(), Scoreboard(inputs, work, texts, tokenizer, expansion)
    board.score_fully("base", inputs.model_key, add_rows(model, expansion.base_size, {}))
    model, point, key = _swap(model, inputs, expansion, corpus), "swap", inputs.swap_key
    board.score("old-ids", key, model)

    stages, records = {}, []
    for name in settings.stages:
        if stage_steps(model, name, settings, corpus):
            board.score(point, key, model)  # The last point waits, to be scored as it is stored.
            point, key = name, inputs.stage_key(name)
            stage = StageRun(model, name, settings, corpus, layout)
            del model  # So that weights which get float32 masters are freed.
            with work.claim(name, key) as folder:
                model, stages[name], stage_records = stage.run(folder, board.measure_in_training)
            records += stage_records

    exported = work.write_model(partial(write_model, model, inputs.base, extended, inputs.export_dtype))
    board.score_fully(point, digest(key, inputs.export_dtype), Checkpoint(exported).load(layout.mesh))
    results = board.results(stages, records)
    files = {
        "metrics.jsonl": as_json_lines(records),
        "report.html": render_run(results),
        f"model/{model_card.FILE_NAME}": model_card.render_card(results, bool(read_template(extended))).encode(),
    }
    return work.finish(results, files)
