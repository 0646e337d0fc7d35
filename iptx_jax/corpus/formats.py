"""Reads the documents of one file, in the format that its name gives."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from iptx_jax.errors import UserError

MAX_LINE_CHARS = 64 * 2**20
_WHOLE_FILE_CHARS = 2**20
_HEADER_SEARCH_LINES = 50
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_NO_DELIMITER = "\x1f"


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, compressed or not, with their ends turned into \\n."""
    number = 0
    stream = pa.input_stream(str(path), compression=_COMPRESSIONS.get(path.suffix.lower()))
    # Bad bytes become surrogates here, so that the check below can name their line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            while line := file.readline(MAX_LINE_CHARS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARS:
                    raise UserError(f"{path}, line {number}: over {MAX_LINE_CHARS:,} characters; split it up")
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


def _fold(name: str) -> str:
    return name.strip().casefold()


def find_column(names: Iterable[str], column: str, where: object) -> str:
    names = list(names)
    matches = [name for name in names if name == column] or [n for n in names if _fold(n) == _fold(column)]
    if len(matches) > 1:
        raise UserError(f"{where}: several columns are named '{column}'; rename all but one")
    if not matches:
        raise UserError(f"{where}: no column '{column}' among {names[:10]}; name the right one with --column")
    return matches[0]


def as_text(value: Any, where: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found {type(value).__name__}; name a text column with --column")
    if not _is_unicode(value):
        raise UserError(f"{where}: the text is not valid Unicode; mend or remove it")
    return value


def _read_text_lines(path: Path, column: str) -> Iterator[str]:
    return (line.removesuffix("\n") for line in read_lines(path))


def _read_whole_file(path: Path, column: str) -> Iterator[str]:
    document = io.StringIO()
    for line in read_lines(path):
        document.write(line)
        if document.tell() >= _WHOLE_FILE_CHARS:
            yield document.getvalue()
            document = io.StringIO()
    yield document.getvalue()


def _read_json_lines(path: Path, column: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(path), start=1):
        if line.isspace():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except ValueError as error:
            raise UserError(f"{where}: broken JSON ({error.args[0]}); write one object a line") from error
        if not isinstance(record, dict):
            raise UserError(f'{where}: not a JSON object; write one {{"{column}": ...}} a line')
        yield as_text(record[find_column(record, column, where)], where)


def _find_header(lines: list[str], column: str, path: Path) -> tuple[int, str]:
    """The header's line index and delimiter: titles may stand above it, and the separator varies by locale."""
    alone = None
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            cells = [_fold(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if _fold(column) in cells and len(cells) > 1:
                return index, delimiter
            if cells == [_fold(column)] and alone is None:
                alone = index
        # A lone name is the header of a one-column file, unless it is a title just above the real header.
        if alone is not None and index > alone and line.strip():
            break
    if alone is None:
        raise UserError(
            f"{path}: no column '{column}' in the first {len(lines)} lines, which start "
            f"{lines[0].strip()[:60]!r}; name the right one with --column"
        )
    return alone, _NO_DELIMITER


def _read_csv(path: Path, column: str) -> Iterator[str]:
    csv.field_size_limit(MAX_LINE_CHARS)
    lines = read_lines(path)
    if not (head := list(itertools.islice(lines, _HEADER_SEARCH_LINES))):
        return
    skipped, delimiter = _find_header(head, column, path)
    padded = f"{delimiter} " in head[skipped]  # Otherwise a cell's leading spaces are part of its text.
    rows = csv.reader(itertools.chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    try:
        header = next(rows)
        index = header.index(find_column(header, column, path))
        for row in rows:
            if not "".join(row).strip() or row == header:
                continue
            if len(row) <= index or any(row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            yield row[index]
    except csv.Error as error:
        raise UserError(f"{path}, line {skipped + rows.line_num}: {error}; check its quoting") from error


def _read_parquet(path: Path, column: str) -> Iterator[str]:
    from pyarrow import parquet  # Slow to import.

    try:
        with parquet.ParquetFile(path) as file:
            name = find_column(file.schema_arrow.names, column, path)
            for batch in file.iter_batches(batch_size=1024, columns=[name]):
                yield from (as_text(value, path) for value in batch.column(0).to_pylist())
    except pa.ArrowInvalid as error:
        raise UserError(f"{path}: not a whole Parquet file ({error}); get it again") from error


_CODE_AND_MARKUP = (
    ".md .markdown .rst .tex .html .htm .xml .yaml .yml .toml .py .c .h .cc .cpp .hpp .cs .go .java .js .jsx "
    ".ts .tsx .kt .lua .php .r .rb .rs .scala .sh .sql .swift"
)
READERS: dict[str, Callable[[Path, str], Iterator[str]]] = {
    **dict.fromkeys([".txt", ".text"], _read_text_lines),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json_lines),
    **dict.fromkeys([".csv", ".tsv"], _read_csv),
    ".parquet": _read_parquet,
    **dict.fromkeys(_CODE_AND_MARKUP.split(), _read_whole_file),
}


def format_suffix(path: Path) -> str:
    """The suffix that names the format, under any compression."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def read_file(path: Path, column: str) -> Iterator[str]:
    return READERS.get(format_suffix(path), _read_text_lines)(path, column)
