"""A stage's Orbax checkpoints. Frozen weights are not in them: they come from the base again."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import TracebackType
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from iptx_jax.errors import UserError
from iptx_jax.hosts import is_first_host, noticing_lost_hosts
from iptx_jax.storage import FREE_SPACE, AnyPath, check_version

FORMAT_VERSION = 1
_KEPT = 2

# Orbax logs a thousand lines of tracebacks for a failed save, and then raises the same error.
logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname or record.levelno != logging.ERROR)


def _by_name(tree: Any) -> dict[str, Any]:
    """Flat names keep the stored form apart from the classes that hold the arrays."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/").replace("/", "-"): leaf for path, leaf in leaves}


@cache
def _ignore_abandoned_reads() -> None:
    """When one read fails, Orbax closes its event loop, and each that ends later would print a traceback."""
    report = sys.unraisablehook

    def hook(unraisable: sys.UnraisableHookArgs) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = hook


@contextmanager
def _explaining(describe: Callable[[Exception], str]) -> Iterator[None]:
    """Orbax and TensorStore raise many types for a bad file. A lost host must not be blamed on one."""
    try:
        with noticing_lost_hosts():
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(describe(error)) from error


class Checkpoints:
    """Saves in the background. Leaving the block waits for the last save, and raises if it failed."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder = folder
        if is_first_host() and not any(folder.glob("[0-9]*")):
            # Orbax writes this once and in place, so a kill or a full disk may have left half of it.
            (folder / "metadata").rmtree(missing_ok=True)
        with _explaining(self._failed_save):
            self._orbax = ocp.training.Checkpointer(
                folder,
                preservation_policy=ocp.training.preservation_policies.LatestN(_KEPT),
                custom_metadata={"format_version": FORMAT_VERSION},
                cleanup_tmp_directories=True,
            )

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with _explaining(self._failed_save):
            self._orbax.wait()
            self._orbax.close()

    def _failed_save(self, error: Exception) -> str:
        """A background save's failure shows at the next call."""
        cause = str(error).partition(" [")[0].rpartition(": ")[2]  # TensorStore wraps it in paths and its spec.
        return f"a checkpoint could not be saved in {self._folder} ({cause}); {FREE_SPACE}"

    def _failed_load(self, error: Exception) -> str:
        cure = "move it away to go on from the one before"
        return f"checkpoint {self._folder}/{self.latest} cannot be read ({type(error).__name__}); {cure}"

    @property
    def latest(self) -> int | None:
        return None if self._orbax.latest is None else self._orbax.latest.step

    def save(self, step: int, state: Any) -> None:
        with _explaining(self._failed_save):
            self._orbax.save_async(step, _by_name(state), force=True)

    def restore(self, abstract_state: Any) -> Any:
        """Into the shardings of `abstract_state`, whatever mesh it was saved from."""
        check_version(dict(self._orbax.root_metadata().custom_metadata or {}), FORMAT_VERSION, self._folder)
        wanted = _by_name(abstract_state)
        _ignore_abandoned_reads()
        with _explaining(self._failed_load):
            loaded = self._orbax.load(self.latest, wanted)
        return jax.tree.unflatten(jax.tree.structure(abstract_state), [loaded[name] for name in wanted])
