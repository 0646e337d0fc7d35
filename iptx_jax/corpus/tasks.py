"""Reads a multiple-choice task: a context, its choices and the right one's index on each line."""

from pathlib import Path
from typing import NamedTuple

import regex

from iptx_jax.corpus.formats import read_records
from iptx_jax.corpus.sources import document_hash
from iptx_jax.corpus.text import as_text, fold
from iptx_jax.errors import UserError
from iptx_jax.hub import Location
from iptx_jax.storage import Json

_FORM = '{"context": "...", "choices": ["...", "..."], "label": 0}'
_NO_SPACE_AFTER = regex.compile(r"[\s\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\uff00-\uffef]")


class Item(NamedTuple):
    context: str
    choices: list[str]
    label: int
    separator: str = ""  # Between the context and a choice.


def _read_item(record: Json, where: str) -> Item:
    fields = {fold(key): value for key, value in record.items()}
    context, choices, label = fields.get("context"), fields.get("choices"), str(fields.get("label")).strip()
    if not (isinstance(context, str) and isinstance(choices, list) and len(choices) > 1):
        raise UserError(f"{where}: no context, or under two choices; write each line as {_FORM}")
    if not all(isinstance(choice, str) and as_text(choice, where) for choice in choices):
        raise UserError(f"{where}: a choice is empty or not text; write each line as {_FORM}")
    if label.removesuffix(".0") not in map(str, range(len(choices))):
        raise UserError(f"{where}: label {label} is not one of the {len(choices)} choices; count them from 0")
    joined = not context or _NO_SPACE_AFTER.match(context[-1]) or all(choice[0].isspace() for choice in choices)
    return Item(as_text(context, where), choices, int(float(label)), "" if joined else " ")


def read_task(location: Location, limit: int) -> list[Item]:
    """A larger task is sampled, by content, so that every model gets the same items."""
    path = Path(location).expanduser()
    if not path.is_file():
        raise UserError(f"no task file at '{location}'; check the path")
    if not (items := [_read_item(record, where) for record, where in read_records(path, _FORM)]):
        raise UserError(f"{path} is empty; write each line as {_FORM}")
    return items if len(items) <= limit else sorted(items, key=lambda item: document_hash(item.context))[:limit]
