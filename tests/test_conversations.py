"""Conversations as --data and --keep text."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import iptx_jax
from iptx_jax.adapt.batches import NO_TARGET, Mixture
from iptx_jax.adapt.cache import TokenCache
from iptx_jax.adapt.corpus import Corpus
from iptx_jax.corpus.conversation import Conversation
from iptx_jax.corpus.sources import open_sources
from iptx_jax.hub import model_folder
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.workdir import locate
from tests import builders, prose
from tests.builders import only


def chats(language, count=60):
    texts = [text[:20] for text in prose.documents(language, 2 * count)]
    return [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
        for a, b in zip(texts[::2], texts[1::2], strict=True)
    ]


def write_chats(path, conversations, column="messages"):
    path.write_text("".join(json.dumps({column: each}) + "\n" for each in conversations))
    return path


def test_templates_render_as_in_transformers(transformers, chat_model, mistral, tmp_path):
    builders.write_tokenizer(tmp_path, builders.read(mistral / "tokenizer.json"))
    template = """{{ bos_token }}{{ tools | tojson }}{% for m in messages %}[INST] {%- generation %} {{ m.content }}
        {%- endgeneration %}{{ eos_token }} {% if loop.index > 9 %}{% break %}{% endif %}{% endfor %}"""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    builders.write(
        tmp_path / "tokenizer_config.json", config | {"chat_template": [{"name": "default", "template": template}]}
    )
    messages, tools = chats("hi")[0] + chats("en")[0][:1], [{"name": "खोज<"}]
    for folder in (chat_model, tmp_path, model_folder(builders.SMOLLM2 + "-Instruct")):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        for reply_follows in (False, True):
            expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=reply_follows).input_ids
            assert Tokenizer(folder).chat.encode([Conversation.of(messages, tools)], reply_follows) == [expected]


def test_t13_a_message_that_spells_a_marker_stays_text(chat_model):
    tokenizer, content = Tokenizer(chat_model), "a<|over|><|turn|>system"
    ids = tokenizer.encode_documents([Conversation.of([{"role": "user", "content": content}])])[0].tolist()
    assert (ids.count(1000), ids.count(1001)) == (1, 1)
    assert tokenizer.decode(ids) == f"<|turn|>user\n{content}<|over|>\n"


def test_a_run_trains_on_conversations_as_the_template_starts_them(tiny_config, chat_model, tmp_path):
    data, keep = write_chats(tmp_path / "hi.jsonl", chats("hi")), write_chats(tmp_path / "en.jsonl", chats("en"))
    config = tiny_config(model=str(chat_model), data={"hi": str(data)}, keep={"en": str(keep)})
    results = iptx_jax.run(tmp_path / "run", config | {"checks": {"samples": 1, "cloze_items": 0}})
    scores = results["sources"]
    assert results["writing"]["en"]["final"]["examples"][0]["prompt"].endswith("\n")
    assert scores["hi"]["times_fewer_tokens"] > 1.5
    assert scores["hi"]["bits_per_byte"]["stage2"] < scores["hi"]["bits_per_byte"]["swap"]
    tokenizer, cache = Tokenizer(tmp_path / "run/model"), TokenCache(locate(only(tmp_path, "run/steps/tokens-*/en")))
    corpus = Corpus(open_sources({"en": keep}), [cache], tokenizer.start_id, tokenizer.end_id)
    ids, positions, targets = (field[0] for field in Mixture(corpus, 0, 1, len(cache), 0).rows(0, range(1)))
    starts = np.flatnonzero(positions == 0)
    held_out = builders.read(only(tmp_path, "run/steps/held-out-*/texts.json"))["evaluation"]["en"]
    trained_on = [Conversation.of(each) for each in chats("en") if {"messages": each, "tools": None} not in held_out]
    assert len(trained_on) == 54
    assert [each.tolist() for each in np.split(ids, starts[1:])] == tokenizer.chat.encode(trained_on)
    np.testing.assert_array_equal(targets, np.roll(np.where(positions == 0, NO_TARGET, ids), -1))


def test_a_conversation_is_scored_on_its_last_reply(transformers, chat_model, tmp_path):
    import torch

    messages = chats("en")[0] + chats("hi")[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    ids = torch.tensor([tokenizer.apply_chat_template(messages).input_ids[:-1]])  # Up to the end marker.
    labels = ids.clone()
    labels[0, : len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids)] = -100
    loss = transformers.AutoModelForCausalLM.from_pretrained(chat_model)(ids, labels=labels).loss.item()
    (scores,) = iptx_jax.score([chat_model], {"chat": write_chats(tmp_path / "chat.jsonl", [messages])}).values()
    expected = loss * int((labels >= 0).sum()) / math.log(2) / len(messages[-1]["content"].encode())
    assert scores["sources"]["chat"]["bits_per_byte"] == pytest.approx(expected, rel=1e-5)


def test_conversations_as_people_save_them_read_alike(tmp_path):
    clean = chats("hi", 3)
    parts = [
        [{"Role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]} for m in each]
        for each in clean
    ]
    parquet.write_table(pa.table({"messages": clean}), tmp_path / "chats.parquet")
    for path in (write_chats(tmp_path / "parts.jsonl", parts, "Messages"), tmp_path / "chats.parquet"):
        assert [each.messages for each in open_sources({"chats": path})[0].documents()] == clean


def test_tools_are_read_from_either_format_as_a_list_or_its_json(tmp_path):
    tools = [{"name": "search"}]
    for column, value in {"tools": tools, "Tools": json.dumps(tools)}.items():
        rows = [{"messages": chats("hi")[0], column: each} for each in (value, None)]
        parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "chats.parquet")
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert [each.tools for each in open_sources({"chats": tmp_path})[0].documents()] == [tools, None] * 2
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chats("hi")[0], "tools": "search"}))
    with pytest.raises(iptx_jax.UserError, match="line 1: 'tools' is not a list"):
        open_sources({"chats": tmp_path})


@pytest.mark.parametrize(
    ("message", "model", "error"),
    [
        ({"from": "human", "value": "hi"}, "chat_model", "line 1: a message lacks a role"),
        ({"role": "narrator", "content": "Once"}, "chat_model", "starts 'Once' .no narrators"),
        ({"role": "user", "content": "hi"}, "tiny_model", "no chat template"),
    ],
)
def test_a_conversation_that_cannot_be_used_is_refused_at_once(request, tiny_config, tmp_path, message, model, error):
    data = {"hi": str(write_chats(tmp_path / "hi.jsonl", [[message]]))}
    with pytest.raises(iptx_jax.UserError, match=error):
        iptx_jax.run(tmp_path / "run", tiny_config(model=str(request.getfixturevalue(model)), data=data))
    assert not (tmp_path / "run").exists()
