"""A BPE tokenizer.json as editable data, in the 1.0 file form that every `tokenizers` release reads."""

import copy
from collections.abc import Mapping
from pathlib import Path

from iptx_jax.errors import UserError
from iptx_jax.storage import Json, read_json, read_optional_json

SENTENCEPIECE_SPACE = "▁"

# Byte-level files spell a printable byte as itself, and the others as U+0100 onwards, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}
_UNSPELLING = {character: byte for byte, character in _SPELLING.items()}
_FALLBACK_BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}


def components(component: Json | None) -> list[Json]:
    """A normaliser or pre-tokenizer as a flat list of its steps."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    steps = component.get("pretokenizers") or component.get("normalizers") or []
    return [part for step in steps for part in components(step)]


class Vocabulary:
    """Tokens are kept as the file spells them; `raw` and `spell` convert to and from their bytes."""

    def __init__(self, content: Json) -> None:
        model = content["model"]
        self.content = content
        self.normalizer: Json | None = content.get("normalizer")
        self.pre_tokenizer: Json | None = content.get("pre_tokenizer")
        self.added = {token["content"]: token for token in content.get("added_tokens", [])}
        # Once model.vocab grows, `tokenizers` renumbers any added token that is not written into it.
        self.ids: dict[str, int] = model["vocab"] | {text: token["id"] for text, token in self.added.items()}
        self.tokens = [""] * (max(self.ids.values()) + 1)
        for token, index in self.ids.items():
            self.tokens[index] = token
        merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        self.merges: list[tuple[str, str]] = [(left, right) for left, right in merges]
        self.byte_level = any(step["type"] == "ByteLevel" for step in components(self.pre_tokenizer))
        self.looks_up_words = bool(model.get("ignore_merges"))

    def __len__(self) -> int:
        return len(self.tokens)

    def copy(self) -> Vocabulary:
        other = copy.copy(self)
        other.ids, other.tokens, other.merges = dict(self.ids), list(self.tokens), list(self.merges)
        return other

    def cuts_like(self, other: Vocabulary) -> bool:
        return (self.normalizer, self.pre_tokenizer) == (other.normalizer, other.pre_tokenizer)

    def raw(self, token: str) -> bytes:
        if token in self.added:
            return token.encode()
        if self.byte_level:
            return token.translate(_UNSPELLING).encode("latin-1", errors="replace")
        if token in _FALLBACK_BYTES:
            return bytes([_FALLBACK_BYTES[token]])
        return token.replace(SENTENCEPIECE_SPACE, " ").encode()

    def spell(self, raw: bytes) -> str:
        if self.byte_level:
            return raw.decode("latin-1").translate(_SPELLING)
        return raw.decode().replace(" ", SENTENCEPIECE_SPACE)

    def byte_ids(self) -> list[int]:
        """The id of each single byte, or -1 where the vocabulary lacks it."""
        spellings = [self.spell(bytes([byte])) for byte in range(256)] if self.byte_level else _FALLBACK_BYTES
        return [self.ids.get(spelling, -1) for spelling in spellings]

    def is_fallback_byte(self, token: str) -> bool:
        return not self.byte_level and token in _FALLBACK_BYTES

    def add_token(self, token: str) -> int:
        if token not in self.ids:
            self.ids[token] = len(self.tokens)
            self.tokens.append(token)
        return self.ids[token]

    def add_merge(self, left: str, right: str) -> int:
        self.merges.append((left, right))
        return self.add_token(left + right)

    def replace_tokens(self, replacements: Mapping[str, str]) -> None:
        """Removes each key, with every merge that names it, and moves a newest token to its id."""
        for removed, successor in replacements.items():
            self.ids[successor] = self.ids.pop(removed)
            self.tokens[self.ids[successor]] = successor
        del self.tokens[len(self.tokens) - len(replacements) :]
        self.merges = [(a, b) for a, b in self.merges if a in self.ids and b in self.ids and a + b in self.ids]

    def to_json(self) -> Json:
        vocab = {token: index for index, token in enumerate(self.tokens) if token}
        model = {**self.content["model"], "type": "BPE", "vocab": vocab, "merges": self.merges}
        steps = {"normalizer": self.normalizer, "pre_tokenizer": self.pre_tokenizer}
        model["ignore_merges"] = self.looks_up_words
        return {**self.content, **steps, "added_tokens": list(self.added.values()), "model": model}


def _model_type(model: Json) -> str:
    """Early files, such as GPT-2's, do not name their type."""
    if "type" in model:
        return model["type"]
    if "merges" in model:
        return "BPE"
    return "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"


def _with_config_applied(content: Json, config: Json) -> Json:
    """transformers lets tokenizer_config.json amend the file, and the model was used with the result."""
    added = content.setdefault("added_tokens", [])
    listed = {token["content"] for token in added}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    for index, token in config.get("added_tokens_decoder", {}).items():
        if token["content"] not in listed:
            added.append({"id": int(index), **flags, **token})
    # Llama 2's file puts a space after every special token, and `legacy: false` turns that off.
    normalisers = [step["type"] for step in components(content.get("normalizer"))]
    if config.get("legacy") is False and normalisers == ["Prepend", "Replace"]:
        metaspace = {"type": "Metaspace", "replacement": SENTENCEPIECE_SPACE, "prepend_scheme": "first", "split": False}
        content |= {"normalizer": None, "pre_tokenizer": metaspace}
    return content


def read_tokenizer_json(folder: Path) -> Json:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise UserError(f"{path} is missing; write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)")
    content = read_json(path)
    if content.get("version") != "1.0":
        raise UserError(f"{path} is not in the 1.0 file form, which transformers reads; use the model's original")
    return _with_config_applied(content, read_optional_json(folder / "tokenizer_config.json"))


def read_vocabulary(folder: Path) -> Vocabulary:
    content, path = read_tokenizer_json(folder), folder / "tokenizer.json"
    model = content["model"]
    if (kind := _model_type(model)) != "BPE":
        raise UserError(f"{path} is a {kind} tokenizer, which has no merges to continue; choose a BPE model")
    for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.get(key):
            raise UserError(f"{path} sets {key}, which is not supported; choose a model without it")
    vocabulary = Vocabulary(content)
    if not vocabulary.byte_level and not model.get("byte_fallback"):
        raise UserError(f"{path} is BPE with neither byte-level symbols nor byte fallback; choose a model with one")
    return vocabulary
