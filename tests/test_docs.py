"""The docs' commands, links and examples, taken from the pages themselves."""

import os
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

import iptx_jax
from iptx_jax import cli, flags
from iptx_jax.models import families
from tests import builders, test_families, test_gguf
from tests.test_conversations import chats, write_chats

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return list(map(textwrap.dedent, re.findall(rf"```{language}\n(.*?) *```", page.read_text("utf-8"), re.DOTALL)))


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").replace("$plain", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("iptx ")]


def test_every_command_has_real_flags_config_files_and_keys(monkeypatch):
    monkeypatch.chdir(ROOT)
    parsed = [flags.parse(command) for page in PAGES for command in commands(page) if "..." not in command]
    assert {each.command for each in parsed} == cli._COMMANDS.keys()
    for each in parsed:
        if each.command in ("run", "plan", "sweep"):
            assert cli._config(each)["model"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_reach_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.replace(" ", "-")) for heading in headings]


def test_the_readme_s_python_ships_a_chat_model_to_llama_cpp(llama_cpp, chat_model, corpus, tmp_path, monkeypatch):
    (example,) = blocks(ROOT / "README.md", "python")
    assert len(example.splitlines()) < 15
    short = iptx_jax.default_config()
    short.update({"seq_len": 32, "eval_bytes": 1500, "stage2": {"steps": 2}, "tokenizer": {"new_tokens": 100}})
    monkeypatch.setattr("iptx_jax.config.default_config", lambda: short)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(chat_model, "HuggingFaceTB/SmolLM2-135M-Instruct")  # A folder goes before the hub.
    shutil.copy(corpus["hi"], "hi.jsonl")
    write_chats(Path("chats.jsonl"), chats("en"))
    exec(example)
    messages = chats("hi")[0][:1]
    with test_gguf.Programs(llama_cpp).serve(tmp_path / "chat.gguf") as server:
        prompt = server.ask("/apply-template", {"messages": messages})["prompt"]
        ids = server.ask("/tokenize", {"content": prompt, "parse_special": True})["tokens"]
    assert ids == iptx_jax.generate("runs/chat/model", messages, max_tokens=1).prompt_ids
    assert max(ids) > 1001


def test_the_example_of_a_new_family_matches_transformers_and_llama_cpp(transformers, llama_cpp, tmp_path, monkeypatch):
    examples = blocks(ROOT / "docs/architecture.md", "python")
    for example, module, table in zip(examples, (families, builders), ("FAMILIES", "CONFIGS"), strict=True):
        monkeypatch.setattr(module, table, dict(getattr(module, table)))
        exec(example, dict(vars(module)))
    test_families.test_logits_gradients_and_export_match_transformers(transformers, tmp_path, monkeypatch, "seed-oss")
    test_gguf.test_e4_each_family_gives_our_logits_and_no_spare_row(llama_cpp, tmp_path, "seed-oss")


@pytest.mark.exhaustive
def test_the_whole_demonstration_saves_tokens_and_ends_better_than_its_base(tmp_path):
    builders.iptx("run", "--workdir", tmp_path, env={k: v for k, v in os.environ.items() if k != "XLA_FLAGS"})
    python = builders.read(tmp_path / "results.json")["sources"]["python"]
    assert python["times_fewer_tokens"] >= 1.7
    assert python["bits_per_byte"]["stage2"] < min(python["bits_per_byte"][point] for point in ("base", "swap"))
