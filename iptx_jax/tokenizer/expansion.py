"""expansion.json: what was added to a tokenizer, and what that gained."""

from dataclasses import dataclass
from pathlib import Path

from iptx_jax.storage import read_versioned, write_json
from iptx_jax.tokenizer.terms import TermStatus
from iptx_jax.tokenizer.vocabulary import Vocabulary

FILE_NAME = "expansion.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class NewToken:
    id: int
    token: str  # As tokenizer.json spells it.
    text: str  # For reading. Part of a character shows as an escape.
    pieces: list[int]  # The base's ids that it stands for.
    count: int  # Its uses in the target text, under the extended tokenizer.


@dataclass(frozen=True)
class SourceSummary:
    kept: bool
    characters: int
    tokens_before: int
    tokens_after: int
    not_nfc: float  # Share of sampled lines.
    lines_changed: float | None  # Share of sampled lines, for kept text.


@dataclass(frozen=True)
class Expansion:
    base_model: str
    base_size: int
    size: int
    split: str
    split_reason: str
    runtimes: dict[str, str | None]  # Why each would give other ids, if it would.
    notes: list[str]
    sources: dict[str, SourceSummary]
    terms: list[TermStatus]
    pruned: list[str]
    tokens: list[NewToken]

    @property
    def new_ids(self) -> set[int]:
        return {token.id for token in self.tokens}

    def write(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **vars(self)}, compact=True)

    @classmethod
    def read(cls, folder: Path) -> Expansion:
        content = read_versioned(folder / FILE_NAME, FORMAT_VERSION)
        del content["format_version"]
        content["sources"] = {name: SourceSummary(**source) for name, source in content["sources"].items()}
        content["terms"] = [TermStatus(**term) for term in content["terms"]]
        content["tokens"] = [NewToken(**token) for token in content["tokens"]]
        return cls(**content)


def new_token_parts(base: Vocabulary, extended: Vocabulary) -> dict[int, list[int]]:
    """For each new id, in order, the ids it is made of: its merge's two sides, or a character's bytes."""
    ids, byte_ids = extended.ids, base.byte_ids()
    sides = {left + right: [ids[left], ids[right]] for left, right in extended.merges[len(base.merges) :]}
    return {
        ids[token]: sides.get(token) or [byte_ids[byte] for byte in token.encode()]
        for token in extended.tokens[len(base) :]
    }


def old_pieces(base: Vocabulary, extended: Vocabulary) -> dict[str, list[int]]:
    pieces: dict[int, list[int]] = {}
    for token, parts in new_token_parts(base, extended).items():
        pieces[token] = [piece for part in parts for piece in pieces.get(part, [part])]
    return {extended.tokens[token]: found for token, found in pieces.items()}
