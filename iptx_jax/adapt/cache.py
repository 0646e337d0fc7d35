"""The token cache: a source's documents as one long row of int32 ids, in shards that all hosts write."""

import bisect
import itertools
from collections.abc import Mapping
from functools import lru_cache

import fsspec
import jax
import numpy as np

from iptx_jax.console import track
from iptx_jax.corpus.sources import Source
from iptx_jax.hosts import wait_for
from iptx_jax.storage import AnyPath, is_remote, read_versioned, write_bytes, write_json
from iptx_jax.tokenizer.library import Encoder

FORMAT_VERSION = 1
BOUNDARY = -1  # Stands before each document.

_SHARD_CHARACTERS = 2**23
_DOCUMENTS_AT_ONCE = 256
_ID = np.dtype("<i4")


@lru_cache(maxsize=512)  # Each map holds a file open.
def _mapped(path: str) -> np.ndarray:
    return np.asarray(np.memmap(path, _ID, "r"))


class TokenCache:
    def __init__(self, shards: list[AnyPath]) -> None:
        self._shards = [str(path) for path in shards]
        self.remote = is_remote(shards[0])
        self._starts = [0, *itertools.accumulate(path.stat().length // _ID.itemsize for path in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _slice(self, shard: int, start: int, stop: int) -> np.ndarray:
        path = self._shards[shard]
        if not self.remote:
            return _mapped(path)[start:stop]
        files, name = fsspec.url_to_fs(path)
        return np.frombuffer(files.cat_file(name, start * _ID.itemsize, stop * _ID.itemsize), _ID)

    def read(self, start: int, length: int) -> np.ndarray:
        """Goes on from the beginning when it reaches the end."""
        pieces = []
        while length:
            start %= len(self)
            shard = bisect.bisect_right(self._starts, start) - 1
            taken, offset = min(length, self._starts[shard + 1] - start), start - self._starts[shard]
            pieces.append(self._slice(shard, offset, offset + taken))
            start, length = start + taken, length - taken
        return np.concatenate(pieces)


def _encode(documents: list[str], encoder: Encoder) -> bytes:
    pieces = []
    for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        pieces += [
            np.array([BOUNDARY, *ids], _ID) for ids in encoder.encode(documents[first : first + _DOCUMENTS_AT_ONCE])
        ]
    return np.concatenate(pieces).tobytes()


def _listing(folder: AnyPath, part: int) -> AnyPath:
    return folder / f"part-{part:05}.json"


def _shard(folder: AnyPath, part: int, block: int) -> AnyPath:
    return folder / f"part-{part:05}-{block:05}.bin"


def _is_whole(folder: AnyPath, part: int) -> bool:
    listing = _listing(folder, part)
    if not listing.exists():
        return False
    return all(
        _shard(folder, part, block).exists() for block in range(read_versioned(listing, FORMAT_VERSION)["shards"])
    )


def build_caches(sources: Mapping[AnyPath, Source], encoder: Encoder) -> list[TokenCache]:
    """Writes what is missing in each source's folder. The shards are the same on any number of hosts."""
    host, hosts = jax.process_index(), jax.process_count()
    parts = [(folder, index, part) for folder, source in sources.items() for index, part in enumerate(source.parts())]
    # A part can only be read from its start, so hosts share one only if some would otherwise be idle.
    sharing = len(parts) < hosts
    for number, (folder, index, part) in track(list(enumerate(parts)), "Encoding"):
        if (number % hosts != host and not sharing) or _is_whole(folder, index):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        block = -1
        for block, documents in enumerate(part.batches(_SHARD_CHARACTERS)):
            if (number + block * sharing) % hosts == host and not _shard(folder, index, block).exists():
                write_bytes(_shard(folder, index, block), _encode(documents, encoder))
        if number % hosts == host:
            write_json(_listing(folder, index), {"format_version": FORMAT_VERSION, "shards": block + 1})
    shards: dict[AnyPath, list[AnyPath]] = {folder: [] for folder in sources}
    for folder, index, _ in parts:
        wait_for(_listing(folder, index))
        for block in range(read_versioned(_listing(folder, index), FORMAT_VERSION)["shards"]):
            shards[folder].append(_shard(folder, index, block))
            wait_for(shards[folder][-1])
    return [TokenCache(paths) for paths in shards.values()]
