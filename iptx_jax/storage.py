"""Versioned JSON, content hashes, and files and folders that appear whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import orjson

from iptx_jax.errors import UserError

type Json = dict[str, Any]
AnyPath = Any  # A pathlib path, or an etils one, which may be on gs://.

FREE_SPACE = "free some space and repeat the command"


def read_json(path: AnyPath) -> Json:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore or download it again") from error


def read_optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def check_version(content: Json, version: int, path: AnyPath) -> Json:
    if (found := content.get("format_version")) != version:
        raise UserError(f"{path} has format version {found}, and this release reads {version}; upgrade iptx_jax")
    return content


def read_versioned(path: AnyPath, version: int) -> Json:
    return check_version(read_json(path), version, path)


def is_remote(path: AnyPath) -> bool:
    return "://" in str(path)


@contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """The system's own error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(f"{path} could not be written ({error.strerror}); {FREE_SPACE}") from error


def _flush_to_disk(path: Path) -> None:
    """Or a machine that loses power may keep the new name without the contents."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` if the block ends well."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            _flush_to_disk(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that replaces `path` if the block ends well."""
    path = path.resolve()
    partial, replaced = (path.with_name(f".{path.name}.{kind}") for kind in ("partial", "replaced"))

    def clear() -> None:
        for each in (partial, replaced):
            shutil.rmtree(each, ignore_errors=True)

    clear()
    try:
        with writing(path):
            partial.mkdir(parents=True)
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                _flush_to_disk(file)
            if path.exists():
                path.rename(replaced)  # Deleting it in place could be cut short, and leave half of it.
            partial.rename(path)
    finally:
        clear()


def write_bytes(path: AnyPath, content: bytes) -> None:
    """Whole or not at all. An object store writes so anyway."""
    if is_remote(path):
        path.write_bytes(content)
        return
    with atomic_file(Path(path)) as partial:
        partial.write_bytes(content)


def write_json(path: AnyPath, content: Any, compact: bool = False) -> None:
    """`compact` is for vocabularies, which are large and not for reading."""
    if compact:
        write_bytes(path, orjson.dumps(content) + b"\n")
    else:
        write_bytes(path, json.dumps(content, ensure_ascii=False, indent=2, default=asdict).encode() + b"\n")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


@cache
def _digest_file(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    """Hashes contents, not dates, so that a copy on another machine still resumes. A process reads each once."""
    stamps = ((path, path.stat()) for path in paths)
    return digest([_digest_file(path, (x.st_ino, x.st_size, x.st_ctime_ns)) for path, x in stamps])
