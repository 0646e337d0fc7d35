"""A conversation as a document."""

import json
from contextlib import suppress
from typing import Any

from iptx_jax.errors import UserError
from iptx_jax.storage import Json

COLUMN, TOOLS = "messages", "tools"


class Conversation(str):
    """As text it is its messages' contents, which is what merges are learned from and duplicates found by.

    A tokenizer renders `messages` through the model's chat template instead.
    """

    messages: list[Json]
    tools: list[Json] | None

    @classmethod
    def of(cls, messages: list[Json], tools: list[Json] | None = None) -> Conversation:
        conversation = cls("\n".join(message["content"] for message in messages))
        conversation.messages, conversation.tools = messages, tools
        return conversation


def _content(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(str(part.get("text")) for part in value)
    return "" if value is None else value  # A message that only calls a tool has none.


def _read_tools(tools: Any, where: object) -> list[Json] | None:
    """Tools differ in their fields, so tables usually hold them as JSON text."""
    if isinstance(tools, str):
        with suppress(ValueError):
            tools = json.loads(tools)
    if tools and not isinstance(tools, list):
        raise UserError(f"{where}: '{TOOLS}' is not a list; write it as one, or as a list's JSON")
    return tools if isinstance(tools, list) else None


def read_conversation(messages: list[Json], tools: Any, where: object) -> Conversation:
    checked = []
    for message in messages:
        # Parquet gives every message every field, with None where it has no value.
        fields = {k.lower(): v for k, v in message.items() if v is not None}
        role, content = fields.get("role"), _content(fields.get("content"))
        if not (isinstance(role, str) and isinstance(content, str) and fields.keys() & {"content", "tool_calls"}):
            raise UserError(f'{where}: a message lacks a role or text; write each as {{"role": ..., "content": ...}}')
        checked.append(fields | {"role": role.strip().lower(), "content": content})
    return Conversation.of(checked, _read_tools(tools, where))


def to_json(document: str) -> Any:
    return vars(document) if isinstance(document, Conversation) else document


def from_json(stored: Any) -> str:
    return stored if isinstance(stored, str) else Conversation.of(**stored)
