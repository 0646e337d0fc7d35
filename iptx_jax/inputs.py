"""A run's inputs: checked before any long work, hashed, and divided into training and evaluation text."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from iptx_jax.corpus.conversation import from_json, to_json
from iptx_jax.corpus.held_out import hold_out, lowest_hashes
from iptx_jax.corpus.sources import Source, copy_hash, open_sources
from iptx_jax.corpus.tasks import read_task
from iptx_jax.corpus.term_lists import read_terms
from iptx_jax.errors import UserError
from iptx_jax.hub import model_folder
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.families import read_config
from iptx_jax.models.layout import choose_layout
from iptx_jax.models.loading import Checkpoint, random_model, weight_files
from iptx_jax.settings import PLAIN_STAGE, RunSettings, Stage
from iptx_jax.storage import Json, digest, digest_files, read_versioned, write_json
from iptx_jax.tokenizer.folder import TOKENIZER_FILES, Tokenizer
from iptx_jax.tokenizer.runtimes import transformers_obstacle
from iptx_jax.tokenizer.splitting import Splitter
from iptx_jax.tokenizer.vocabulary import read_vocabulary

FORMAT_VERSION = 1

type Texts = dict[str, list[str]]  # Documents by source name.


@dataclass(frozen=True)
class Division:
    evaluation: Texts
    validation: Texts  # For early stopping, which must not see the evaluation text.
    training: list[Source]


def _hashes(*texts: Texts) -> frozenset[int]:
    return frozenset(copy_hash(text) for each in texts for documents in each.values() for text in documents)


def _each(convert: Callable[[Any], Any], texts: Texts) -> Texts:
    return {name: list(map(convert, documents)) for name, documents in texts.items()}


def _stage_values(stage: Stage) -> Json:
    """A choice that is switched off leaves the key as it was in folders from before that choice."""
    return {key: value for key, value in asdict(stage).items() if (key, value) not in PLAIN_STAGE.items()}


class Inputs:
    def __init__(self, settings: RunSettings) -> None:
        if not settings.data:
            hint = " that uses the terms, or run `iptx extend` for a tokenizer alone"
            raise UserError(f"no text to train on; give --data NAME=PATH{hint if settings.tokenizer.terms else ''}")
        if not settings.model:
            raise UserError("no model to adapt; give --model NAME or --model FOLDER")
        self.settings = settings
        self.sources = open_sources(settings.data, settings.keep, settings.weights, settings.columns)
        if unknown := settings.held_out.keys() - {source.name for source in self.sources}:
            raise UserError(f"--held-out names '{min(unknown)}', but no --data or --keep source has that name")
        columns = {name: column for name, column in settings.columns.items() if name in settings.held_out}
        self._given = {source.name: source for source in open_sources(settings.held_out, columns=columns)}
        self._terms = read_terms(settings.tokenizer.terms) if settings.tokenizer.terms else []
        checks = settings.checks
        self.tasks = {name: read_task(path, checks.task_items) for name, path in checks.tasks.items()}
        self.cloze_terms = read_terms(checks.cloze_terms) if checks.cloze_terms else self._terms

        self.base = model_folder(settings.model)
        _, self.spec = read_config(self.base)
        if self.spec.tied and settings.init.head not in (None, settings.init.input):
            raise UserError(f"init.head is set, but {settings.model} ties its head to its input rows; set init.input")
        self.base_vocabulary = read_vocabulary(self.base)
        Splitter(self.base_vocabulary)  # Refuses a tokenizer that cannot be extended.
        obstacle = transformers_obstacle(self.base) if settings.tokenizer.runtime == "transformers" else None
        if obstacle and settings.tokenizer.split in ("marks", "phrases"):
            raise UserError(f"the export would not tokenise as it was trained: {obstacle}; use --split keep")
        self.base_tokenizer = Tokenizer(self.base)
        self.base_tokenizer.encode_documents([next(source.documents()) for source in self.sources])  # Tries the chats.
        self.layout = choose_layout(settings, self.spec)
        if settings.seq_len > self.spec.context:
            raise UserError(
                f"seq_len is {settings.seq_len}, beyond the model's {self.spec.context} positions; lower it"
            )
        if settings.seq_len % self.layout.mesh.shape["tensor"]:
            raise UserError(f"seq_len is {settings.seq_len}; it must be a multiple of mesh.tensor")
        self.checkpoint = None if settings.random_start else Checkpoint(model_folder(settings.model, weights=True))

    def load_model(self) -> Decoder:
        mesh = self.layout.mesh
        return self.checkpoint.load(mesh) if self.checkpoint else random_model(self.spec, mesh, self.settings.seed)

    @property
    def export_dtype(self) -> str:
        if self.settings.export_dtype != "base":
            return self.settings.export_dtype
        return self.checkpoint.dtype if self.checkpoint else "float32"

    @property
    def _validates(self) -> bool:
        return any(stage.validate_every for stage in self.settings.stages.values())

    @cached_property
    def text_key(self) -> str:
        sources = [(source.name, source.kept, source.fingerprint()) for source in self.sources]
        given = {name: source.fingerprint() for name, source in self._given.items()}
        return digest(sources, given, self.settings.eval_bytes, self._validates)

    @cached_property
    def _base_files_key(self) -> str:
        names = ("config.json", "generation_config.json", *TOKENIZER_FILES)
        return digest_files(path for name in names if (path := self.base / name).is_file())

    @cached_property
    def tokenizer_key(self) -> str:
        options = asdict(self.settings.tokenizer) | {"terms": self._terms}
        return digest(self.text_key, self._base_files_key, options, [source.weight for source in self.sources])

    @cached_property
    def model_key(self) -> str:
        weights = digest_files(weight_files(self.checkpoint.folder)) if self.checkpoint else self.settings.seed
        return digest(self._base_files_key, weights, self.settings.compute_dtype, self.text_key)

    @property
    def swap_key(self) -> str:
        init = self.settings.init
        kinds = init.input, init.head or init.input
        key = digest(self.model_key, self.tokenizer_key, kinds, self.settings.seed if "random" in kinds else None)
        return digest(key, "calibrated") if init.calibrate else key

    def stage_key(self, name: str) -> str:
        """Leaves out the hardware and `checkpoint_every`, so that a run resumes under others."""
        settings, stages = self.settings, list(self.settings.stages)
        so_far = [_stage_values(settings.stages[each]) for each in stages[: stages.index(name) + 1]]
        return digest(self.swap_key, so_far, settings.batch_size, settings.seq_len, settings.seed)

    @property
    def key(self) -> str:
        checks = self.settings.checks
        measured = self.tasks, self.cloze_terms, checks.cloze_items, checks.samples
        return digest(self.stage_key("stage2"), self.export_dtype, measured)

    @cached_property
    def _given_hashes(self) -> frozenset[int]:
        return frozenset(copy_hash(text) for source in self._given.values() for text in source.documents())

    def write_held_out(self, folder: Path) -> None:
        size = self.settings.eval_bytes
        evaluation = {name: lowest_hashes([source], size)[0] for name, source in self._given.items()}
        evaluation |= {source.name: hold_out(source, size) for source in self.sources if source.name not in evaluation}
        taken = _hashes(evaluation) | self._given_hashes
        validation = {
            each.name: hold_out(replace(each, excluded=taken), size) for each in self.sources if self._validates
        }
        content = {"evaluation": _each(to_json, evaluation), "validation": _each(to_json, validation)}
        write_json(folder / "texts.json", {"format_version": FORMAT_VERSION, **content})

    def divide(self, folder: Path) -> Division:
        held_out = read_versioned(folder / "texts.json", FORMAT_VERSION)
        evaluation, validation = (_each(from_json, held_out[part]) for part in ("evaluation", "validation"))
        excluded = _hashes(evaluation, validation) | self._given_hashes
        training = [replace(source, excluded=excluded) for source in self.sources]
        for source in training:
            if next(source.documents(), None) is None:
                raise UserError(f"every document of {source.location} is held out; give '{source.name}' other text")
        return Division(evaluation, validation, training)
