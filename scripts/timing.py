"""Times whole commands, for the benchmarks beside this file."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil


def iptx(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "iptx_jax", *arguments]


def run(command: list[object], watch_memory: bool = False) -> tuple[float, float]:
    """Seconds, and the peak gigabytes of the process and its workers together."""
    started, peak = time.perf_counter(), 0
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.05)
        if process.wait():
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-2000:]}")
    return time.perf_counter() - started, peak / 1e9
