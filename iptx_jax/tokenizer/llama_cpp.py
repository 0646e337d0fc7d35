"""How llama.cpp tokenises: whether that gives a vocabulary's own ids, and what to change so that it does.

It never reads a regex from the model. It has a list of named rules for byte-level vocabularies, and merges
SentencePiece-style ones by token scores.
"""

import numpy as np
import pyarrow as pa

from iptx_jax.errors import UserError
from iptx_jax.storage import Json
from iptx_jax.tokenizer.encoding import WordEncoder
from iptx_jax.tokenizer.splitting import GPT2_PATTERN, Splitter, cut_patterns, split_step
from iptx_jax.tokenizer.terms import reach_lookup_words
from iptx_jax.tokenizer.vocabulary import SENTENCEPIECE_SPACE, Vocabulary, components

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")

# By the cuts, and whether a word that is a token skips the merges. These are the rules that llama.cpp has
# hand-written splitters for. It only approximates the others, in ways that change between its releases.
_RULES = {
    ((GPT2_PATTERN,), False): "gpt-2",
    ((r"\p{N}", GPT2_PATTERN), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
}
_BYTES_ONLY = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
MARKS_RULE: Json = {"type": "Sequence", "pretokenizers": [split_step(_QWEN35), _BYTES_ONLY]}

_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SENTENCEPIECE_SPACE}
_PREFIX = {"type": "Prepend", "prepend": SENTENCEPIECE_SPACE}
_EDGE_FLAGS = ("lstrip", "rstrip", "single_word")


def _prefixes(vocabulary: Vocabulary) -> bool:
    """Whether the pre-tokenizer puts a space before text that has none."""
    steps = components(vocabulary.pre_tokenizer)
    return any(step.get("add_prefix_space") or step.get("prepend_scheme", "never") != "never" for step in steps)


def adds_space(vocabulary: Vocabulary) -> bool:
    return _prefixes(vocabulary) or _PREFIX in components(vocabulary.normalizer)


def has_cuts(vocabulary: Vocabulary) -> bool:
    """Whether llama.cpp can cut text where the vocabulary does."""
    patterns = cut_patterns(vocabulary)
    if not vocabulary.byte_level:
        return not patterns
    return (patterns, False) in _RULES and not adds_space(vocabulary)


def rule_name(vocabulary: Vocabulary) -> str | None:
    """What GGUF calls the pre-tokenizer."""
    if not has_cuts(vocabulary):
        return None
    if not vocabulary.byte_level:
        return None if vocabulary.looks_up_words else "default"
    return _RULES.get((cut_patterns(vocabulary), vocabulary.looks_up_words))


def merge_ranks(vocabulary: Vocabulary) -> tuple[np.ndarray, str | None]:
    """The rank of the merge that finishes each token, and a token that only llama.cpp would make, if any.

    llama.cpp joins any two neighbours that spell a token. Wherever two do, they are the pair that the token's
    own text comes down to. So scores in the order of these ranks give the same ids as the merges.
    """
    ranks = np.full(len(vocabulary), len(vocabulary.merges))
    rank_of: dict[tuple[str, ...], int] = {merge: rank for rank, merge in enumerate(vocabulary.merges)}
    tokens = [token for token in vocabulary.ids if len(token) > 1 and not vocabulary.is_fallback_byte(token)]
    ids, offsets = WordEncoder(vocabulary).merge(pa.array(map(vocabulary.raw, tokens), pa.large_binary()), fewest=2)
    stray = None
    for token, parts in zip(tokens, np.split(ids, offsets[1:-1]), strict=True):
        pieces = tuple(vocabulary.tokens[part] for part in parts)
        if pieces in rank_of:
            ranks[vocabulary.ids[token]] = rank_of[pieces]
        elif sum((vocabulary.raw(piece)[0] & 0xC0) != 0x80 for piece in pieces) == 2:  # Its unit is a character.
            stray = token
    return ranks, stray


def obstacle(vocabulary: Vocabulary) -> str | None:
    """Why llama.cpp would give other ids for ordinary text."""
    if rule_name(vocabulary) is None:
        return "it has no such split rule"
    if not vocabulary.byte_level and (stray := merge_ranks(vocabulary)[1]):
        return f"it would make the token {stray!r}, which no merge makes"
    if other := [step for step in _other_normalisers(vocabulary) if step["type"] != "NFC"]:
        return f"it has no {other[0]['type']} normaliser"
    return None


def _other_normalisers(vocabulary: Vocabulary) -> list[Json]:
    built_in = [] if vocabulary.byte_level else [_PREFIX, _SPACES]
    return [step for step in components(vocabulary.normalizer) if step not in built_in]


def differences(vocabulary: Vocabulary) -> list[str]:
    """The unusual inputs for which llama.cpp gives other ids, as it does with the base."""
    found = {
        "text that is not NFC": bool(_other_normalisers(vocabulary)),
        "text that starts with a space or follows a special token": _prefixes(vocabulary),
        "spaces beside added tokens": any(each.get(flag) for each in vocabulary.added.values() for flag in _EDGE_FLAGS),
    }
    return [inputs for inputs, differs in found.items() if differs]


def conform(vocabulary: Vocabulary) -> list[str]:
    """Makes a vocabulary whose cuts llama.cpp has treat all input as llama.cpp will. Returns what changed."""
    notes = [f"To match llama.cpp, {inputs} will not get the base's ids." for inputs in differences(vocabulary)]
    if any(step["type"] != "NFC" for step in _other_normalisers(vocabulary)):
        raise UserError("llama.cpp lacks this tokenizer's normaliser; drop --runtime llama.cpp")
    vocabulary.added = {text: each | dict.fromkeys(_EDGE_FLAGS, False) for text, each in vocabulary.added.items()}
    if vocabulary.byte_level:
        vocabulary.normalizer = None
    else:
        steps = [_PREFIX, _SPACES] if adds_space(vocabulary) else [_SPACES]
        vocabulary.normalizer, vocabulary.pre_tokenizer = {"type": "Sequence", "normalizers": steps}, None
        # Otherwise the prefix would become part of their spelling.
        vocabulary.added = {text: each | {"normalized": False} for text, each in vocabulary.added.items()}
    if rule_name(vocabulary) is None:
        size = len(vocabulary)
        reach_lookup_words(vocabulary, Splitter(vocabulary))
        vocabulary.looks_up_words = False
        notes.append(
            f"llama.cpp's rule has no whole-word lookup, so merges now reach those words, through "
            f"{len(vocabulary) - size:,} new tokens."
        )
    return notes
