"""Checked lines, columns and cells: what the readers of every format share."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from iptx_jax.corpus import conversation
from iptx_jax.errors import UserError
from iptx_jax.storage import Json

MAX_CHARACTERS = 64 * 2**20  # Of a line, and of a document.
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, compressed or not, with their ends turned into \\n."""
    number = 0
    stream = pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower()))
    # Bad bytes become surrogates here, so that the check below can name their line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            while line := file.readline(MAX_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_CHARACTERS:
                    raise UserError(f"{path}, line {number}: over {MAX_CHARACTERS:,} characters; split it up")
                if "\0" in line or not _is_unicode(line):
                    raise UserError(f"{path}, line {number}: not UTF-8, or has a NUL; save the file as UTF-8 text")
                yield line
        except OSError as error:
            raise UserError(f"{path}, line {number + 1}: cut off or damaged ({error}); get it again") from error


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def fold(name: str) -> str:
    return name.strip().casefold()


def find_column(names: Iterable[str], column: str, where: object) -> str:
    names = list(names)
    matches = [name for name in names if name == column] or [n for n in names if fold(n) == fold(column)]
    if len(matches) > 1:
        raise UserError(f"{where}: several columns are named '{column}'; rename all but one")
    if not matches and column == "text":
        matches = [name for name in names if fold(name) == conversation.COLUMN]
    if not matches:
        raise UserError(f"{where}: no column '{column}' among {names[:10]}; name the right one with --column")
    return matches[0]


def as_text(value: Any, where: object, record: Json | None = None) -> str:
    """`record` is the value's whole row, where a conversation's tools are."""
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        tools = next((cell for name, cell in (record or {}).items() if fold(name) == conversation.TOOLS), None)
        value = conversation.read_conversation(value, tools, where)
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found {type(value).__name__}; name a text column with --column")
    if len(value) > MAX_CHARACTERS:
        raise UserError(f"{where}: over {MAX_CHARACTERS:,} characters; split it up")
    if not _is_unicode(value):
        raise UserError(f"{where}: the text is not valid Unicode; mend or remove it")
    return value
