"""Every setting, with its default and its valid range. docs/training.md and its neighbours explain them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from iptx_jax.errors import UserError

SPLITS = ("auto", "keep", "marks", "phrases")
RUNTIMES = ("transformers", "llama.cpp")
INITIALISERS = ("random", "zero", "mean", "pieces", "frequency", "length")
TRAINS = ("new_rows", "embeddings", "lora_embeddings", "lora_body", "feed_forward_outputs", "all")
LENGTH_UNITS = ("steps", "passes", "tokens")  # Of a stage. The first that is set counts.
PLAIN_STAGE = {"row_updates": "adamw", "soft_targets": False}
DEFAULT_NEW_TOKENS = 8192
LARGEST_PROFILE_SIZE = 65536
DEFAULT_EVAL_LIMIT = 1_000_000
DEFAULT_GENERATED_TOKENS = 128
DEFAULT_TIMED_TOKENS = 1000
GGUF_TYPES = ("F16", "Q8_0", "BF16", "F32")

_TOKENS_ALONE = 40e3


def check_range(key: str, value: float, low: float, high: float = math.inf) -> None:
    if not (low <= value <= high and math.isfinite(value)):
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{key} is {value}; it must be {allowed}")


def check_choice(key: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key} is {value!r}; choose one of {', '.join(choices)}")


def columns_by_source(columns: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """A column under the empty name is for every source that has none of its own."""
    named = {name: column for name, column in columns.items() if name}
    return dict.fromkeys(names, columns[""]) | named if "" in columns else named


@dataclass(frozen=True)
class TokenizerSettings:
    new_tokens: int | None = None
    terms: str | None = None
    split: str = "auto"
    runtime: str = "transformers"
    prune: bool = False
    guard: float = 0.02
    min_count: int = 2
    max_token_length: int = 32
    max_phrase_words: int = 3
    max_text_gb: float = 10.0
    memory_gb: float = 4.0

    def __post_init__(self) -> None:
        check_range("new_tokens", self.token_budget, 0, 1_000_000)
        check_choice("split", self.split, SPLITS)
        check_choice("runtime", self.runtime, RUNTIMES)
        check_range("guard", self.guard, 0)
        check_range("min_count", self.min_count, 1)
        check_range("max_token_length", self.max_token_length, 2)
        check_range("max_phrase_words", self.max_phrase_words, 2)
        check_range("max_text_gb", self.max_text_gb, 1e-9)
        check_range("memory_gb", self.memory_gb, 1)

    @property
    def token_budget(self) -> int:
        if self.new_tokens is not None:
            return self.new_tokens
        return 0 if self.terms else DEFAULT_NEW_TOKENS


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # Greedy.
    top_k: int = 0  # No limit.
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0)
        check_range("top_k", self.top_k, 0)
        check_range("top_p", self.top_p, 1e-9, 1)
        check_range("seed", self.seed, 0, 2**31 - 1)
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise UserError("top_k and top_p only apply to sampling; give a temperature too, such as 0.8")


@dataclass(frozen=True)
class Init:
    """How new rows start."""

    input: str = "pieces"
    head: str | None = None  # An untied head's, if not the same.
    calibrate: bool = True

    def __post_init__(self) -> None:
        check_choice("init.input", self.input, INITIALISERS)
        check_choice("init.head", self.head or self.input, INITIALISERS)


@dataclass(frozen=True)
class Checks:
    """What is measured besides bits per byte, on the base and on the finished model."""

    tasks: dict[str, str] = field(default_factory=dict)
    task_items: int = 1000
    cloze_items: int = 100
    cloze_terms: str | None = None
    samples: int = 16

    def __post_init__(self) -> None:
        check_range("checks.task_items", self.task_items, 1)
        check_range("checks.cloze_items", self.cloze_items, 0)
        check_range("checks.samples", self.samples, 0, 1024)


@dataclass(frozen=True)
class Stage:
    """What trains, at what rate, on what mixture, for how long."""

    trains: str
    learning_rate: float
    tokens: float | None
    passes: float | None = None
    steps: int | None = None
    new_row_rate: float | None = None
    row_updates: str = "shared"
    soft_targets: bool = True
    warmup: float = 0.05
    decay: str = "linear"
    weight_decay: float = 0.0
    adam_b2: float = 0.999
    clip_norm: float = 1.0
    keep_share: float = 0.125
    lora_rank: int = 16
    validate_every: int = 0
    patience: int = 3
    keep_tolerance: float = 0.02

    @property
    def unit(self) -> str | None:
        return next((unit for unit in LENGTH_UNITS if getattr(self, unit) is not None), None)

    @property
    def length(self) -> float:
        return getattr(self, self.unit) if self.unit else 0

    def count_steps(self, batch_tokens: int, pass_tokens: float) -> int:
        tokens_a_unit = {"steps": batch_tokens, "passes": pass_tokens}.get(self.unit or "tokens", 1)
        return math.ceil(self.length * tokens_a_unit / batch_tokens)

    @property
    def row_rate(self) -> float:
        return self.learning_rate if self.new_row_rate is None else self.new_row_rate

    def check(self, name: str) -> None:
        check_choice(f"{name}.row_updates", self.row_updates, ("shared", "adamw"))
        check_choice(f"{name}.trains", self.trains, TRAINS)
        check_choice(f"{name}.decay", self.decay, ("linear", "none"))
        for key, value in vars(self).items():
            if not isinstance(value, str | None):
                low = {"lora_rank": 1, "patience": 1, "clip_norm": 1e-9}.get(key, 0)
                high = {"warmup": 1, "keep_share": 1, "adam_b2": 0.99999}.get(key, math.inf)
                check_range(f"{name}.{key}", value, low, high)


@dataclass(frozen=True)
class MeshShape:
    """Devices along each axis. One axis may be -1, and takes those left over."""

    data: int = 1
    fsdp: int = -1
    expert: int = 1
    tensor: int = 1

    def sizes(self, devices: int) -> tuple[int, ...]:
        given = astuple(self)
        rest = devices // max(1, math.prod(size for size in given if size != -1))
        sizes = tuple(rest if size == -1 else size for size in given)
        if math.prod(sizes) != devices or min(sizes) < 1:
            raise UserError(f"mesh {vars(self)} does not fit {devices} devices; make the sizes multiply to that")
        return sizes


@dataclass(frozen=True)
class Hardware:
    """How the work is laid on the devices. None and "auto" follow the platform."""

    mesh: MeshShape = MeshShape()
    compute_dtype: str = "auto"
    kernels: str = "auto"
    remat: bool | None = None
    micro_batch_tokens: int | None = None
    loss_chunk: int | None = None

    def __post_init__(self) -> None:
        check_choice("compute_dtype", self.compute_dtype, ("auto", "float32", "bfloat16"))
        check_choice("kernels", self.kernels, ("auto", "plain"))
        for key in ("micro_batch_tokens", "loss_chunk"):
            if (value := getattr(self, key)) is not None:
                check_range(key, value, 1)


@dataclass(frozen=True)
class RunSettings(Hardware):
    model: str | None = None
    random_start: bool = False
    data: dict[str, str] = field(default_factory=dict)
    keep: dict[str, str] = field(default_factory=dict)
    held_out: dict[str, str] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    tokenizer: TokenizerSettings = TokenizerSettings()
    init: Init = Init()
    stage1: Stage = Stage("new_rows", learning_rate=4e-3, tokens=None, keep_share=0.1)
    stage2: Stage = Stage("feed_forward_outputs", learning_rate=5e-5, tokens=370e3, new_row_rate=2e-3)
    batch_size: int = 4
    seq_len: int = 256
    seed: int = 0
    checkpoint_every: int = 50
    eval_bytes: int = 24_000
    curve_points: int = 2
    checks: Checks = field(default_factory=Checks)
    export_dtype: str = "base"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, stage in self.stages.items():
            stage.check(name)
        for key in ("batch_size", "seq_len", "checkpoint_every", "eval_bytes"):
            check_range(key, getattr(self, key), 1)
        check_range("curve_points", self.curve_points, 0)
        check_range("seed", self.seed, 0, 2**31 - 1)
        check_choice("export_dtype", self.export_dtype, ("base", "float32", "bfloat16", "float16"))

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def stages(self) -> dict[str, Stage]:
        """Stage 2 trains the new rows too, and sooner without a stage 1. So that needs a length, unless it is alone."""
        alone = not self.stage1.unit and not self.stage2.length
        return {"stage1": replace(self.stage1, tokens=_TOKENS_ALONE) if alone else self.stage1, "stage2": self.stage2}
