"""The files that stand beside tokenizer.json, and what they say about special tokens."""

import itertools
import shutil
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from iptx_jax.corpus.conversation import Conversation
from iptx_jax.corpus.passages import cut_passages, in_batches
from iptx_jax.errors import UserError
from iptx_jax.storage import Json, read_optional_json, write_json
from iptx_jax.tokenizer.chat import Chat
from iptx_jax.tokenizer.library import Encoder
from iptx_jax.tokenizer.vocabulary import Vocabulary, read_tokenizer_json, read_vocabulary

# vocab.json, merges.txt and tokenizer.model are left behind: they would describe the old vocabulary.
_COPIED = ("special_tokens_map.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "expansion.json", *_COPIED)

# What transformers' tokenizer classes supply when the files name no special tokens.
_IMPLIED_TOKENS = {
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "qwen2": dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")

# `tokenizers` needs many times a text's size to encode it.
_PART_BYTES = 2**20
_BATCH_CHARACTERS = 2**21


def _tokenizer_config(folder: Path, added: Json) -> Json:
    config = read_optional_json(folder / "tokenizer_config.json")
    kind = config.get("tokenizer_class") or read_optional_json(folder / "config.json").get("model_type", "gpt2")
    implied = _IMPLIED_TOKENS.get(kind.lower().partition("tokenizer")[0], {})
    named = read_optional_json(folder / "special_tokens_map.json")
    return {key: token for key, token in implied.items() if token in added and key not in named} | config


def copy_files(names: tuple[str, ...], source: Path, destination: Path) -> None:
    for name in names:
        if (source / name).is_dir():
            shutil.copytree(source / name, destination / name, copy_function=shutil.copyfile)
        elif (source / name).exists():
            shutil.copyfile(source / name, destination / name)


def write_tokenizer(vocabulary: Vocabulary, base: Path, out: Path) -> None:
    config = _tokenizer_config(base, vocabulary.added)
    for key in ("auto_map", "tokenizer_file", "vocab_file", "merges_file", "fast_tokenizer_files"):
        config.pop(key, None)
    # These amend tokenizer.json, which now says it all.
    for key in ("legacy", "added_tokens_decoder"):
        config.pop(key, None)
    # Any other class rebuilds the pre-tokenizer by its own idea and ignores the file's.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if "vocab_size" in config:
        config["vocab_size"] = len(vocabulary)
    write_json(out / "tokenizer_config.json", config)
    write_json(out / "tokenizer.json", vocabulary.to_json(), compact=True)
    copy_files(_COPIED, base, out)


class Tokenizer(Encoder):
    """A folder's tokenizer, with its special tokens and its chat template."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._content = folder, read_tokenizer_json(folder)
        super().__init__(self._content)
        added = {token["content"]: token["id"] for token in self._content["added_tokens"]}
        self.size = max(len(self._content["model"]["vocab"]), max(added.values(), default=0) + 1)
        config = read_optional_json(folder / "special_tokens_map.json") | _tokenizer_config(folder, added)
        named = {role: config.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")}
        self._named = {role: x["content"] if isinstance(x, dict) else x for role, x in named.items() if x}
        configs = [read_optional_json(folder / name) for name in ("config.json", "generation_config.json")]

        def ids_of(role: str) -> list[int]:
            found = [added.get(self._named.get(role)), *(each.get(f"{role}_token_id") for each in configs)]
            listed = (token for each in found for token in (each if isinstance(each, list) else [each]))
            return list(dict.fromkeys(token for token in listed if token is not None and 0 <= token < self.size))

        self.special_ids = {role: found[0] for role in named if (found := ids_of(role))}
        self.stop_ids = ids_of("eos")
        (framed,), (plain,) = self.encode(["a"], add_special_tokens=True), self.encode(["a"])
        self.added_start = framed[0] if framed[0] != plain[0] else None
        self.added_end = framed[-1] if framed[-1] != plain[-1] else None

        # A chat model's own start and end tokens mark turns, and plain text must not teach it otherwise.
        end_of_text = next((added[token] for token in _ENDS_OF_TEXT if token in added), None)
        starts = [self.added_start, end_of_text, *ids_of("bos"), *self.stop_ids]
        ends = [end_of_text, *self.stop_ids, *ids_of("bos")]
        if all(end is None for end in ends):
            raise UserError(f"{folder} names no end-of-text token; set eos_token in its tokenizer_config.json")
        self.start_id: int = next(token for token in starts if token is not None)
        self.end_id: int = next(token for token in ends if token is not None)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.folder, self._content, self._named)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.folder)

    def _encode_mixed(self, documents: Sequence[str]) -> list[list[int]]:
        chats = [each for each in documents if isinstance(each, Conversation)]
        rendered = iter(self.chat.encode(chats) if chats else [])
        plain = iter(self.encode([each for each in documents if not isinstance(each, Conversation)]))
        return [next(rendered if isinstance(each, Conversation) else plain) for each in documents]

    def encode_documents(self, documents: Sequence[str]) -> list[np.ndarray]:
        """Like `encode`, but in bounded memory, and a conversation goes through the chat template."""
        parts = [list(cut_passages(text, _PART_BYTES)) for text in documents]
        batches = in_batches(itertools.chain.from_iterable(parts), _BATCH_CHARACTERS)
        encoded = (np.array(ids, np.int32) for batch in batches for ids in self._encode_mixed(batch))
        return [np.concatenate(list(itertools.islice(encoded, len(each)))) for each in parts]

    def raw(self, ids: Iterable[int]) -> bytes:
        """What the ids spell, which need not be whole characters."""
        return b"".join(self.vocabulary.raw(self.vocabulary.tokens[token]) for token in ids)
