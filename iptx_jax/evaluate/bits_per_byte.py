"""Bits per byte: the measure that stays comparable when the tokenizer changes."""

import math
from dataclasses import dataclass

from iptx_jax.adapt.rows import Pieces
from iptx_jax.corpus.conversation import Conversation
from iptx_jax.evaluate.likelihood import Continuation, sequence_scores, shared_length
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layout import Layout
from iptx_jax.tokenizer.folder import Tokenizer


@dataclass(frozen=True)
class Score:
    bits_per_byte: float
    bytes: int
    tokens: int
    new_token_probability: float  # The mean share of the next-token distribution that new rows get.


def _last_reply(conversation: Conversation, tokenizer: Tokenizer) -> tuple[Continuation, str]:
    """Only the reply counts. A template's fixed text is soon learned by heart, and would flatter any training."""
    messages = conversation.messages
    last = max((at for at, each in enumerate(messages) if at and each["role"] == "assistant"), default=None)
    if last is None:
        return Continuation([tokenizer.start_id], tokenizer.encode([str(conversation)])[0]), conversation
    (prompt,) = tokenizer.chat.encode([Conversation.of(messages[:last], conversation.tools)], reply_follows=True)
    (whole,) = tokenizer.chat.encode([Conversation.of(messages[: last + 1], conversation.tools)])
    seam = max(1, shared_length(prompt, whole))
    context, reply = whole[:seam], whole[seam:]
    end = max((at for at, token in enumerate(reply) if token in tokenizer.stop_ids), default=len(reply))
    return Continuation(context, reply[: end + 1]), messages[last]["content"]


def _respelled(ids: list[int], spellings: Pieces) -> list[int]:
    return [piece for token in ids for piece in spellings.get(token, [token])]


def measure(
    model: Decoder, tokenizer: Tokenizer, texts: list[str], layout: Layout, label: str, traded: Pieces | None = None
) -> Score:
    """Each text is scored alone, after the start token. No end token is scored, as it stands for no bytes.

    `traded` respells those of the tokenizer's ids that mean something else to the model.
    """
    plain = [text for text in texts if not isinstance(text, Conversation)]
    replies = [_last_reply(text, tokenizer) for text in texts if isinstance(text, Conversation)]
    sequences = [Continuation([tokenizer.start_id], ids) for ids in tokenizer.encode(plain)]
    sequences += [sequence for sequence, _ in replies]
    if traded:
        sequences = [Continuation(*(_respelled(ids, traded) for ids in sequence)) for sequence in sequences]
    nats, moved = sequence_scores(model, sequences, layout, label).sum(0).tolist()
    size = sum(len(text.encode()) for text in plain + [text for _, text in replies])
    tokens = sum(len(sequence.scored) for sequence in sequences)
    return Score(nats / math.log(2) / max(1, size), size, tokens, moved / max(1, tokens))
