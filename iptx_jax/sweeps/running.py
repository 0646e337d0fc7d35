"""Runs a sweep's jobs. Each is an ordinary run in a folder of its own, with shared steps."""

import gc
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from iptx_jax import workdir as work
from iptx_jax.config import Config
from iptx_jax.console import say
from iptx_jax.errors import UserError
from iptx_jax.hosts import is_first_host
from iptx_jax.hub import Location
from iptx_jax.inputs import Inputs
from iptx_jax.models.layout import release_freed_memory
from iptx_jax.outputs import check_outside
from iptx_jax.storage import AnyPath, Json, is_remote, write_json
from iptx_jax.sweeps.arms import Job, SweepFile, select_jobs
from iptx_jax.sweeps.outcomes import attempt_job, stored_outcome
from iptx_jax.sweeps.table import FILES, tabulate, write_table

_MARKER = "sweep.json"
_TABLE_LOCK = ".table.lock"  # The jobs of an array may end together.


@contextmanager
def _sharing_compiled_programs() -> Iterator[None]:
    """Arms compile much the same programs, and on a small model that is most of their time."""
    if jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        compilation_cache.set_cache_dir(folder)
        compilation_cache.reset_cache()
        try:
            yield
        finally:
            jax.config.update("jax_compilation_cache_dir", None)
            compilation_cache.reset_cache()


def _check_some_job_can_start(jobs: Sequence[Job], folders: Sequence[AnyPath]) -> None:
    """A mistake that all arms share is one message, not a table of failures."""
    errors = []
    for job in jobs:
        try:
            if job.settings is None:
                raise UserError(f"arm {job.arm}: {job.error}")
            base = Inputs(job.settings).base
        except UserError as error:
            errors.append(error)
            continue
        for folder in (each for each in folders if not is_remote(each)):
            check_outside(Path(folder), base)
        return
    raise errors[0]


def sweep(
    file: Location,
    workdir: Location,
    config: Config | None = None,
    flags: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    only: Sequence[str] | None = None,
    index: int | None = None,
    shared: Location | None = None,
) -> Json:
    """Runs what has not finished, and returns what results.json holds, with the arms that just failed in `failed_now`.

    `config` replaces the file's own. `flags` has dotted keys, and beats the arms. `only` and `index` choose what to
    run now, and `shared` is a folder for the steps, if other sweeps are to use them too.
    """
    source, root = SweepFile(file), work.locate(workdir)
    jobs, steps = source.jobs(config, dict(flags or {}), seeds), work.locate(shared) if shared else root / "steps"
    chosen = select_jobs(jobs, only, index)
    work.check_workdir(root, _MARKER, (*FILES, "arms"))
    _check_some_job_can_start([*chosen, *jobs], [root, steps])
    for arm, error in {job.arm: job.error for job in chosen if job.error}.items():
        say(f"{arm} cannot run: {error}")
    if is_first_host():
        root.mkdir(parents=True, exist_ok=True)
        with work.in_turn(root / _TABLE_LOCK):
            write_json(root / _MARKER, {"format_version": work.FORMAT_VERSION})
    outcomes = {}
    with _sharing_compiled_programs():
        for count, job in enumerate(chosen, start=1):
            say(f"[{count}/{len(chosen)}] {job.arm}, seed {job.seed}")
            outcomes[job.folder] = attempt_job(job, root / job.folder, steps, source.measure)
            gc.collect()
            release_freed_memory()
    with work.in_turn(root / _TABLE_LOCK):
        everything = [(job, outcomes.get(job.folder) or stored_outcome(job, root / job.folder)) for job in jobs]
        table, runs = tabulate(Path(file).stem, everything)
        if is_first_host():
            write_table(root, table, runs)
    failed = dict.fromkeys(job.arm for job in chosen if outcomes[job.folder].error)
    return table | {"failed_now": list(failed)}
