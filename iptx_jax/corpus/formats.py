"""Reads the documents of one file, in the format that its name gives."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from iptx_jax.corpus.conversation import TOOLS
from iptx_jax.corpus.delimited import read_delimited
from iptx_jax.corpus.text import COMPRESSIONS, as_text, find_column, fold, read_lines
from iptx_jax.errors import UserError
from iptx_jax.storage import Json

_WHOLE_FILE_CHARS = 2**20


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


def read_records(path: Path, form: str) -> Iterator[tuple[Json, str]]:
    """Each line's object, and where it is. `form` shows a good line."""
    for number, line in enumerate(read_lines(path), start=1):
        if line.isspace():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where}: broken JSON ({error.args[0]}); write one object a line") from error
        if not isinstance(record, dict):
            raise UserError(f"{where}: not a JSON object; write one {form} a line")
        yield record, where


def _read_json_lines(path: Path, column: str) -> Iterator[str]:
    for record, where in read_records(path, f'{{"{column}": ...}}'):
        yield as_text(record[find_column(record, column, where)], where, record)


def _read_parquet(path: Path, column: str) -> Iterator[str]:
    from pyarrow import parquet  # Slow to import.

    try:
        with parquet.ParquetFile(path) as file:
            name = find_column(file.schema_arrow.names, column, path)
            names = [each for each in file.schema_arrow.names if each == name or fold(each) == TOOLS]
            records = (record for batch in file.iter_batches(1024, columns=names) for record in batch.to_pylist())
            for row, record in enumerate(records, start=1):
                yield as_text(record[name], f"{path}, row {row}", record)
    except (pa.ArrowInvalid, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: not a whole Parquet file ({error}); get it again") from error


_CODE_AND_MARKUP = (
    ".md .markdown .rst .tex .html .htm .xml .yaml .yml .toml .py .c .h .cc .cpp .hpp .cs .go .java .js .jsx "
    ".ts .tsx .kt .lua .php .r .rb .rs .scala .sh .sql .swift"
)
READERS: dict[str, Callable[[Path, str], Iterator[str]]] = {
    **dict.fromkeys([".txt", ".text"], _read_text_lines),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json_lines),
    **dict.fromkeys([".csv", ".tsv"], read_delimited),
    ".parquet": _read_parquet,
    **dict.fromkeys(_CODE_AND_MARKUP.split(), _read_whole_file),
}


def format_suffix(path: Path) -> str:
    """The suffix that names the format, under any compression."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def read_file(path: Path, column: str) -> Iterator[str]:
    return READERS.get(format_suffix(path), _read_text_lines)(path, column)
