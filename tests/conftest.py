import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import filelock
import pytest
from hypothesis import settings

from tests import builders, prose

# Most of the suite's time is compiling, and most tests compile the same few tiny programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"iptx-tests-jax-{os.getuid()}"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return {
        language: prose.write_jsonl(folder / f"{language}.jsonl", prose.documents(language))
        for language in ("en", "hi", "th", "vi", "ru")
    }


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    return builders.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return builders.write_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers", reason="needs the `reference` extra")


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder with llama.cpp's programs."""
    if not (server := shutil.which("llama-server")):
        assert not os.environ.get("CI"), "llama.cpp is not on PATH"
        pytest.skip("needs llama.cpp on PATH, which scripts/test.sh installs if micromamba is there")
    return Path(server).parent


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return builders.write_chat_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("IPTX_DATA")
    if not folder:
        pytest.skip("set IPTX_DATA to a data folder as docs/benchmarks.md describes")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_config(tiny_model, corpus):
    """Makes the config of a run that takes seconds. A change to a section keeps its other keys."""

    def make(**changes):
        config = {
            "model": str(tiny_model),
            "data": {"hi": str(corpus["hi"])},
            "keep": {"en": str(corpus["en"])},
            "tokenizer": {"new_tokens": 100},
            "stage1": {"steps": 6, "learning_rate": 0.02},
            "stage2": {"steps": 6, "trains": "all", "learning_rate": 0.003, "keep_share": 0.25},
            "batch_size": 4,
            "seq_len": 32,
            "checkpoint_every": 3,
            "eval_bytes": 1500,
            "curve_points": 0,
            "checks": {"samples": 0, "cloze_items": 0},
        }
        sections = {key: config[key] | changes.pop(key, {}) for key in ("tokenizer", "stage1", "stage2")}
        return config | sections | changes

    return make


@pytest.fixture(scope="session")
def finished_run(tiny_config, tmp_path_factory):
    import iptx_jax

    workdir = tmp_path_factory.mktemp("run")
    iptx_jax.run(workdir, tiny_config())
    return workdir


def _converted(request, name, convert):
    """Kept in pytest's cache, so that an install without transformers can use what another converted."""
    folder = request.config.cache.mkdir("tokenizers") / name
    if not folder.exists():
        from iptx_jax.storage import atomic_folder

        request.getfixturevalue("transformers")
        with filelock.FileLock(folder.with_suffix(".lock")), atomic_folder(folder) as partial:
            convert(partial)
    return folder


def _packaged(package, path):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0]) / path


@pytest.fixture(scope="session")
def llama3(request):
    """Meta's own file, converted by transformers, with its special tokens after the vocabulary."""

    def convert(folder):
        from transformers import PreTrainedTokenizerFast
        from transformers.convert_slow_tokenizer import TikTokenConverter

        special = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
        converted = TikTokenConverter(str(_packaged("llama_models", "llama3/tokenizer.model"))).converted()
        converted.add_special_tokens(special)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=converted, bos_token=special[0], eos_token=special[1], add_bos_token=True
        )
        tokenizer.save_pretrained(folder)

    return _converted(request, "llama3", convert)


@pytest.fixture(scope="session")
def mistral(request):
    """Mistral's own SentencePiece model, converted by transformers."""

    def convert(folder):
        from transformers import LlamaTokenizer

        shutil.copy(_packaged("mistral_common", "data/tokenizer.model.v1"), folder / "tokenizer.model")
        LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)

    return _converted(request, "mistral", convert)
