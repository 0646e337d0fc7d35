"""Locks between runs. The system frees a local one when its process ends, and one in a bucket lapses."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import filelock

from iptx_jax.console import say
from iptx_jax.errors import UserError
from iptx_jax.storage import AnyPath, is_remote

_RENEW_SECONDS = 10
_LAPSE_SECONDS = 60
_FREE = b"free"


class _Lease:
    """A folder of numbered claims, of which the last counts. Its holder rewrites it, to show that it lives.

    A bucket lets only one run create each number. No machine's clock is compared with another's.
    """

    def __init__(self, folder: AnyPath) -> None:
        import fsspec  # Slow to import, and the tokenizer's commands never need it.

        self._folder = folder
        self._files, self._name = fsspec.url_to_fs(str(folder))

    def _last(self) -> tuple[int, bytes]:
        names = (path.rpartition("/")[2] for path in self._files.find(self._name))
        number = max((int(name) for name in names if name.isdecimal()), default=0)
        return number, self._files.cat_file(f"{self._name}/{number}") if number else _FREE

    def _create(self, number: int, content: bytes) -> bool:
        try:
            self._files.pipe_file(f"{self._name}/{number}", content, mode="create")
        except FileExistsError:
            return False
        return True

    def _take(self, blocking: bool) -> int:
        seen, since = self._last(), time.monotonic()
        if seen[1] != _FREE:
            say(f"{self._folder} is held. If its run has died, it is free in {_LAPSE_SECONDS} seconds")
        while True:
            number, content = seen
            if (content == _FREE or time.monotonic() - since > _LAPSE_SECONDS) and self._create(number + 1, b"taken"):
                return number + 1
            time.sleep(_RENEW_SECONDS / 5)
            if (now := self._last()) != seen:
                if now[1] != _FREE and not blocking:
                    raise filelock.Timeout(str(self._folder))
                seen, since = now, time.monotonic()

    def _renew(self, number: int, released: threading.Event) -> None:
        while not released.wait(_RENEW_SECONDS):
            with suppress(Exception):  # The network may be back for the next try.
                if self._files.exists(f"{self._name}/{number + 1}"):
                    say(f"This run stalled, and another has taken {self._folder}; let that one finish")
                    os._exit(1)  # An exception would let the saves that are under way go on writing.
                self._files.pipe_file(f"{self._name}/{number}", str(time.time_ns()).encode())

    @contextmanager
    def held(self, blocking: bool) -> Iterator[None]:
        number, released = self._take(blocking), threading.Event()
        renewer = threading.Thread(target=self._renew, args=(number, released), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            self._create(number + 1, _FREE)


def holding(lock: AnyPath, blocking: bool = True) -> AbstractContextManager[object]:
    return _Lease(lock).held(blocking) if is_remote(lock) else filelock.FileLock(lock, blocking=blocking)


@contextmanager
def alone_in(folder: AnyPath, lock: AnyPath) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(holding(lock, blocking=False))
        except filelock.Timeout as error:
            raise UserError(f"another run is using {folder}; wait for it, or choose another folder") from error
        yield
