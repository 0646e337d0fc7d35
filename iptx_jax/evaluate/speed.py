"""`iptx speed`: two models in llama.cpp at batch 1, taking turns on the same text."""

import itertools
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import gguf
import joblib

from iptx_jax.console import say, track
from iptx_jax.corpus.held_out import sample_text
from iptx_jax.corpus.sources import Locations, open_sources
from iptx_jax.errors import UserError
from iptx_jax.evaluate.engines import CONTEXT, Binding, Completion, Programs, Session, find_engine
from iptx_jax.export.gguf_file import export_gguf
from iptx_jax.export.gguf_model import TOKEN_TABLES, usable_context
from iptx_jax.export.gguf_tokenizer import check_tokenizer
from iptx_jax.hub import Location, model_folder
from iptx_jax.models.families import read_config
from iptx_jax.settings import DEFAULT_EVAL_LIMIT, DEFAULT_TIMED_TOKENS, GGUF_TYPES, check_range
from iptx_jax.storage import Json
from iptx_jax.tokenizer.folder import Tokenizer

_TURN_TOKENS = 128  # The base's, in a prompt and again after it.
_KV_BYTES = 2  # llama.cpp's cache is float16.


@dataclass
class _Contender:
    name: Location
    turns: dict[str, list[tuple[int, Completion]]] = field(default_factory=dict)  # With each prompt's length.

    def __post_init__(self) -> None:
        folder = model_folder(self.name)
        self.tokenizer, self.spec = Tokenizer(folder), read_config(folder)[1]
        check_tokenizer(self.tokenizer, inexact=True)  # Ids are what llama.cpp is given here.

    def convert(self, engine: Binding | Programs, kind: str, out: Path) -> Path:
        say(f"Converting {self.name} to {kind}")
        if kind in GGUF_TYPES:
            return export_gguf(self.name, out, kind, inexact=True)
        engine.quantise(full := export_gguf(self.name, out.with_name("full.gguf"), inexact=True), out, kind)
        full.unlink()
        return out

    def take_turn(self, session: Session, source: str, prompt: str, reference: str) -> None:
        """A step takes as long whichever token it picks, so this times the reference too."""
        (ids,), (following,) = self.tokenizer.encode([prompt], True), self.tokenizer.encode([reference])
        room = min(CONTEXT, usable_context(self.spec)) // 2 - 1
        ids, count = ids[-room:], min(room, len(following))
        self.turns.setdefault(source, []).append((len(ids), session.complete(ids, count)))

    def figures(self, source: str, texts: list[str]) -> Json:
        if not (timed := [turn for turn in self.turns[source] if turn[1].steps]):
            raise UserError(f"{self.name} writes no valid UTF-8, which stops llama-server; use llama-cpp-python")
        spec, (prompts, turns) = self.spec, zip(*timed, strict=True)
        speed = sum(turn.steps for turn in turns) / sum(turn.decode_seconds for turn in turns)
        characters_a_token = sum(map(len, texts)) / sum(map(len, self.tokenizer.encode(texts)))
        own_characters_a_token = sum(len(turn.text) for turn in turns) / max(1, sum(x.text_tokens for x in turns))
        kv_bytes = 2 * _KV_BYTES * spec.kv_heads * spec.head_width * sum(x.mixer == "attention" for x in spec.layers)
        return {
            "tokens_per_prompt": fmean(prompts),
            "prefill_seconds": fmean(turn.prefill_seconds for turn in turns),
            "tokens_per_second": speed,
            "reference_characters_per_second": speed * characters_a_token,
            "own_characters_per_second": speed * own_characters_a_token,
            "kv_bytes_per_1000_characters": 1000 * kv_bytes / characters_a_token,
        }

    def memory(self, path: Path) -> Json:
        tables = (tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors if tensor.name in TOKEN_TABLES)
        return {
            "name": str(self.name),
            "vocabulary": self.tokenizer.size,
            "embedding_and_head_bytes": int(sum(tables)),
            "file_bytes": path.stat().st_size,
            "peak_memory_bytes": max(turn.memory for turns in self.turns.values() for _, turn in turns),
        }


def _prompts_and_references(texts: list[str], base: _Contender, tokens: int) -> list[tuple[str, str]]:
    """Consecutive stretches of the text, which are cut before a space where there is one."""
    text, turn = "\n".join(texts), min(_TURN_TOKENS, usable_context(base.spec) // 3)
    size = max(1, round(turn * len(text) / len(base.tokenizer.encode([text])[0])))
    cuts = [max(text.rfind(" ", at - size // 4, at), 0) or at for at in range(size, len(text) + 1, size)]
    stretches = [text[start:stop] for start, stop in itertools.pairwise([0, *cuts])]
    pairs = list(zip(stretches[::2], stretches[1::2], strict=False))
    wanted = -(-tokens // turn)
    return [pairs[index * len(pairs) // wanted] for index in range(wanted)] if pairs else []


def speed(
    base: Location,
    expanded: Location,
    data: Locations,
    columns: Mapping[str, str] | None = None,
    kind: str = "Q4_0",
    tokens: int = DEFAULT_TIMED_TOKENS,
    threads: int | None = None,
    llama_cpp: Location | None = None,
) -> Json:
    """Times about `tokens` of the base's tokens of each source, and the same text in the expanded model's.

    `llama_cpp` is the folder with llama.cpp's programs, for when the Python binding is not to be used.
    """
    threads, kind = threads or min(8, joblib.cpu_count(only_physical_cores=True)), kind.upper()
    check_range("tokens", tokens, 1)
    check_range("threads", threads, 1)
    engine, contenders = find_engine(llama_cpp), {"base": _Contender(base), "expanded": _Contender(expanded)}
    texts = {source.name: sample_text(source, DEFAULT_EVAL_LIMIT) for source in open_sources(data, columns=columns)}
    pairs = {name: _prompts_and_references(each, contenders["base"], tokens) for name, each in texts.items()}
    if short := [name for name in pairs if not pairs[name]]:
        raise UserError(f"{data[short[0]]} is too short to time; give '{short[0]}' a few paragraphs")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        files = {role: each.convert(engine, kind, Path(scratch) / f"{role}.gguf") for role, each in contenders.items()}
        sessions = {
            role: stack.enter_context(engine.open(files[role], threads, each.tokenizer.stop_ids))
            for role, each in contenders.items()
        }
        for session in sessions.values():
            session.complete([0] * 32, 8)  # Brings the weights into memory.
        for name, pair in track([(source, pair) for source, each in pairs.items() for pair in each], "Timing"):
            for role, contender in contenders.items():
                contender.take_turn(sessions[role], name, *pair)
        return {
            "engine": engine.name,
            "instruction_sets": sessions["base"].instruction_sets,
            "type": kind,
            "threads": threads,
            "models": {role: each.memory(files[role]) for role, each in contenders.items()},
            "sources": {
                name: {role: each.figures(name, texts[name]) for role, each in contenders.items()} for name in texts
            },
        }
