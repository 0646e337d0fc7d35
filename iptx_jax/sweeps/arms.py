"""Reads a sweep file into jobs: an arm and a seed each, with their settings."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from iptx_jax.config import Config, read_python_file, resolve
from iptx_jax.console import say
from iptx_jax.errors import UserError
from iptx_jax.hub import Location
from iptx_jax.planning import stage_costs
from iptx_jax.settings import RunSettings
from iptx_jax.storage import Json, digest

_FORM = 'ARMS = {"slow": {"stage2.learning_rate": 1e-5}, "fast": {"stage2.learning_rate": 1e-4}}'

type Measure = Callable[[str, RunSettings], Mapping[str, float]]  # More figures, from an arm's model folder.


@dataclass(frozen=True)
class Job:
    arm: str
    seed: int
    settings: RunSettings | None  # None if the arm's keys make no sense, and `error` says why.
    error: str | None = None

    @property
    def folder(self) -> str:
        """Inside the sweep's folder."""
        plain = re.sub(r"[^a-z0-9_-]", "_", self.arm.lower())[:60]
        name = plain if plain == self.arm else f"{plain}-{digest(self.arm)[:6]}"
        return f"arms/{name}-seed{self.seed}"


def _arm_settings(arm: str, changes: Json, start: Config, flags: Json) -> RunSettings:
    """Flags beat an arm's values. Its functions are given the settings with the flags, and have the last word."""
    values = {key: value for key, value in changes.items() if not callable(value)}
    if beaten := values.keys() & flags.keys():
        say(f"A flag overrides {', '.join(sorted(beaten))} of arm {arm}.")
    settings = resolve(start, values, flags)
    try:
        derived = {key: function(settings) for key, function in changes.items() if callable(function)}
    except Exception as error:  # The file is the user's own code.
        raise UserError(f"a function of its raised {type(error).__name__}: {error}; mend the sweep file") from error
    return resolve(asdict(settings), derived)


def _with_compute_of(reference: RunSettings, settings: RunSettings) -> RunSettings:
    """Stage by stage, so that arms which begin alike still share their first stage."""
    wanted, costs = stage_costs(reference), stage_costs(settings)
    stages: Json = {
        name: replace(stage, tokens=(reference.stages[name].tokens or 0) * wanted[name].flops_a_token / cost)
        for name, stage in settings.stages.items()
        if (cost := costs[name].flops_a_token)
    }
    return replace(settings, **stages)


class SweepFile:
    def __init__(self, location: Location) -> None:
        self._content = read_python_file(location, "sweep", f"it needs {_FORM}")
        self.arms: Json = self._content.get("ARMS", {})
        self.measure: Measure | None = self._content.get("measure")
        arms = self.arms.items() if isinstance(self.arms, Mapping) else []
        if not arms or not all(isinstance(arm, str) and arm and isinstance(each, Mapping) for arm, each in arms):
            raise UserError(f"{location} has no ARMS by name; write {_FORM}")

    def jobs(self, config: Config | None, flags: Json, seeds: Sequence[int] | None) -> list[Job]:
        """A seed at a time, so that an unfinished sweep already compares every arm."""
        start = self._content.get("config", {}) if config is None else config
        usual = resolve(start, flags)
        if seeds is None:
            seeds = [usual.seed] if "seed" in flags else self._content.get("SEEDS")
        if seeds is not None and not (isinstance(seeds, Sequence) and seeds and {type(x) for x in seeds} == {int}):
            raise UserError(f"the seeds are {seeds!r}; give a list of whole numbers, such as [0, 1, 2]")
        found: dict[str, RunSettings] = {}
        errors = {}
        for arm, changes in self.arms.items():
            try:
                settings = _arm_settings(arm, dict(changes), start, flags)
                equalised = self._content.get("EQUAL_COMPUTE") and found
                found[arm] = _with_compute_of(next(iter(found.values())), settings) if equalised else settings
            except UserError as error:
                errors[arm] = str(error)
        pairs = [(arm, seed) for seed in dict.fromkeys(seeds or ()) for arm in self.arms]
        return [
            Job(arm, seed, replace(found[arm], seed=seed) if arm in found else None, errors.get(arm))
            for arm, seed in pairs or [(arm, found.get(arm, usual).seed) for arm in self.arms]
        ]


def select_jobs(jobs: list[Job], only: Sequence[str] | None, index: int | None) -> list[Job]:
    arms = dict.fromkeys(job.arm for job in jobs)
    if unknown := set(only or ()) - arms.keys():
        raise UserError(f"the sweep has no arm '{min(unknown)}'; choose among {', '.join(arms)}")
    chosen = [job for job in jobs if not only or job.arm in only]
    if index is not None and not 0 <= index < len(chosen):
        raise UserError(f"--index is {index}; this sweep's jobs are 0 to {len(chosen) - 1}")
    return chosen if index is None else [chosen[index]]
