"""Reads a column of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from iptx_jax.corpus.text import MAX_CHARACTERS, find_column, fold, read_lines
from iptx_jax.errors import UserError

_HEADER_SEARCH_LINES = 50
_NO_DELIMITER = "\x1f"


def _find_header(lines: list[str], column: str) -> tuple[int, str] | None:
    """The header's line index and delimiter: titles may stand above it, and the separator varies by locale."""
    alone = None
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            cells = [fold(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if fold(column) in cells and len(cells) > 1:
                return index, delimiter
            if cells == [fold(column)] and alone is None:
                alone = index
        # A lone name is the header of a one-column file, unless it is a title just above the real header.
        if alone is not None and index > alone and line.strip():
            break
    return None if alone is None else (alone, _NO_DELIMITER)


def has_column(path: Path, column: str) -> bool:
    """For a file that need have no header. Below more than a title, a lone name is taken for a value."""
    head = [line for line in itertools.islice(read_lines(path), _HEADER_SEARCH_LINES) if line.strip()]
    found = _find_header(head, column)
    return found is not None and (found[0] <= 1 or found[1] != _NO_DELIMITER)


class _Rows:
    """A table's rows, from its header on.

    Tab-separated files are often written with no quoting at all. So a line that is a whole row, and is followed
    by another, is taken as it stands, even if one of its cells opens a quotation.
    """

    def __init__(self, lines: Iterable[str], delimiter: str) -> None:
        self._pairs, self._delimiter = itertools.pairwise(itertools.chain(lines, [""])), delimiter
        self.lines_read = 0

    def __iter__(self) -> Iterator[list[str]]:
        header = ""
        for line, following in self._pairs:
            header = header or line
            if self._delimiter == "\t" and header.count("\t") == line.count("\t") == (following or line).count("\t"):
                self.lines_read += 1
                yield [_unquote(cell) for cell in line.removesuffix("\n").split("\t")]
                continue
            padded = f"{self._delimiter} " in header  # Otherwise a cell's leading spaces are part of its text.
            rest = itertools.chain([line], (later for later, _ in self._pairs))
            reader = csv.reader(rest, delimiter=self._delimiter, skipinitialspace=padded, strict=True)
            try:
                row = next(reader)
            finally:
                self.lines_read += reader.line_num
            yield row


def _unquote(cell: str) -> str:
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if quoted else cell


def read_delimited(path: Path, column: str) -> Iterator[str]:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = read_lines(path)
    if not (head := list(itertools.islice(lines, _HEADER_SEARCH_LINES))):
        return
    if not (found := _find_header(head, column)):
        raise UserError(
            f"{path}: no column '{column}' in the first {len(head)} lines, which start "
            f"{head[0].strip()[:60]!r}; name the right one with --column"
        )
    skipped, delimiter = found
    table = _Rows(itertools.chain(head[skipped:], lines), delimiter)
    try:
        header = next(rows := iter(table))
        index = header.index(find_column(header, column, path))
        for row in rows:
            if not "".join(row).strip() or row == header:
                continue
            if len(row) <= index or any(row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            yield row[index]
    except csv.Error as error:
        raise UserError(f"{path}, line {skipped + table.lines_read}: {error}; check its quoting") from error
