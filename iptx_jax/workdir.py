"""A work folder. Each step's output lies under a hash of its inputs, which is all that resuming needs."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import fsspec
from etils import epath

from iptx_jax.console import say
from iptx_jax.errors import UserError
from iptx_jax.hosts import first_host_finds, is_first_host, meet, wait_for
from iptx_jax.hub import Location
from iptx_jax.locks import alone_in, holding
from iptx_jax.storage import AnyPath, Json, atomic_folder, is_remote, read_versioned, write_bytes, write_json

FORMAT_VERSION = 1

_MARKER = "workdir.json"
_LOCK = ".lock"
_UPLOADED = ".uploaded"  # An object store cannot rename a folder, so this file, written last, marks it whole.
_OUTPUTS = ("results.json", "config.json", "metrics.jsonl", "report.html", "model")


def locate(location: Location) -> AnyPath:
    if not is_remote(location):
        return epath.Path(Path(location).expanduser().resolve())
    if not str(location).startswith("gs://"):
        raise UserError(f"{location} is neither a local folder nor a gs:// path; choose one of those")
    # With cached listings, a host that waits for another's file would never see it.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(location)


def _files(folder: AnyPath) -> Iterator[AnyPath]:
    for path in folder.iterdir():
        yield from _files(path) if path.is_dir() else [path]


def _copy_folder(source: AnyPath, destination: AnyPath) -> None:
    for path in _files(source):
        target = destination / str(path.relative_to(source))
        target.parent.mkdir(parents=True, exist_ok=True)
        path.copy(target, overwrite=True)


def _sign_of(folder: AnyPath) -> AnyPath:
    """What exists once the folder is whole."""
    return folder / _UPLOADED if is_remote(folder) else folder


def in_turn(lock: AnyPath) -> AbstractContextManager[object]:
    """Waits for other runs to free the lock."""
    return holding(lock) if is_first_host() else nullcontext()


class Workdir:
    """All hosts make the same calls, and see the same files. The first host writes."""

    def __init__(self, root: AnyPath, steps: AnyPath, scratch: Path) -> None:
        self.root, self._steps, self._scratch = root, steps, scratch

    def step_folder(self, name: str, key: str) -> AnyPath:
        return self._steps / f"{name}-{key}"

    def _lock(self, folder: AnyPath) -> AbstractContextManager[object]:
        """The arms of a sweep share steps, and may run at once."""
        return in_turn(self._steps / ".locks" / folder.name)

    @contextmanager
    def claim(self, name: str, key: str) -> Iterator[AnyPath]:
        """A step's folder, for all hosts to work in, once no other run does."""
        with self._lock(folder := self.step_folder(name, key)):
            meet(f"{name} claimed")
            yield folder

    def folder(self, name: str, key: str, build: Callable[[Path], object]) -> Path:
        """A local folder with a step's files, which the first host builds unless they are there."""
        folder = self.step_folder(name, key)
        with self._lock(folder):
            if is_first_host() and not _sign_of(folder).exists():
                self._write(folder, build)
        wait_for(_sign_of(folder))
        return self._local(folder)

    def record(self, name: str, key: str, compute: Callable[[], Any]) -> Any:
        """A step's JSON result, which all hosts compute together unless it is there."""
        path = self.step_folder(name, key) / "result.json"
        with self._lock(path.parent):
            if first_host_finds(not path.exists()):
                result = compute()
                if is_first_host():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_json(path, {"format_version": FORMAT_VERSION, "result": result})
        wait_for(path)
        return read_versioned(path, FORMAT_VERSION)["result"]

    def _write(self, folder: AnyPath, build: Callable[[Path], object]) -> None:
        if not is_remote(folder):
            with atomic_folder(Path(folder)) as partial:
                build(partial)
            return
        with atomic_folder(self._scratch / folder.name) as partial:
            build(partial)
        folder.rmtree(missing_ok=True)
        _copy_folder(epath.Path(self._scratch / folder.name), folder)
        (folder / _UPLOADED).write_text("")

    def _local(self, folder: AnyPath) -> Path:
        if not is_remote(folder):
            return Path(folder)
        if not (local := self._scratch / folder.name).exists():
            _copy_folder(folder, epath.Path(local))
        return local

    def write_model(self, build: Callable[[Path], object]) -> Path:
        """Every host calls `build`, which gathers from all of them but writes on the first alone."""
        folder = self.root / "model"
        if is_first_host():
            self._write(folder, build)
        else:
            build(self._scratch)
        meet("model written")
        wait_for(_sign_of(folder))
        return self._local(folder)

    def begin(self, key: str, config: Json) -> Json | None:
        """The results, if this very run has finished. A different run's outputs move to previous/."""
        results = self.root / "results.json"
        earlier = read_versioned(results, FORMAT_VERSION) if is_first_host() and results.exists() else None
        if first_host_finds(earlier is not None and earlier["key"] == key and _sign_of(self.root / "model").exists()):
            return read_versioned(results, FORMAT_VERSION)
        if earlier and earlier["key"] != key:
            self._set_aside(earlier["key"])
        if is_first_host():
            write_json(self.root / "config.json", config)
        return None

    def _set_aside(self, key: str) -> None:
        names = (self.root / "previous" / (f"{key}-{count}" if count else key) for count in itertools.count())
        # results.json goes last: until then, a killed move starts again.
        outputs = [name for name in reversed(_OUTPUTS) if (self.root / name).exists()]
        previous = next(folder for folder in names if not any((folder / name).exists() for name in outputs))
        say(f"The config or the inputs have changed, so the earlier model and results move to {previous}")
        previous.mkdir(parents=True, exist_ok=True)
        write_json(previous / _MARKER, {"format_version": FORMAT_VERSION})  # In a bucket, files make folders.
        for name in outputs:
            (self.root / name).rename(previous / name)

    def finish(self, results: Json, files: dict[str, bytes]) -> Json:
        results = {"format_version": FORMAT_VERSION, **results}
        if is_first_host():
            for name, content in files.items():
                write_bytes(self.root / name, content)
            write_json(self.root / "results.json", results)
        meet("finished")
        return results


def check_workdir(root: AnyPath, marker: str = _MARKER, outputs: Iterable[str] = (*_OUTPUTS, "previous")) -> None:
    if (root / marker).exists():
        read_versioned(root / marker, FORMAT_VERSION)
    elif taken := [name for name in (*outputs, "steps") if (root / name).exists()]:
        raise UserError(
            f"{root} is not a work folder of this command, and its {taken[0]} would be replaced; choose a new folder"
        )


@contextmanager
def open_workdir(root: AnyPath, steps: AnyPath) -> Iterator[Workdir]:
    with ExitStack() as stack:
        if is_first_host():
            root.mkdir(parents=True, exist_ok=True)
            stack.enter_context(alone_in(root, root / _LOCK))
            write_json(root / _MARKER, {"format_version": FORMAT_VERSION})
        yield Workdir(root, steps, Path(stack.enter_context(tempfile.TemporaryDirectory())))
