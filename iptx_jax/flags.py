"""The command line's grammar."""

import argparse
from pathlib import PurePath
from typing import Any, NoReturn

from iptx_jax.errors import UserError
from iptx_jax.settings import DEFAULT_EVAL_LIMIT, DEFAULT_NEW_TOKENS, LARGEST_PROFILE_SIZE, SPLITS, TokenizerSettings

CONFIG_PREFIX = "--config."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


class _Named(argparse.Action):
    """Collects repeated NAME=VALUE flags in a dict. A bare path is named after its file."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, option: str | None = None) -> None:
        name, equals, value = text.partition("=")
        if not equals or "/" in name:
            value = text
            name = PurePath(text).name.partition(".")[0] if self.metavar == "NAME=PATH" else ""
        found = getattr(namespace, self.dest) or {}
        if name in found:
            parser.error(f"{option} is given twice for '{name}'; a folder or glob puts several files under one name")
        setattr(namespace, self.dest, found | {name: value})


def _add_data(parser: argparse.ArgumentParser, purpose: str, required: bool = False) -> None:
    add = parser.add_argument
    add(
        "--data",
        action=_Named,
        metavar="NAME=PATH",
        required=required,
        help=f"{purpose}: a file, folder, glob or tfds:NAME",
    )
    add(
        "--column",
        dest="columns",
        action=_Named,
        metavar="[NAME=]COLUMN",
        help="the column with the text (default: text)",
    )


def _add_growth(parser: argparse.ArgumentParser, model_required: bool = True, extends: bool = True) -> None:
    add, default = parser.add_argument, TokenizerSettings()
    add("--model", required=model_required, help="a Hugging Face name or a local folder")
    _add_data(parser, "text to get better at", required=not extends)
    add("--keep", action=_Named, metavar="NAME=PATH", help="text to stay good at")
    add("--weight", dest="weights", action=_Named, metavar="NAME=NUMBER", help="a source's weight (default: 1)")
    if extends:
        add(
            "--new-tokens",
            type=int,
            metavar="N",
            help=f"tokens to add (default: {DEFAULT_NEW_TOKENS}, or just the terms)",
        )
        add("--runtime", choices=["transformers"], help="what must reproduce the tokenizer (default: transformers)")
        add("--terms", metavar="FILE", help="words to make single tokens, one a line")
        add("--prune", action="store_true", default=None, help="give new tokens the ids of unused old ones")
    else:
        add("--new-tokens", type=int, metavar="N", help=f"the largest size to try (default: {LARGEST_PROFILE_SIZE})")
    add("--split", choices=SPLITS, help="where text is cut before merging (default: auto)")
    add(
        "--guard",
        type=float,
        metavar="F",
        help=f"most a merge's rate in kept text may be, over its rate in --data (default: {default.guard})",
    )
    add("--min-count", type=int, metavar="N", help=f"fewest times a pair must occur (default: {default.min_count})")
    add("--max-token-length", type=int, metavar="N", help=f"in characters (default: {default.max_token_length})")
    add("--max-phrase-words", type=int, metavar="N", help=f"with --split phrases (default: {default.max_phrase_words})")
    add("--max-text-gb", type=float, metavar="GB", help=f"a larger source is sampled (default: {default.max_text_gb})")
    add(
        "--memory-gb",
        type=float,
        metavar="GB",
        help=f"budget for counting and merging (default: {default.memory_gb:g})",
    )


def _add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a Python file with get_config()")
    _add_growth(parser, model_required=False)
    parser.add_argument(
        "--held-out", action=_Named, metavar="NAME=PATH", help="a source's evaluation text (default: part of it)"
    )
    parser.epilog = "--config.KEY=VALUE sets any config key, such as --config.stage1.steps=100."


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="iptx", description="Give a pre-trained language model a better tokenizer.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    profile = command("profile", "Is expansion worth it, and how many tokens?")
    _add_growth(profile, extends=False)
    profile.add_argument(
        "--out", default="iptx-profile", metavar="DIR", help="for the plot and the terms (default: iptx-profile)"
    )

    extend = command("extend", "Extend a tokenizer, without touching the model.")
    _add_growth(extend)
    extend.add_argument("--out", required=True, metavar="DIR", help="the folder to write the tokenizer to")

    run = command("run", "Extend a tokenizer and adapt the model. With only --workdir, a demonstration.")
    run.add_argument("--workdir", required=True, metavar="DIR", help="a folder or gs:// path; the same command resumes")
    _add_recipe(run)
    hosts = run.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="find the other hosts through Cloud TPU or Slurm")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or name the first host, with the next two flags")
    hosts.add_argument("--processes", type=int, metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I")

    evaluate = command("eval", "Score models in bits per byte.")
    evaluate.add_argument("models", nargs="+", metavar="MODEL", help="a Hugging Face name or a local folder")
    _add_data(evaluate, "text to score", required=True)
    evaluate.add_argument(
        "--max-bytes",
        type=int,
        default=DEFAULT_EVAL_LIMIT,
        metavar="N",
        help="a larger source is sampled (default: %(default)s)",
    )
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of a table")

    plan = command("plan", "Memory, FLOPs and time of a run, before paying for them.")
    _add_recipe(plan)
    plan.add_argument("--workdir", help=argparse.SUPPRESS)  # So that a run's command line works as it is.
    plan.add_argument(
        "--accelerator", default="tpu-v5p", metavar="NAME", help="such as tpu-v6e or h100 (default: %(default)s)"
    )
    plan.add_argument("--devices", type=int, metavar="N", help="how many of them (default: what the mesh names)")
    plan.add_argument(
        "--mfu", type=float, default=0.35, help="the share of peak FLOPs to assume (default: %(default)s)"
    )
    plan.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    """The flags, with those of the form --config.KEY=VALUE under `overrides`."""
    ordinary, overrides, remaining = [], {}, iter(arguments)
    for argument in remaining:
        if argument.startswith(CONFIG_PREFIX) and arguments[0] in ("run", "plan"):
            key, equals, value = argument.removeprefix(CONFIG_PREFIX).partition("=")
            overrides[key] = value if equals else next(remaining, "")
        else:
            ordinary.append(argument)
    return _build_parser().parse_args(ordinary, argparse.Namespace(overrides=overrides))
