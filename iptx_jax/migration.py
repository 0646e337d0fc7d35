"""A work folder keeps the defaults that it was begun with, so that the same command still resumes it."""

from dataclasses import asdict

from iptx_jax.config import resolve
from iptx_jax.console import say
from iptx_jax.settings import PLAIN_STAGE, RunSettings
from iptx_jax.storage import AnyPath, Json, check_version, read_optional_json

CONFIG_VERSION = 3

# Where each version's defaults differ from today's.
_VERSION_2: Json = {"stage1": {"tokens": 40e3}, "stage2": {"tokens": 330e3}}
_VERSION_1: Json = {
    "init": {"calibrate": False},
    "stage1": PLAIN_STAGE | {"tokens": 230e3, "warmup": 0.1},
    "stage2": PLAIN_STAGE | {"trains": "all", "tokens": 140e3, "keep_share": 0.25, "warmup": 0.1},
}
_EARLIER_DEFAULTS = {1: _VERSION_1, 2: _VERSION_2}


def folder_settings(root: AnyPath, settings: RunSettings) -> tuple[RunSettings, int]:
    """The settings to run with in `root`, and the version of its config.json."""
    stored = read_optional_json(path := root / "config.json")
    if (version := stored.get("format_version")) not in _EARLIER_DEFAULTS:
        check_version(stored or {"format_version": CONFIG_VERSION}, CONFIG_VERSION, path)
        return settings, CONFIG_VERSION
    values, defaults, kept = asdict(settings), asdict(RunSettings()), []
    for section, earlier in _EARLIER_DEFAULTS[version].items():
        for key, value in earlier.items():
            if values[section][key] == defaults[section][key] != value == stored[section].get(key, value):
                values[section][key] = value
                kept.append(f"{section}.{key}")
    if kept:
        say(f"{root} keeps its earlier release's defaults for {', '.join(kept)}. A new folder gets today's.")
    return resolve(values), version
