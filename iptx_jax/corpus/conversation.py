"""A conversation as a document."""

from typing import Any

from iptx_jax.errors import UserError
from iptx_jax.storage import Json

COLUMN = "messages"


class Conversation(str):
    """As text it is its messages' contents, which is what merges are learned from and duplicates found by.

    A tokenizer renders `messages` through the model's chat template instead.
    """

    messages: list[Json]
    tools: list[Json] | None

    @classmethod
    def of(cls, messages: list[Json], tools: list[Json] | None = None) -> "Conversation":
        conversation = cls("\n".join(message["content"] for message in messages))
        conversation.messages, conversation.tools = messages, tools
        return conversation


def _content(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(str(part.get("text")) for part in value)
    return "" if value is None else value  # A message that only calls a tool has none.


def read_conversation(messages: list[Json], tools: Any, where: object) -> Conversation:
    checked = []
    for message in messages:
        # Parquet gives every message every field, with None where it has no value.
        fields = {k.lower(): v for k, v in message.items() if v is not None}
        role, content = fields.get("role"), _content(fields.get("content"))
        if not (isinstance(role, str) and isinstance(content, str) and fields.keys() & {"content", "tool_calls"}):
            raise UserError(f'{where}: a message lacks a role or text; write each as {{"role": ..., "content": ...}}')
        checked.append(fields | {"role": role.strip().lower(), "content": content})
    return Conversation.of(checked, tools if isinstance(tools, list) else None)


def to_json(document: str) -> Any:
    return vars(document) if isinstance(document, Conversation) else document


def from_json(stored: Any) -> str:
    return stored if isinstance(stored, str) else Conversation.of(**stored)
