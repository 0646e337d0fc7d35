"""`iptx generate`: what a model writes after a prompt."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from iptx_jax.corpus.conversation import Conversation, read_conversation
from iptx_jax.corpus.text import as_text
from iptx_jax.errors import UserError
from iptx_jax.evaluate.folder import open_model
from iptx_jax.hub import Location
from iptx_jax.models.decoding import Decoding
from iptx_jax.settings import DEFAULT_GENERATED_TOKENS, Sampling, check_range
from iptx_jax.storage import Json
from iptx_jax.tokenizer.folder import Tokenizer


@dataclass(frozen=True)
class Generation:
    text: str
    ids: list[int]
    prompt_ids: list[int]
    stopped: bool  # At an end token, which is in neither `text` nor `ids`.


def encode_prompt(prompt: str, tokenizer: Tokenizer) -> list[int]:
    if isinstance(prompt, Conversation):
        return tokenizer.chat.encode([prompt], reply_follows=True)[0]
    return tokenizer.encode([prompt], add_special_tokens=True)[0] or [tokenizer.start_id]


def generate(
    model: Location,
    prompt: str | list[Json],
    max_tokens: int = DEFAULT_GENERATED_TOKENS,
    on_text: Callable[[str], object] = lambda text: None,
    **sampling: Any,
) -> Generation:
    """Continues a text, or replies to a list of messages. `on_text` gets the text as it is written.

    `sampling` has the fields of `Sampling`, and is greedy by default.
    """
    check_range("max_tokens", max_tokens, 1)
    checked = Sampling(**sampling)
    document = as_text(prompt if isinstance(prompt, str) else read_conversation(prompt, None, "prompt"), "prompt")
    with open_model(model) as (decoder, tokenizer, layout):
        prompt_ids, context = encode_prompt(document, tokenizer), decoder.spec.context
        if len(prompt_ids) >= context:
            raise UserError(f"the prompt has {len(prompt_ids):,} tokens, and the model {context:,} positions; cut it")
        count, decoding = min(max_tokens, context - len(prompt_ids)), Decoding(decoder, tokenizer.size, layout)
        del decoder
        characters, ids = codecs.getincrementaldecoder("utf-8")(errors="replace"), []
        for (token,) in decoding.steps([prompt_ids], count, checked):
            if token in tokenizer.stop_ids:
                break
            ids.append(int(token))
            on_text(characters.decode(tokenizer.raw([token])))
    on_text(characters.decode(b"", final=True))
    return Generation(tokenizer.raw(ids).decode(errors="replace"), ids, prompt_ids, stopped=len(ids) < count)
