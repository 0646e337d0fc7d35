"""The `iptx` program. Each command is a thin call of a public function, imported only when it runs."""

import atexit
import dataclasses
import gc
import io
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

import iptx_jax
from iptx_jax import flags, tables
from iptx_jax.errors import Preempted, UserError
from iptx_jax.settings import Sampling, TokenizerSettings


def _given(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _tokenizer_flags(arguments: Namespace) -> dict[str, Any]:
    return _given(arguments, (field.name for field in dataclasses.fields(TokenizerSettings)))


def _columns(arguments: Namespace, names: Iterable[str]) -> dict[str, str]:
    """A --column without a name is for every source."""
    columns = dict(arguments.columns or {})
    return dict.fromkeys(names, columns.pop("")) | columns if "" in columns else columns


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


def _config(arguments: Namespace) -> dict[str, Any]:
    from iptx_jax import config

    if arguments.config:
        start = config.read_config_file(arguments.config)
    elif arguments.model or arguments.data or any(key.startswith(("model", "data")) for key in arguments.overrides):
        start = config.default_config()
    else:
        start = config.demo_config()
    overrides = _given(arguments, ["model", "data", "keep", "held_out"])
    overrides |= {f"weights.{name}": weight for name, weight in (arguments.weights or {}).items()}
    overrides |= {f"tokenizer.{key}": value for key, value in _tokenizer_flags(arguments).items()}
    settings = config.resolve(start, overrides | arguments.overrides)
    columns = settings.columns | _columns(arguments, settings.data | settings.keep)
    return dataclasses.asdict(settings) | {"columns": columns}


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
    config = _config(arguments)
    cluster = _given(arguments, ["coordinator", "processes", "process_id"])
    if len(cluster) not in (0, 3):
        raise UserError("--coordinator, --processes and --process-id go together; give all three")
    if cluster or arguments.distributed:
        iptx_jax.join_hosts(**cluster)
    tables.print_results(iptx_jax.run(arguments.workdir, config))
    print(f"The model is in {arguments.workdir.rstrip('/')}/model")


def _show(arguments: Namespace, result: Any, print_table: Callable[[Any], None]) -> None:
    if arguments.json:
        print(json.dumps(result, indent=2, default=dataclasses.asdict))
    else:
        print_table(result)


def _eval(arguments: Namespace) -> None:
    scores = iptx_jax.score(arguments.models, arguments.data, _columns(arguments, arguments.data), arguments.max_bytes)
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
    print("iptx:", " ".join(message.splitlines()), file=sys.stderr)
    return status
