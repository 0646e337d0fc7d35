"""Reads a list of terms: one a line, or a column of a spreadsheet."""

import re
from collections.abc import Iterator
from pathlib import Path

from iptx_jax.corpus.delimited import has_column, read_delimited
from iptx_jax.corpus.formats import READERS, format_suffix
from iptx_jax.corpus.text import read_lines
from iptx_jax.errors import UserError

MAX_TERM_CHARACTERS = 200
MAX_TERMS = 200_000

_COLUMNS = ("term", "terms")


def _cells(path: Path) -> Iterator[tuple[str, str]]:
    """Each term as written, and where it is."""
    is_table = READERS.get(format_suffix(path)) is read_delimited
    if is_table and (column := next((name for name in _COLUMNS if has_column(path, name)), None)):
        yield from ((cell, f"{path}, term {count}") for count, cell in enumerate(read_delimited(path, column), start=1))
        return
    for number, line in enumerate(read_lines(path), start=1):
        where = f"{path}, line {number}"
        if is_table:  # A spreadsheet pads its rows with separators, and may quote its cells.
            line = line.strip().strip(",;").strip('"')
            if re.search("[,;|]", line):
                raise UserError(f"{where}: has several cells; head the terms' column 'term'")
        yield line, where


def read_terms(location: str) -> list[str]:
    path = Path(location).expanduser()
    if not path.is_file():
        raise UserError(f"no terms file at '{location}'; check the path")
    if format_suffix(path) in (".json", ".jsonl", ".ndjson"):
        raise UserError(f"{path} is JSON; write one term a line in a text file, or a CSV column named 'term'")
    terms = []
    for cell, where in _cells(path):
        if len(term := cell.strip()) > MAX_TERM_CHARACTERS or re.search("[\t\n]", term):
            raise UserError(f"{where}: has a tab or over {MAX_TERM_CHARACTERS} characters; write one term a line")
        terms += [term] if term else []
        if len(terms) > MAX_TERMS:
            raise UserError(f"{where}: over {MAX_TERMS:,} terms; for so many words, learn merges from --data")
    if not terms:
        raise UserError(f"{path} is empty; write one term a line")
    return terms
