"""Renders conversations through a model's chat template, as transformers does, and encodes them."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import regex
from jinja2.sandbox import ImmutableSandboxedEnvironment

from iptx_jax.corpus.conversation import Conversation
from iptx_jax.errors import UserError
from iptx_jax.storage import Json, read_optional_json
from iptx_jax.tokenizer.library import Encoder

# Stands before a special token's spelling wherever it is meant as that token. No text has these noncharacters.
_MEANT = "\ufdd0\ufdef\ufdd1"
_TRAINING_TAGS = regex.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def read_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    files = read_optional_json(folder / "chat_template.json") | read_optional_json(folder / "tokenizer_config.json")
    template = files.get("chat_template")
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}.get("default")
    return template


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # The generation tag only marks the replies.
    plain = _TRAINING_TAGS.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template)
    return environment.from_string(plain)


class Chat:
    """The template's special tokens become those tokens. One that a message spells stays text."""

    def __init__(self, folder: Path, tokenizer_json: Json, named_tokens: dict[str, str]) -> None:
        if (template := read_template(folder)) is None:
            raise UserError(f"{folder} has no chat template, which conversations need; choose a chat model")
        try:
            self._template = _compile(template)
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template in {folder} is broken ({error}); restore it") from error
        self._named_tokens = {f"{role}_token": token for role, token in named_tokens.items()}
        added, model = tokenizer_json["added_tokens"], tokenizer_json["model"]
        renamed = {token["content"]: _MEANT + token["content"] for token in added if token["special"]}
        spellings = "|".join(map(regex.escape, sorted(renamed, key=len, reverse=True))) or "(?!)"
        self._special = regex.compile(f"({_MEANT})?({spellings})")
        # Under their new names they are ordinary added tokens, which an `Encoder` finds.
        added = [each | {"content": renamed.get(each["content"], each["content"]), "special": False} for each in added]
        vocab = {renamed.get(token, token): index for token, index in model["vocab"].items()}
        model = model | {"vocab": vocab, "unk_token": renamed.get(model.get("unk_token"), model.get("unk_token"))}
        self._encoder = Encoder(tokenizer_json | {"added_tokens": added, "model": model, "post_processor": None})

    def _toggle(self, value: Any) -> Any:
        """Marks each special token that is not marked, and unmarks the others."""
        if isinstance(value, dict):
            return {key: self._toggle(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._toggle, value))
        if isinstance(value, str):
            return self._special.sub(lambda found: found[2] if found[1] else _MEANT + found[2], value)
        return value

    def _render(self, conversation: Conversation, reply_follows: bool) -> str:
        messages, tools = self._toggle([conversation.messages, conversation.tools])
        try:
            rendered = self._template.render(
                messages=messages, tools=tools, add_generation_prompt=reply_follows, **self._named_tokens
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(
                f"the chat template refuses the conversation that starts {conversation[:40]!r} ({error}); mend it"
            ) from error
        return self._toggle(rendered)

    def encode(self, conversations: Sequence[Conversation], reply_follows: bool = False) -> list[list[int]]:
        return self._encoder.encode([self._render(each, reply_follows) for each in conversations])
