"""Runs one job of a sweep, and keeps how it ended."""

from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from iptx_jax import workdir as work
from iptx_jax.console import say
from iptx_jax.errors import Diverged, Preempted, UserError
from iptx_jax.hosts import has_other_hosts, is_first_host
from iptx_jax.inputs import Inputs
from iptx_jax.migration import folder_settings
from iptx_jax.pipeline import run_in
from iptx_jax.storage import AnyPath, Json, digest, read_versioned, write_json
from iptx_jax.sweeps.arms import Job, Measure

FORMAT_VERSION = 1

_ATTEMPT = "attempt.json"  # In an arm's folder: how its last attempt ended, and what the sweep file measured.


class Outcome(NamedTuple):
    results: Json | None = None
    error: str | None = None

    @property
    def status(self) -> str:
        return "failed" if self.error else "done" if self.results else "not run"


def _settings_key(job: Job) -> str:
    return digest(job.settings and asdict(job.settings))


def _read(path: AnyPath, version: int) -> Json:
    return read_versioned(path, version) if path.exists() else {}


def stored_outcome(job: Job, folder: AnyPath) -> Outcome:
    """What an earlier command or another job left, unless it was for other settings or inputs."""
    if job.settings is None:
        return Outcome(error=job.error)
    attempt, results = _read(folder / _ATTEMPT, FORMAT_VERSION), _read(folder / "results.json", work.FORMAT_VERSION)
    error = attempt["error"] if attempt.get("settings") == _settings_key(job) else None
    with suppress(UserError):
        if results and results["key"] == Inputs(folder_settings(folder, job.settings)[0]).key:
            return Outcome(results | {"measured": _measured(attempt, results)}, error)
    return Outcome(error=error)


def _measured(attempt: Json, results: Json) -> Json:
    return attempt["measured"] if attempt.get("key") == results["key"] else {}


def attempt_job(job: Job, folder: AnyPath, steps: AnyPath, measure: Measure | None) -> Outcome:
    if job.settings is None:
        return Outcome(error=job.error)
    results: Json = {}
    error = None
    try:
        results = run_in(folder, steps, job.settings)
        results["measured"] = _measured(_read(folder / _ATTEMPT, FORMAT_VERSION), results)
        if measure and is_first_host() and not results["measured"]:
            results["measured"] = {key: float(x) for key, x in measure(str(folder / "model"), job.settings).items()}
    except Preempted:
        raise
    except Exception as caught:  # Whatever went wrong, the other arms may be fine.
        if has_other_hosts() and not isinstance(caught, Diverged):
            raise  # They may not have failed, and would wait for this host for ever.
        error = " ".join((str(caught) if isinstance(caught, UserError) else repr(caught)).splitlines())
        say(f"{job.arm} failed: {error}")
    if is_first_host():
        folder.mkdir(parents=True, exist_ok=True)
        facts = {"settings": _settings_key(job), "key": results.get("key"), "measured": results.get("measured", {})}
        write_json(folder / _ATTEMPT, {"format_version": FORMAT_VERSION, "error": error, **facts})
    return Outcome(results or None, error)
