"""`iptx sweep --list`: the jobs and their cost, without running any."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from iptx_jax import workdir as work
from iptx_jax.config import Config
from iptx_jax.errors import UserError
from iptx_jax.hub import Location
from iptx_jax.planning import stage_costs
from iptx_jax.storage import Json, digest
from iptx_jax.sweeps.arms import Job, SweepFile, select_jobs
from iptx_jax.sweeps.outcomes import Outcome, stored_outcome

_AFTER_STAGE = {"stage1": ("stage2", "checks", "export_dtype"), "stage2": ("checks", "export_dtype")}


def _stage_key(job: Job, name: str) -> str:
    """From the settings alone, since a list must not need the text or the weights."""
    settings = asdict(job.settings) if job.settings else {}
    return digest(name, {key: value for key, value in settings.items() if key not in _AFTER_STAGE[name]})


def list_sweep(
    file: Location,
    workdir: Location | None = None,
    config: Config | None = None,
    flags: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    only: Sequence[str] | None = None,
) -> list[Json]:
    """Each job's index, status and training cost. A stage that an earlier job trains costs nothing again."""
    listed, trained = [], set()
    for index, job in enumerate(select_jobs(SweepFile(file).jobs(config, dict(flags or {}), seeds), only, None)):
        outcome = stored_outcome(job, work.locate(workdir) / job.folder) if workdir else Outcome()
        row: Json = {"index": index, "arm": job.arm, "seed": job.seed, "error": job.error, "stages": {}}
        try:
            for name, cost in stage_costs(job.settings).items() if job.settings else []:
                key = _stage_key(job, name)
                row["stages"][name] = {"tokens": cost.tokens, "flops": cost.flops, "shared": key in trained}
                trained.add(key)
        except UserError as error:
            row["error"] = str(error)
        listed.append(row | {"status": "failed" if row["error"] else outcome.status})
    if all(row["error"] for row in listed):
        raise UserError(listed[0]["error"])
    return listed
