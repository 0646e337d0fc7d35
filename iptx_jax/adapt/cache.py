"""The token cache: a source's documents as one long row of int32 ids, in shards that all hosts write."""

import bisect
import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

import fsspec
import jax
import numpy as np

from iptx_jax.console import track
from iptx_jax.corpus.conversation import Conversation
from iptx_jax.corpus.passages import in_batches
from iptx_jax.corpus.sources import Source
from iptx_jax.errors import UserError
from iptx_jax.hosts import wait_for
from iptx_jax.storage import AnyPath, is_remote, read_versioned, write_bytes, write_json
from iptx_jax.tokenizer.folder import Tokenizer

FORMAT_VERSION = 1
BOUNDARY = -1  # Stands before each plain document.

_SHARD_CHARACTERS = 2**23
_INDEX = "index.json"
_REQUESTS_AT_ONCE = 64
_ID = np.dtype("<i4")


@lru_cache(maxsize=512)  # Each map holds a file open.
def _mapped(path: str, length: int) -> np.ndarray:
    if Path(path).stat().st_size != length * _ID.itemsize:
        raise UserError(f"{path} is cut off or damaged; delete its folder and repeat the command")
    return np.asarray(np.memmap(path, _ID, "r"))


class TokenCache:
    def __init__(self, folder: AnyPath) -> None:
        wait_for(folder / _INDEX)
        lengths = read_versioned(folder / _INDEX, FORMAT_VERSION)["tokens"]
        self._shards = [f"{folder}/{name}" for name in lengths]
        self._starts = [0, *itertools.accumulate(lengths.values())]
        self.remote = is_remote(folder)

    def __len__(self) -> int:
        return self._starts[-1]

    def _slice(self, shard: int, start: int, stop: int) -> np.ndarray:
        path = self._shards[shard]
        if not self.remote:
            return _mapped(path, self._starts[shard + 1] - self._starts[shard])[start:stop]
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


def _framed(document: str, ids: np.ndarray) -> np.ndarray:
    """A conversation starts as its template has it, so its own first id is made negative to mark the start."""
    first, rest = (BOUNDARY - 1 - ids[0], ids[1:]) if isinstance(document, Conversation) else (BOUNDARY, ids)
    return np.concatenate([[first], rest], dtype=_ID)


def _encode(documents: list[str], tokenizer: Tokenizer) -> bytes:
    return b"".join(
        each.tobytes() for each in map(_framed, documents, tokenizer.encode_documents(documents), strict=True)
    )


def _listing(folder: AnyPath, part: int) -> AnyPath:
    return folder / f"part-{part:05}.json"


def _shard(folder: AnyPath, part: int, block: int) -> AnyPath:
    return folder / f"part-{part:05}-{block:05}.bin"


def _shards(folder: AnyPath, part: int) -> list[AnyPath]:
    wait_for(_listing(folder, part))
    count = read_versioned(_listing(folder, part), FORMAT_VERSION)["shards"]
    return [_shard(folder, part, block) for block in range(count)]


def _is_whole(folder: AnyPath, part: int) -> bool:
    return _listing(folder, part).exists() and all(path.exists() for path in _shards(folder, part))


def _write_index(folder: AnyPath, parts: int) -> None:
    """Waits for every host's shards and lists them, so that opening the cache is one request."""

    def length(path: AnyPath) -> int:
        wait_for(path)
        return path.stat().length // _ID.itemsize

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        paths = [path for shards in pool.map(partial(_shards, folder), range(parts)) for path in shards]
        tokens = {path.name: count for path, count in zip(paths, pool.map(length, paths), strict=True)}
    write_json(folder / _INDEX, {"format_version": FORMAT_VERSION, "tokens": tokens})


def build_caches(sources: Mapping[AnyPath, Source], tokenizer: Tokenizer) -> list[TokenCache]:
    """Writes what is missing in each source's folder. The shards are the same on any number of hosts."""
    host, hosts = jax.process_index(), jax.process_count()
    divided = {folder: source.parts() for folder, source in sources.items()}
    unfinished = [folder for folder in sources if not (folder / _INDEX).exists()]
    parts = [(folder, index, part) for folder in sources for index, part in enumerate(divided[folder])]
    # A part can only be read from its start, so hosts share one only if some would otherwise be idle.
    sharing = len(parts) < hosts
    for number, (folder, index, part) in track(list(enumerate(parts)), "Encoding"):
        if folder not in unfinished or (number % hosts != host and not sharing) or _is_whole(folder, index):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        block = -1
        for block, documents in enumerate(in_batches(part.documents(), _SHARD_CHARACTERS)):
            if (number + block * sharing) % hosts == host and not _shard(folder, index, block).exists():
                write_bytes(_shard(folder, index, block), _encode(documents, tokenizer))
        if number % hosts == host:
            write_json(_listing(folder, index), {"format_version": FORMAT_VERSION, "shards": block + 1})
    for folder in unfinished if host == 0 else []:
        _write_index(folder, len(divided[folder]))
    return [TokenCache(folder) for folder in sources]
