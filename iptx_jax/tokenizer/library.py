"""The only importer of `tokenizers`, whose 0.23 and 1.0 releases have different interfaces."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from iptx_jax.storage import Json


class Encoder:
    """Encodes text as transformers will, except that the spelling of a special token stays text."""

    def __init__(self, tokenizer_json: Json) -> None:
        unpadded = {**tokenizer_json, "padding": None, "truncation": None}
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(unpadded))
        if tokenizers.__version__.startswith("0."):
            tokenizer.encode_special_tokens = True
            self._tokenizer, self._encode_batch, self._options = tokenizer, tokenizer.encode_batch_fast, {}
        else:
            self._tokenizer = tokenizer.compile()
            self._encode_batch, self._options = self._tokenizer.encode_batch, {"encode_special_tokens": True}

    def encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        encodings = self._encode_batch(list(texts), add_special_tokens=add_special_tokens, **self._options)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)
