"""Has a chat model answer requests about your text, for when you have no conversations for it to replay.

    python scripts/write_conversations.py HuggingFaceTB/SmolLM2-135M-Instruct en.jsonl chats.jsonl

The replies are model-written. Those that do not end within --max-tokens are dropped.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

from iptx_jax.console import track
from iptx_jax.corpus.conversation import Conversation
from iptx_jax.corpus.held_out import sample_text
from iptx_jax.corpus.sources import open_sources
from iptx_jax.evaluate.folder import open_model
from iptx_jax.models.decoding import Decoding
from iptx_jax.settings import Sampling

REQUESTS = [
    "Say this more simply: {}",
    "Write one question that this answers: {}",
    "{} What is this about? Answer briefly.",
    "Give this a short title: {}",
    "Rewrite this in a formal tone: {}",
    "Summarize in one sentence: {}",
]
BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    (source,) = open_sources({"text": arguments.text})
    lines = (line for text in sample_text(source, 2000 * arguments.count) for line in text.splitlines())
    sentences = sorted({part for line in lines for part in line.split(". ") if 50 < len(part) < 130})
    chosen = random.Random(0).sample(sentences, min(arguments.count, len(sentences)))
    asked = [[{"role": "user", "content": form.format(text)}] for form, text in zip(itertools.cycle(REQUESTS), chosen)]
    with open_model(arguments.model) as (model, tokenizer, layout), arguments.out.open("x", encoding="utf-8") as out:
        decoding = Decoding(model, tokenizer.size, layout)
        for first in track(range(0, len(asked), BATCH), "Answering"):
            chats = asked[first : first + BATCH]
            prompts = tokenizer.chat.encode(list(map(Conversation.of, chats)), reply_follows=True)
            sampling = Sampling(temperature=0.7, top_k=40, seed=first)
            replies = decoding.complete(prompts, arguments.max_tokens, sampling, tokenizer.stop_ids)
            for chat, ids in zip(chats, replies, strict=True):
                if len(ids) < arguments.max_tokens:
                    reply = {"role": "assistant", "content": tokenizer.raw(ids).decode(errors="replace")}
                    print(json.dumps({"messages": [*chat, reply]}, ensure_ascii=False), file=out)


if __name__ == "__main__":
    main()
