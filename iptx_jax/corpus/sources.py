"""A source is a named stream of documents: a file, a folder, a glob or a TFDS data set."""

import glob
import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from iptx_jax.console import say
from iptx_jax.corpus import formats, tfds
from iptx_jax.errors import UserError
from iptx_jax.hub import Location
from iptx_jax.settings import check_range
from iptx_jax.storage import digest, digest_files

type Locations = Mapping[str, Location]

_PART_BYTES = 2**24
_MAX_PARTS = 8192


def document_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.strip().encode()).digest()[:8])


def copy_hash(text: str) -> int:
    """The same for copies that differ only in spacing, line ends or Unicode form."""
    return document_hash(unicodedata.normalize("NFC", " ".join(text.split())))


@dataclass(frozen=True)
class Source:
    name: str
    location: str
    files: tuple[Path, ...] = ()
    column: str = "text"
    weight: float = 1.0
    kept: bool = False  # Text to stay good at, not to get better at.
    excluded: frozenset[int] = frozenset()  # The `copy_hash` of each document to pass over.

    def documents(self) -> Iterator[str]:
        streams = (formats.read_file(path, self.column) for path in self.files)
        for stream in streams if self.files else [tfds.read_dataset(self.location, self.column)]:
            for text in stream:
                if text.strip() and not (self.excluded and copy_hash(text) in self.excluded):
                    yield text

    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files) if self.files else tfds.stored_bytes(self.location)

    def parts(self, max_bytes: float = math.inf) -> list[Source]:
        """The source in consecutive pieces that can be read apart. One file is never divided.

        A source of over `max_bytes` gives only evenly spaced pieces, of about that size together.
        """
        size = self.stored_bytes()
        part_bytes = max(_PART_BYTES, size // _MAX_PARTS)
        if self.files:
            sizes = [path.stat().st_size for path in self.files]
            starts = dict(zip(self.files, itertools.accumulate(sizes, initial=0), strict=False))
            groups = itertools.groupby(self.files, lambda path: starts[path] // part_bytes)
            parts = [replace(self, files=tuple(files)) for _, files in groups]
        else:
            parts = [replace(self, location=each) for each in tfds.divide(self.location, 1 + size // part_bytes)]
        return parts[:: max(1, math.ceil(size / max_bytes))]

    def fingerprint(self) -> str:
        """Changes whenever the stored documents could."""
        content = digest_files(self.files) if self.files else tfds.identify_dataset(self.location)
        return digest(content, [formats.format_suffix(path) for path in self.files], self.column)


def _files_in_folder(folder: Path) -> list[Path]:
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    unknown = {path for path in visible if formats.format_suffix(path) not in formats.READERS}
    if unknown and len(unknown) < len(visible):
        say(f"{folder}: passing over {len(unknown)} files of unknown type, such as {min(unknown).name}")
    return [path for path in visible if path not in unknown]


def _find_files(location: str) -> tuple[Path, ...]:
    path = Path(location).expanduser()
    # Path.glob takes no absolute pattern.
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not location or not matches:
        raise UserError(f"no file matches '{location}'; check the path")
    files = [file for match in matches for file in (_files_in_folder(match) if match.is_dir() else [match])]
    if not files:
        raise UserError(f"{location} holds no file of a known type; name the files with a glob, such as 'DIR/*'")
    return tuple(dict.fromkeys(files))


def open_sources(
    data: Locations,
    keep: Locations | None = None,
    weights: Mapping[str, float] | None = None,
    columns: Mapping[str, str] | None = None,
) -> list[Source]:
    """Checks every source as far as its first document, so that mistakes show before any long work."""
    keep, weights, columns = keep or {}, weights or {}, columns or {}
    if both := data.keys() & keep.keys():
        raise UserError(f"'{min(both)}' names both --data and --keep text; give each its own name")
    if unknown := (weights.keys() | columns.keys()) - data.keys() - keep.keys():
        raise UserError(f"a weight or column is given for '{min(unknown)}', but no source has that name")
    sources = []
    for name, location in {**data, **keep}.items():
        if not re.fullmatch(r"[^\s./\\=]+", name):
            raise UserError(f"source name '{name}' is empty or has a space, dot or slash; use one such as 'hi'")
        weight = weights.get(name, 1.0)
        check_range(f"the weight of '{name}'", weight, 0.001, 1000)
        files = () if str(location).startswith(tfds.PREFIX) else _find_files(str(location))
        source = Source(name, str(location), files, columns.get(name, "text"), weight, kept=name in keep)
        if next(source.documents(), None) is None:
            raise UserError(f"{location} is empty; give '{name}' a file with text in it")
        sources.append(source)
    return sources
