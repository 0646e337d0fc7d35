"""The `iptx` program. Each command is a thin call of a public function, imported only when it runs."""

import atexit
import dataclasses
import gc
import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import iptx_jax
from iptx_jax import flags, tables
from iptx_jax.console import say
from iptx_jax.errors import Preempted, UserError
from iptx_jax.settings import Sampling, TokenizerSettings, columns_by_source


def _given(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _tokenizer_flags(arguments: Namespace) -> dict[str, Any]:
    return _given(arguments, (field.name for field in dataclasses.fields(TokenizerSettings)))


def _columns(arguments: Namespace, names: Collection[str] | None) -> dict[str, str]:
    return columns_by_source(arguments.columns or {}, names or ())


def _text_flags(arguments: Namespace) -> dict[str, Any]:
    texts = _given(arguments, ["data", "keep"])
    try:
        weights = {name: float(weight) for name, weight in (arguments.weights or {}).items()}
    except ValueError as error:
        raise UserError(f"--weight {arguments.weights} is not a number; write NAME=2") from error
    return texts | {
        "weights": weights,
        "columns": _columns(arguments, [name for each in texts.values() for name in each]),
    }


def _overrides(arguments: Namespace) -> dict[str, Any]:
    """The flags as dotted config keys."""
    overrides = _given(arguments, ["model", "data", "keep", "held_out"])
    if "" in (arguments.columns or {}):  # One column for all sources beats a config's own for each.
        overrides["columns"] = {}
    by_name = {"weights": arguments.weights, "columns": arguments.columns, "checks.tasks": arguments.tasks}
    for section, values in (by_name | {"tokenizer": _tokenizer_flags(arguments)}).items():
        overrides |= {f"{section}.{name}": value for name, value in (values or {}).items()}
    return overrides | arguments.overrides


def _config(arguments: Namespace) -> dict[str, Any]:
    from iptx_jax import config

    overrides = _overrides(arguments)
    if arguments.config:
        start = config.read_config_file(arguments.config)
    else:
        own_job = any(key.startswith(("model", "data")) for key in overrides)
        start = config.default_config() if own_job else config.demo_config()
    return dataclasses.asdict(config.resolve(start, overrides))


@contextmanager
def _with_other_hosts(arguments: Namespace) -> Iterator[None]:
    cluster = _given(arguments, ["coordinator", "processes", "process_id"])
    if len(cluster) not in (0, 3):
        raise UserError("--coordinator, --processes and --process-id go together; give all three")
    if not cluster and not arguments.distributed:
        yield
        return
    from iptx_jax.hosts import noticing_lost_hosts

    iptx_jax.join_hosts(**cluster)
    try:
        with noticing_lost_hosts():
            yield
    except (UserError, OSError) as error:
        os._exit(_fail(str(error), 1))  # At an ordinary exit JAX waits five minutes for the others, and they for us.


def _profile(arguments: Namespace) -> None:
    profile = iptx_jax.profile(
        arguments.model, out=arguments.out, **_text_flags(arguments), **_tokenizer_flags(arguments)
    )
    tables.print_profile(profile)
    print(f"The curve, the figures and a terms file are in {arguments.out}")


def _extend(arguments: Namespace) -> None:
    tables.print_expansion(
        iptx_jax.extend(arguments.model, arguments.out, **_text_flags(arguments), **_tokenizer_flags(arguments))
    )
    print(f"The tokenizer is in {arguments.out}")


def _run(arguments: Namespace) -> None:
    config, folder = _config(arguments), arguments.workdir.rstrip("/")
    with _with_other_hosts(arguments):
        tables.print_results(iptx_jax.run(arguments.workdir, config))
    print(f"The model is in {folder}/model, and the report in {folder}/report.html")


def _sweep(arguments: Namespace) -> None:
    from iptx_jax.config import read_config_file

    config = read_config_file(arguments.config) if arguments.config else None
    choice = arguments.file, arguments.workdir, config, _overrides(arguments), arguments.seeds, arguments.only
    if arguments.list:
        _show(arguments, iptx_jax.list_sweep(*choice), tables.print_jobs)
        return
    if not arguments.workdir:
        raise UserError("a sweep needs a folder to work in; give --workdir DIR, or --list")
    with _with_other_hosts(arguments):
        table = iptx_jax.sweep(*choice, arguments.index, arguments.shared)
    _show(arguments, table, tables.print_sweep)
    say(f"results.csv, results.json and report.html are in {arguments.workdir}")
    if table["failed_now"]:
        raise UserError(f"{', '.join(table['failed_now'])} failed; the same command runs only what has not finished")


def _show(arguments: Namespace, result: Any, print_table: Callable[[Any], None]) -> None:
    if arguments.json:
        print(json.dumps(result, indent=2, default=dataclasses.asdict))
    else:
        print_table(result)


def _eval(arguments: Namespace) -> None:
    options = _given(arguments, ["max_bytes", "tasks", "max_items", "health"])
    scores = iptx_jax.score(arguments.models, arguments.data, _columns(arguments, arguments.data), **options)
    _show(arguments, scores, tables.print_scores)


def _generate(arguments: Namespace) -> None:
    turns = {"system": arguments.system, "user": arguments.prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    prompt = messages if arguments.chat or arguments.system is not None else arguments.prompt
    options = _given(arguments, ["max_tokens", *(field.name for field in dataclasses.fields(Sampling))])
    if not arguments.json:
        options["on_text"] = lambda text: print(text, end="", flush=True)
    _show(arguments, iptx_jax.generate(arguments.model, prompt, **options), lambda _: print())


def _export(arguments: Namespace) -> None:
    path = iptx_jax.export_gguf(arguments.model, arguments.gguf, arguments.type, arguments.inexact)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)")


def _speed(arguments: Namespace) -> None:
    texts = arguments.data, _columns(arguments, arguments.data)
    options = _given(arguments, ["tokens", "threads", "llama_cpp"])
    _show(
        arguments,
        iptx_jax.speed(arguments.base, arguments.expanded, *texts, arguments.type, **options),
        tables.print_speed,
    )


def _plan(arguments: Namespace) -> None:
    plan = iptx_jax.plan(_config(arguments), arguments.accelerator, arguments.devices, arguments.mfu)
    _show(arguments, plan, tables.print_plan)


_COMMANDS = {
    "profile": _profile,
    "extend": _extend,
    "run": _run,
    "eval": _eval,
    "generate": _generate,
    "export": _export,
    "speed": _speed,
    "plan": _plan,
    "sweep": _sweep,
}


def main(argv: list[str] | None = None) -> int:
    # A vocabulary is a million small objects with no cycles, which the collector would scan again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A summary may quote scripts that the locale lacks.
    try:
        arguments = flags.parse(sys.argv[1:] if argv is None else argv)
        _COMMANDS[arguments.command](arguments)
    except (UserError, OSError) as error:
        return _fail(str(error), 1)
    except Preempted as error:
        return _fail(str(error), 143)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _fail(message: str, status: int) -> int:
    print("iptx:", " ".join(message.splitlines()), file=sys.stderr, flush=True)
    return status
