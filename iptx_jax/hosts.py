"""Several hosts: joining them, waiting for one another's files, and agreeing when to stop."""

import itertools
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
from jax.experimental import multihost_utils

from iptx_jax.console import console
from iptx_jax.errors import UserError
from iptx_jax.storage import AnyPath

_LONGEST_POLL_SECONDS = 5
_LOST_HOST = re.compile("Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED")
_CALLS = itertools.count()  # JAX wants a number that rises through the whole process, across stages.


def join_hosts(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Call before any other use of JAX. With no arguments, JAX asks Cloud TPU or Slurm who the hosts are."""
    if coordinator is None:
        jax.distributed.initialize()
    else:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    if jax.default_backend() == "cpu":
        # CPU hosts deadlock unless their programs are identical, down to the Python call stacks noted in them.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    console.quiet = not is_first_host()


@contextmanager
def noticing_lost_hosts() -> Iterator[None]:
    """A collective that loses a host fails with a page of the transport's own words, which Orbax may wrap."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, TimeoutError) as error:
        if not (has_other_hosts() and _LOST_HOST.search(f"{error} {error.__cause__}")):
            raise
        raise UserError(
            "another host died or cannot be reached; see its log, then repeat the command on every host to resume"
        ) from error


def is_first_host() -> bool:
    return jax.process_index() == 0


def has_other_hosts() -> bool:
    return jax.process_count() > 1


def wait_for(path: AnyPath) -> None:
    """Waits for another host's file. That may take hours, far longer than a collective will wait."""
    delay = 0.05
    while not path.exists():
        time.sleep(delay)
        delay = min(1.5 * delay, _LONGEST_POLL_SECONDS)


def meet(name: str) -> None:
    multihost_utils.sync_global_devices(name)


def first_host_finds(condition: bool) -> bool:
    return bool(multihost_utils.broadcast_one_to_all(condition))


@contextmanager
def preemption_watch() -> Iterator[Callable[[], bool]]:
    """Yields a function to call after each step. Once a host gets SIGTERM, it is true on all at one step."""
    if has_other_hosts():
        yield lambda: multihost_utils.reached_preemption_sync_point(next(_CALLS))
    elif threading.current_thread() is threading.main_thread():
        signalled = threading.Event()
        previous = signal.signal(signal.SIGTERM, lambda *_: signalled.set())
        try:
            yield signalled.is_set
        finally:
            signal.signal(signal.SIGTERM, previous)
    else:  # Python gives signals to the main thread only.
        yield lambda: False
