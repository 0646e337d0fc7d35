"""The ConfigDict edge: config files and flags come in, and frozen, checked settings come out."""

import contextlib
import dataclasses
import difflib
import glob
import runpy
import sysconfig
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from iptx_jax.errors import UserError
from iptx_jax.hub import Location
from iptx_jax.settings import LENGTH_UNITS, RunSettings, columns_by_source

type Config = ConfigDict | Mapping[str, Any]


def default_config() -> ConfigDict:
    """Every key with its default. Values are checked when a run starts."""
    return ConfigDict(dataclasses.asdict(RunSettings()), type_safe=False)


def demo_config() -> ConfigDict:
    """distilgpt2 learns Python from the running interpreter's standard library."""
    config = default_config()
    config.model = "distilbert/distilgpt2"
    config.data = {"python": f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py"}
    config.tokenizer.new_tokens = 2048
    config.batch_size = 2
    config.stage1.tokens = 12e3
    config.stage2.tokens = 24e3
    config.checkpoint_every = 100
    config.eval_bytes = 20_000
    return config


def read_python_file(location: Location, kind: str, cure: str) -> dict[str, Any]:
    """The file's names, and under "config" what its get_config() returns, if it has one."""
    path = Path(location).expanduser()
    if not path.is_file():
        raise UserError(f"no {kind} file at '{location}'; check the path")
    try:
        names = runpy.run_path(str(path))
        if "get_config" in names:
            names["config"] = ConfigDict(dict(names["get_config"]().items()), type_safe=False)
    except Exception as error:  # The file is the user's own code.
        raise UserError(f"{path}: {type(error).__name__}: {error}; {cure}") from error
    return names


def read_config_file(location: Location) -> ConfigDict:
    cure = "it needs a get_config() that returns a config"
    if "get_config" not in (names := read_python_file(location, "config", cure)):
        raise UserError(f"{location} is not a config file; {cure}")
    return names["config"]


def _unknown_key(key: str, known: Iterable[str]) -> UserError:
    close = difflib.get_close_matches(key, list(known), n=1)
    return UserError(
        f"unknown config key '{key}'; " + (f"did you mean '{close[0]}'?" if close else "see docs/training.md")
    )


def _convert(value: Any, kind: Any, key: str) -> Any:
    """Checks a value against its field's type. A string, as flags give, is parsed as that type."""
    if typing.get_origin(kind) is typing.Union:
        return None if value is None or str(value).lower() == "none" else _convert(value, typing.get_args(kind)[0], key)
    if typing.get_origin(kind) is dict and isinstance(value, Mapping):
        return {name: _convert(each, typing.get_args(kind)[1], f"{key}.{name}") for name, each in value.items()}
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if kind is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if kind is float or float(str(value)).is_integer():
                return kind(float(str(value)))
    wanted = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}.get(
        kind, "a dict by source name"
    )
    raise UserError(f"config key '{key}' is {value!r}; it must be {wanted}")


def _override(defaults: Any, values: Any, prefix: str = "") -> Any:
    kinds = typing.get_type_hints(type(defaults))
    if not isinstance(values, Mapping):
        raise UserError(
            f"config key '{prefix[:-1]}' is a section; set a key in it, such as '{prefix}{next(iter(kinds))}'"
        )
    changes = {}
    for name, value in values.items():
        if name not in kinds:
            raise _unknown_key(prefix + name, (prefix + each for each in kinds))
        if dataclasses.is_dataclass(kinds[name]):
            changes[name] = _override(getattr(defaults, name), value, f"{prefix}{name}.")
        else:
            changes[name] = _convert(value, kinds[name], prefix + name)
    return dataclasses.replace(defaults, **changes)


def _as_dicts(value: Any) -> Any:
    return {key: _as_dicts(each) for key, each in value.items()} if isinstance(value, Mapping | ConfigDict) else value


def _apply(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        *path, name = key.split(".")
        section = values
        for part in path:
            section = section.setdefault(part, {})
            if not isinstance(section, dict):
                raise _unknown_key(key, values)
        section[name] = _as_dicts(value)
        if name in LENGTH_UNITS:  # A length beats an earlier one, in whatever unit.
            stronger = LENGTH_UNITS[: LENGTH_UNITS.index(name)]
            section.update({each: None for each in stronger if ".".join([*path, each]) not in changes})


def resolve(config: Config, *overrides: Mapping[str, Any]) -> RunSettings:
    """Keys that the config lacks keep their defaults. Each of `overrides` has dotted keys, and beats those before."""
    values = _as_dicts(config)
    for changes in overrides:
        _apply(values, changes)
    settings = _override(RunSettings(), values)
    return dataclasses.replace(settings, columns=columns_by_source(settings.columns, settings.data | settings.keep))
