"""Messages and progress bars, on stderr."""

import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_SECONDS_BETWEEN_LOG_LINES = 30

# Markup is off so that users' text and paths print as they are.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


def describe_runtimes(obstacles: Mapping[str, str | None]) -> str:
    exact = " and ".join(runtime for runtime, obstacle in obstacles.items() if not obstacle) or "no runtime"
    others = (f" Not by {name}: {why}; for that, use --runtime {name}." for name, why in obstacles.items() if why)
    return f"Reproduced exactly by {exact}." + "".join(others)


def track[T](items: Sequence[T], label: str, status: dict[str, str] | None = None) -> Iterator[T]:
    """Yields the items under a progress bar, or with a line now and then if stderr is a log file.

    The caller may keep `status` up to date with figures to show beside the time left.
    """
    columns = (TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=len(items))
        started = logged = time.monotonic()
        for done, item in enumerate(items, start=1):
            yield item
            now = time.monotonic()
            if done == 1:  # The first item pays for compiling, so it says little about the rest.
                started = now
                continue
            left = timedelta(seconds=round((now - started) / (done - 1) * (len(items) - done)))
            figures = ", ".join([f"{left} left", *(f"{key} {value}" for key, value in (status or {}).items())])
            bar.update(task, completed=done, description=figures)
            if bar.disable and now - logged > _SECONDS_BETWEEN_LOG_LINES:
                say(f"{label}: {done}/{len(items)}, {figures}")
                logged = now
