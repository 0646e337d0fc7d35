"""Work and output folders: nothing is shared, reused or replaced by accident."""

import shutil
import unicodedata

import filelock
import numpy as np
import pytest

import iptx_jax
from iptx_jax.outputs import output_folder
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose
from tests.builders import only, weights


def test_r7_changed_inputs_redo_what_depends_on_them_and_keep_the_old_results(tiny_config, tmp_path):
    data, run = prose.write_jsonl(tmp_path / "hi.jsonl", prose.documents("hi")), tmp_path / "run"

    def counts(**changes):
        iptx_jax.run(run, tiny_config(data={"hi": str(data)}, **changes))
        return [len(list(run.glob(f"steps/{name}-*"))) for name in ("held-out", "tokens", "stage1", "stage2")]

    assert counts() == [1, 1, 1, 1]
    first, written = weights(run), (run / "model/model.safetensors").stat().st_mtime_ns
    assert counts() == [1, 1, 1, 1]
    assert (run / "model/model.safetensors").stat().st_mtime_ns == written
    assert counts(stage2={"learning_rate": 0.001}) == [1, 1, 1, 2]
    assert weights(only(run, "previous/*")) == first != weights(run)
    assert counts(tokenizer={"min_count": 3}, stage2={"steps": 0}) == [1, 2, 2, 2]
    prose.write_jsonl(data, prose.documents("hi")[::-1])  # The same size.
    assert counts(stage2={"steps": 0}) == [2, 3, 3, 2]


def test_a_folder_in_use_or_with_other_peoples_files_is_refused(tiny_config, tiny_model, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(iptx_jax.UserError, match="another run"):
        iptx_jax.run(tmp_path, tiny_config())
    (tmp_path / "model").mkdir()
    with pytest.raises(iptx_jax.UserError, match="not a work folder"):
        iptx_jax.run(tmp_path, tiny_config())
    with pytest.raises(iptx_jax.UserError, match="base model's folder"):
        iptx_jax.run(tiny_model / "run", tiny_config())


def test_a_move_to_previous_that_was_cut_short_loses_neither_model(tiny_config, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    half_moved = shutil.copytree(run / "model", run / "previous" / builders.read(run / "results.json")["key"] / "model")
    iptx_jax.run(run, tiny_config(stage2={"steps": 0}))
    assert [weights(each) for each in run.glob("previous/*")] == [weights(finished_run)] * 2
    assert half_moved.exists()


def test_two_commands_cannot_write_one_output_folder(small_tokenizer, corpus, tmp_path):
    with output_folder(tmp_path / "out", small_tokenizer, "expansion.json", []):
        for command in (iptx_jax.extend, iptx_jax.profile):
            with pytest.raises(iptx_jax.UserError, match="another run is using"):
                command(small_tokenizer, out=tmp_path / "out", data={"hi": corpus["hi"]})
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_file_that_appears_in_the_output_folder_during_the_work_is_kept(small_tokenizer, tmp_path):
    (out := tmp_path / "out").mkdir()
    with pytest.raises(iptx_jax.UserError, match="notes"), output_folder(out, small_tokenizer, "expansion.json", []):
        (out / "notes.txt").write_text("mine")
    assert (out / "notes.txt").read_text() == "mine"


def test_no_copy_of_a_held_out_document_is_trained_on_however_it_is_spaced_or_encoded(tiny_config, tmp_path):
    texts = [text.replace(" ", "\n", 1) for text in prose.documents("vi", 40)]
    copies = [unicodedata.normalize("NFD", text).replace("\n", "\r\n").replace(" ", "  ") for text in texts]
    data = {
        "vi": prose.write_jsonl(tmp_path / "vi.jsonl", texts * 2),
        "more": prose.write_jsonl(tmp_path / "more.jsonl", copies),
    }
    iptx_jax.run(
        tmp_path / "run", tiny_config(data=data, stage1={"steps": 0, "validate_every": 1}, stage2={"steps": 0})
    )
    original = dict(zip(texts + copies, texts * 2, strict=True))
    stored, tokenizer = (
        builders.read(only(tmp_path, "run/steps/held-out-*/texts.json")),
        Tokenizer(tmp_path / "run/model"),
    )
    evaluation, validation = (
        {original[x] for name in data for x in stored[part][name]} for part in ("evaluation", "validation")
    )
    ids = np.concatenate([np.fromfile(only(tmp_path, f"run/steps/tokens-*/{name}/*.bin"), "<i4") for name in data])
    trained = {original[tokenizer.decode(each[1:].tolist())] for each in np.split(ids, np.flatnonzero(ids < 0)[1:])}
    assert all((evaluation, validation, trained))
    assert len(evaluation) + len(validation) + len(trained) == len(evaluation | validation | trained) == 40
