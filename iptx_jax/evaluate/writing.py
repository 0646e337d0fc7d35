"""The health of what a model writes, which bits per byte and multiple choice do not show."""

import codecs
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from iptx_jax.corpus.conversation import Conversation
from iptx_jax.corpus.held_out import sample_passages
from iptx_jax.evaluate.generate import encode_prompt
from iptx_jax.models.decoding import Decoding
from iptx_jax.settings import Sampling
from iptx_jax.storage import Json
from iptx_jax.tokenizer.folder import Tokenizer

_SAMPLING = Sampling(temperature=0.7, top_k=40)
_PROMPT_CHARACTERS = 80
_WRITTEN_CHARACTERS = 200  # Every tokenizer gets the tokens for this much, so that loops have the same room.
_LOOP_SPAN = 10
_LOOP_SHARE = 0.3
_ALPHABET_SHARE = 0.95
_IN_ALPHABET = 0.6
_PROFILE_BYTES = 50_000
_SHOWN = 3


def loops(text: str) -> bool:
    """Whether much of the text repeats what it has said before."""
    spans = [text[at : at + _LOOP_SPAN] for at in range(min(len(text), _WRITTEN_CHARACTERS) - _LOOP_SPAN + 1)]
    return len(set(spans)) < (1 - _LOOP_SHARE) * len(spans)


def is_utf8(raw: bytes) -> bool:
    """The token limit may cut the last character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(raw)
    except UnicodeDecodeError:
        return False
    return True


def _pairs(text: str) -> Counter[str]:
    return Counter(text[at : at + 2] for at in range(len(text) - 1))


class Languages:
    """Tells the sources apart by their letters and their pairs of characters."""

    def __init__(self, texts: Mapping[str, list[str]]) -> None:
        samples = {name: " ".join(sample_passages(each, _PROFILE_BYTES)).lower() for name, each in texts.items()}
        self._pairs = {name: _pairs(text) for name, text in samples.items()}
        self._alphabets: dict[str, set[str]] = {name: set() for name in samples}
        for name, text in samples.items():
            letters = Counter(filter(str.isalpha, text))
            left = _ALPHABET_SHARE * letters.total()
            for letter, count in letters.most_common():
                if left > 0:
                    self._alphabets[name].add(letter)
                left -= count

    def _fit(self, pairs: Counter[str], name: str) -> float:
        known, total = self._pairs[name], max(1, self._pairs[name].total())
        return sum(count * math.log(known[pair] / total + 1e-5) for pair, count in pairs.items()) / pairs.total()

    def is_in(self, text: str, name: str) -> bool:
        letters, pairs = list(filter(str.isalpha, text.lower())), _pairs(text.lower())
        if len(letters) < 2 or fmean(letter in self._alphabets[name] for letter in letters) < _IN_ALPHABET:
            return False
        # Two sources may share a language, so another must fit clearly better.
        return max(self._fit(pairs, other) for other in self._pairs) < self._fit(pairs, name) + 0.3


def _prompt(passage: str) -> str:
    if isinstance(passage, Conversation):
        asked = max(at for at, each in enumerate(passage.messages) if each["role"] != "assistant" or not at)
        return Conversation.of(passage.messages[: asked + 1], passage.tools)
    start = passage[:_PROMPT_CHARACTERS]
    return start[: max(start.rfind(" ", _PROMPT_CHARACTERS // 2), 0) or None]


def _shown(prompt: str) -> str:
    """A reply starts a new line, where a continuation runs on."""
    return f"{prompt}\n" if isinstance(prompt, Conversation) else prompt


def _token_figures(replies: list[list[int]], tokenizer: Tokenizer, new_ids: Collection[int]) -> tuple[float, float]:
    tokens = max(1, sum(map(len, replies)))
    characters = sum(len(tokenizer.raw(ids).decode(errors="ignore")) for ids in replies)
    return characters / tokens, sum(token in new_ids for ids in replies for token in ids) / tokens


def check_writing(
    decoding: Decoding, tokenizer: Tokenizer, new_ids: Collection[int], texts: Mapping[str, list[str]], count: int
) -> Json:
    """For each source, figures on `count` sampled continuations of its passages."""
    languages, figures = Languages(texts), {}
    for name, documents in texts.items():
        passages: Sequence[str] = sample_passages(documents, _PROFILE_BYTES)
        characters_a_token, new_share = _token_figures(tokenizer.encode(passages), tokenizer, new_ids)
        prompts, room = list(map(_prompt, passages[:count])), decoding.spec.context // 2
        length = min(room, math.ceil(_WRITTEN_CHARACTERS / characters_a_token))
        prompt_ids = [encode_prompt(prompt, tokenizer)[-room:] for prompt in prompts]
        replies = decoding.complete(prompt_ids, length, _SAMPLING, tokenizer.stop_ids)
        written = [tokenizer.raw(ids).decode(errors="replace") for ids in replies]
        own_characters_a_token, own_new_share = _token_figures(replies, tokenizer, new_ids)
        figures[name] = {
            "samples": len(prompts),
            "looping": fmean(map(loops, written)),
            "in_language": fmean([languages.is_in(text, name) for text in written if text.strip()] or [0]),
            "valid_utf8": fmean(is_utf8(tokenizer.raw(ids)) for ids in replies),
            "new_token_share": own_new_share,
            "reference_new_token_share": new_share,
            "characters_per_token": own_characters_a_token,
            "reference_characters_per_token": characters_a_token,
            "examples": [{"prompt": _shown(x), "text": y} for x, y in zip(prompts[:_SHOWN], written, strict=False)],
        }
    return figures
