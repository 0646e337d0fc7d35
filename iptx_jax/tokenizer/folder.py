"""The files that stand beside tokenizer.json, and what they say about special tokens."""

import shutil
from pathlib import Path

from iptx_jax.errors import UserError
from iptx_jax.storage import Json, read_optional_json, write_json
from iptx_jax.tokenizer.library import Encoder
from iptx_jax.tokenizer.vocabulary import Vocabulary, read_tokenizer_json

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
    # Any other class rebuilds the pre-tokenizer by its own idea and ignores the file's.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if "vocab_size" in config:
        config["vocab_size"] = len(vocabulary)
    write_json(out / "tokenizer_config.json", config)
    write_json(out / "tokenizer.json", vocabulary.to_json(), compact=True)
    copy_files(_COPIED, base, out)


class Tokenizer(Encoder):
    """A folder's tokenizer, with the ids that start and end a plain document."""

    def __init__(self, folder: Path) -> None:
        content = read_tokenizer_json(folder)
        super().__init__(content)
        added = {token["content"]: token["id"] for token in content["added_tokens"]}
        self.size = max(len(content["model"]["vocab"]), max(added.values(), default=0) + 1)
        config = read_optional_json(folder / "special_tokens_map.json") | _tokenizer_config(folder, added)
        model_config = read_optional_json(folder / "config.json")

        def named(role: str) -> int | None:
            token = config.get(f"{role}_token")
            found = added.get(token["content"] if isinstance(token, dict) else token)
            found = model_config.get(f"{role}_token_id") if found is None else found
            return found[0] if isinstance(found, list) else found

        # A chat model's own start and end tokens mark turns, and plain text must not teach it otherwise.
        end_of_text = next((added[token] for token in _ENDS_OF_TEXT if token in added), None)
        first, plain = self.encode(["a"], add_special_tokens=True)[0][0], self.encode(["a"])[0][0]
        starts = [first if first != plain else None, end_of_text, named("bos"), named("eos")]
        ends = [end_of_text, named("eos"), named("bos")]
        if all(end is None for end in ends):
            raise UserError(f"{folder} names no end-of-text token; set eos_token in its tokenizer_config.json")
        self.start_id: int = next(token for token in starts if token is not None)
        self.end_id: int = next(token for token in ends if token is not None)
