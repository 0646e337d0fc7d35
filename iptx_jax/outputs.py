"""Keeps output away from the base model, from other people's files, and from other commands."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from iptx_jax.errors import UserError
from iptx_jax.locks import alone_in
from iptx_jax.storage import atomic_folder


def check_outside(output: Path, base: Path) -> None:
    if output.resolve().is_relative_to(base.resolve()) or base.resolve().is_relative_to(output.resolve()):
        raise UserError(f"{output} overlaps the base model's folder, which is never written to; choose another")


def _check_replaceable(folder: Path, marker: str, own_files: Collection[str]) -> None:
    if folder == Path.cwd():
        raise UserError(f"{folder} is the current folder, and output replaces its folder; name a new one")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if foreign := names - set(own_files if marker in names else ()):
        raise UserError(f"{folder} already holds {min(foreign)}; choose a new or empty folder")


@contextmanager
def output_folder(out: Path, base: Path, marker: str, own_files: Collection[str]) -> Iterator[Path]:
    """Yields a scratch folder that replaces `out`, if that is empty or earlier output: `marker`, and nothing added."""
    check_outside(out := out.expanduser().resolve(), base)
    _check_replaceable(out, marker, own_files)
    with alone_in(out, lock := out.with_name(f".{out.name}.lock")):
        try:
            with atomic_folder(out) as partial:
                yield partial
                _check_replaceable(out, marker, own_files)  # The work may have taken hours.
        finally:
            lock.unlink(missing_ok=True)
