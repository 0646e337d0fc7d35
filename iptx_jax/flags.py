"""The command line's grammar."""

import argparse
from pathlib import PurePath
from typing import Any, NoReturn

from iptx_jax import settings
from iptx_jax.errors import UserError

CONFIG_PREFIX = "--config."

_DEFAULT = "(default: %(default)s)"
_MODEL = "a Hugging Face name or a local folder"
_WORKDIR = "a folder or gs:// path; the same command resumes"
_JSON = "print JSON instead of a table"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


class _Named(argparse.Action):
    """Collects repeated NAME=VALUE flags in a dict. A bare path is named after its file."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, option: str | None = None) -> None:
        name, equals, value = text.partition("=")
        if not equals or "/" in name:
            value = text
            name = PurePath(text).name.partition(".")[0] if str(self.metavar).endswith("PATH") else ""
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
    add, default = parser.add_argument, settings.TokenizerSettings()
    add("--model", required=model_required, help=_MODEL)
    _add_data(parser, "text to get better at", required=not extends)
    add("--keep", action=_Named, metavar="NAME=PATH", help="text to stay good at")
    add("--weight", dest="weights", action=_Named, metavar="NAME=NUMBER", help="a source's weight (default: 1)")
    if extends:
        add(
            "--new-tokens",
            type=int,
            metavar="N",
            help=f"tokens to add (default: {settings.DEFAULT_NEW_TOKENS}, or just the terms)",
        )
        add("--terms", metavar="FILE", help="words to make single tokens, one a line")
        add("--prune", action="store_true", default=None, help="give new tokens the ids of unused old ones")
    else:
        add(
            "--new-tokens",
            type=int,
            metavar="N",
            help=f"the largest size to try (default: {settings.LARGEST_PROFILE_SIZE})",
        )
    add("--runtime", choices=settings.RUNTIMES, help="what must reproduce the tokenizer (default: transformers)")
    add("--split", choices=settings.SPLITS, help="where text is cut before merging (default: auto)")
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


def _add_tasks(parser: argparse.ArgumentParser) -> None:
    purpose = "multiple choice: JSON lines with context, choices and label"
    parser.add_argument("--task", dest="tasks", action=_Named, metavar="[NAME=]PATH", help=purpose)


def _add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a Python file with get_config()")
    _add_growth(parser, model_required=False)
    parser.add_argument(
        "--held-out", action=_Named, metavar="NAME=PATH", help="a source's evaluation text (default: part of it)"
    )
    _add_tasks(parser)
    parser.epilog = "--config.KEY=VALUE sets any config key, such as --config.stage1.steps=100."


def _add_profile(parser: argparse.ArgumentParser) -> None:
    _add_growth(parser, extends=False)
    parser.add_argument("--out", default="iptx-profile", metavar="DIR", help=f"for the plot and the terms {_DEFAULT}")


def _add_extend(parser: argparse.ArgumentParser) -> None:
    _add_growth(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write the tokenizer to")


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts").add_argument
    add("--distributed", action="store_true", help="find the other hosts through Cloud TPU or Slurm")
    add("--coordinator", metavar="HOST:PORT", help="or name the first host, with the next two flags")
    add("--processes", type=int, metavar="N")
    add("--process-id", type=int, metavar="I")


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help=_WORKDIR)
    _add_recipe(parser)
    _add_hosts(parser)


def _add_sweep(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a Python file with ARMS, and perhaps SEEDS and get_config()")
    add("--workdir", metavar="DIR", help=_WORKDIR)
    add("--list", action="store_true", help="print the jobs and their cost, and run none")
    add("--index", type=int, metavar="I", help="run only this job of the list, as in a job array")
    add("--only", nargs="+", metavar="ARM", help="run only these arms")
    add("--seeds", nargs="+", type=int, metavar="N", help="in place of the file's")
    add("--shared", metavar="DIR", help="keep the steps here, for other sweeps to use too (default: in --workdir)")
    add("--json", action="store_true", help=_JSON)
    _add_recipe(parser)
    _add_hosts(parser)


def _add_eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help=_MODEL)
    _add_data(parser, "text to score")
    _add_tasks(parser)
    add("--health", action="store_true", help="also judge what the models write, and give them a cloze test")
    add("--max-items", type=int, default=settings.Checks.task_items, metavar="N", help=f"of a task {_DEFAULT}")
    add(
        "--max-bytes", type=int, default=settings.DEFAULT_EVAL_LIMIT, metavar="N", help=f"sample beyond this {_DEFAULT}"
    )
    add("--json", action="store_true", help=_JSON)


def _add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--prompt", required=True, metavar="TEXT")
    add("--chat", action="store_true", help="send the prompt as a user's message, through the chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--max-tokens", type=int, default=settings.DEFAULT_GENERATED_TOKENS, metavar="N", help=_DEFAULT)
    add("--temperature", type=float, metavar="T", help="sample at this temperature (default: 0, greedy)")
    add("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that together have this share")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add("--json", action="store_true", help="print the text and the ids as JSON")


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--gguf", required=True, metavar="FILE", help="the file to write")
    add("--type", type=str.upper, choices=settings.GGUF_TYPES, default="F16", help=f"of the matrices {_DEFAULT}")
    add("--inexact", action="store_true", help="accept other ids on unusual input, such as text that is not NFC")


def _add_speed(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", metavar="BASE", help=_MODEL)
    add("expanded", metavar="EXPANDED", help=_MODEL)
    _add_data(parser, "text to time, in each language", required=True)
    add("--type", default="Q4_0", help=f"a llama.cpp quantisation {_DEFAULT}")
    add("--tokens", type=int, default=settings.DEFAULT_TIMED_TOKENS, metavar="N", help=f"to time a source {_DEFAULT}")
    add("--threads", type=int, metavar="N", help="(default: the physical cores, up to 8)")
    add("--llama-cpp", metavar="DIR", help="the folder with llama-server (default: llama-cpp-python, else PATH)")
    add("--json", action="store_true", help=_JSON)


def _add_plan(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_recipe(parser)
    add("--workdir", help=argparse.SUPPRESS)  # So that a run's command line works as it is.
    add("--accelerator", default="tpu-v5p", metavar="NAME", help=f"such as tpu-v6e or h100 {_DEFAULT}")
    add("--devices", type=int, metavar="N", help="how many of them (default: what the mesh names)")
    add("--mfu", type=float, default=0.35, help=f"the share of peak FLOPs to assume {_DEFAULT}")
    add("--json", action="store_true", help=_JSON)


_COMMANDS = {
    "profile": (_add_profile, "Is expansion worth it, and how many tokens?"),
    "extend": (_add_extend, "Extend a tokenizer, without touching the model."),
    "run": (_add_run, "Extend a tokenizer and adapt the model. With only --workdir, a demonstration."),
    "eval": (_add_eval, "Score models: bits per byte, multiple choice and the health of their writing."),
    "generate": (_add_generate, "Continue a prompt, or reply to it."),
    "export": (_add_export, "Write a model as GGUF, for llama.cpp."),
    "speed": (_add_speed, "Time a base and its expansion in llama.cpp."),
    "plan": (_add_plan, "Memory, FLOPs and time of a run, before paying for them."),
    "sweep": (_add_sweep, "Run the arms of an ablation, and compare them."),
}


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="iptx", description="Give a pre-trained language model a better tokenizer.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, purpose) in _COMMANDS.items():
        add_flags(commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False))
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    """The flags, with those of the form --config.KEY=VALUE under `overrides`."""
    ordinary, overrides, remaining = [], {}, iter(arguments)
    for argument in remaining:
        if argument.startswith(CONFIG_PREFIX) and arguments[0] in ("run", "plan", "sweep"):
            key, equals, value = argument.removeprefix(CONFIG_PREFIX).partition("=")
            overrides[key] = value if equals else next(remaining, "")
        else:
            ordinary.append(argument)
    return _build_parser().parse_args(ordinary, argparse.Namespace(overrides=overrides))
