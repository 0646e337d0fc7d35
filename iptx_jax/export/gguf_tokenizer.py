"""A tokenizer as GGUF metadata."""

from gguf import GGUFWriter, TokenType

from iptx_jax.errors import UserError
from iptx_jax.tokenizer import llama_cpp
from iptx_jax.tokenizer.chat import read_template
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.tokenizer.vocabulary import Vocabulary


def check_tokenizer(tokenizer: Tokenizer, inexact: bool) -> None:
    refusal, cure = f"llama.cpp would tokenise {tokenizer.folder} differently", "make it with --runtime llama.cpp"
    if obstacle := llama_cpp.obstacle(tokenizer.vocabulary):
        raise UserError(f"{refusal}: {obstacle}; {cure}")
    if not inexact and (inputs := llama_cpp.differences(tokenizer.vocabulary)):
        raise UserError(f"{refusal} on {' and '.join(inputs)}; {cure}, or accept that with --inexact")
    if len(tokenizer.stop_ids) > 3:
        raise UserError(f"GGUF holds three end tokens; shorten eos_token_id in {tokenizer.folder}'s configs")


def _token_type(token: str, vocabulary: Vocabulary, controls: set[str]) -> TokenType:
    if not token:
        return TokenType.UNUSED
    if token == vocabulary.content["model"].get("unk_token") and not vocabulary.byte_level:
        return TokenType.UNKNOWN
    if token in controls:
        return TokenType.CONTROL
    if token in vocabulary.added:
        return TokenType.USER_DEFINED
    return TokenType.BYTE if vocabulary.is_fallback_byte(token) else TokenType.NORMAL


def add_tokenizer(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    vocabulary = tokenizer.vocabulary
    stops = tokenizer.stop_ids or [tokenizer.end_id]
    controls = {text for text, token in vocabulary.added.items() if token["special"] or token["id"] in stops}
    writer.add_tokenizer_model("gpt2" if vocabulary.byte_level else "llama")
    writer.add_tokenizer_pre(str(llama_cpp.rule_name(vocabulary)))
    writer.add_token_list([token or f"<unused id {index}>" for index, token in enumerate(vocabulary.tokens)])
    writer.add_token_types([int(_token_type(token, vocabulary, controls)) for token in vocabulary.tokens])
    if vocabulary.byte_level:
        writer.add_token_merges([" ".join(merge) for merge in vocabulary.merges])
    else:
        writer.add_token_scores((-1.0 * llama_cpp.merge_ranks(vocabulary)[0]).tolist())
        writer.add_add_space_prefix(llama_cpp.adds_space(vocabulary))

    named = {"bos": tokenizer.start_id} | tokenizer.special_ids
    writer.add_bos_token_id(named["bos"] if tokenizer.added_start is None else tokenizer.added_start)
    writer.add_add_bos_token(tokenizer.added_start is not None)
    writer.add_add_eos_token(tokenizer.added_end is not None)
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(token)
    for role, add in {"unk": writer.add_unk_token_id, "pad": writer.add_pad_token_id}.items():
        if role in named:
            add(named[role])
    if template := read_template(tokenizer.folder):
        writer.add_chat_template(template)
