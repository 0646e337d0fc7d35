"""Corpora as people save them."""

import gzip
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import iptx_jax
from iptx_jax.corpus import sources
from iptx_jax.corpus.held_out import sample_passages
from iptx_jax.corpus.sources import open_sources
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose

TEXTS = ["नमस्ते, दुनिया", 'she said "hi"; he left', "xin chào"]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
QUOTED = ['"नमस्ते, दुनिया"', '"she said ""hi""; he left"', "xin chào"]


def table(header, delimiter):
    return "\n".join([header, *(f"1{delimiter}{cell}" for cell in QUOTED)]) + "\n"


def as_parquet(values):
    parquet.write_table(pa.table({"text": values}), out := pa.BufferOutputStream())
    return out.getvalue().to_pybytes()


def documents(location, column="text"):
    return list(open_sources({"x": location}, columns={"x": column})[0].documents())


FILES = {
    "a.txt": "\n".join(TEXTS),
    "windows.TXT": "\ufeff" + "\r\n\r\n".join(TEXTS) + "\r\n \r\n",
    "train.hi": "\n".join(TEXTS),
    "a.jsonl": JSON_LINES,
    "untidy é [1].JSONL": "\ufeff\n"
    + JSON_LINES.replace('"text"', '"Text"').replace("\n", "\r\n\r\n")
    + '{"text": null}',
    "a.csv": table("id,text", ","),
    "semicolons.csv": "\ufeff" + table("ID; TEXT ", ";").replace("\n", "\r\n"),
    "titled.csv": "My text, all of it\n,\n\n" + table("id,text", ",") + ",\n",
    "titled-like-the-column.csv": "Text\n\n" + table("id,text", ","),
    "padded.csv": table("id, text", ", "),
    "a.tsv": table("id\ttext", "\t"),
    "one-column.csv": "\n".join(["text", TEXTS[0], *QUOTED[1:]]),
}


@pytest.mark.parametrize("compression", ["", ".gz", ".zst"])
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name, compression):
    path = tmp_path / (name + compression)
    with pa.output_stream(str(path)) as file:
        file.write(FILES[name].encode())
    assert documents(path) == TEXTS


def test_archives_that_were_joined_are_read_to_the_end(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(b"".join(gzip.compress(f"{text}\n".encode()) for text in TEXTS))
    (tmp_path / "a.txt.zst").write_bytes(b"".join(pa.compress(f"{x}\n".encode(), "zstd", asbytes=True) for x in TEXTS))
    assert documents(tmp_path) == TEXTS * 2


def test_tab_separated_text_may_be_quoted_or_not(tmp_path):
    (tmp_path / "bare.tsv").write_text('id\ttext\n1\t"Hello," he said.\n2\t"It began\n3\tand ended."\n')
    assert documents(tmp_path / "bare.tsv") == ['"Hello," he said.', '"It began', 'and ended."']
    (tmp_path / "quoted.tsv").write_text('id\ttext\n1\t"two\nlines"\n2\t"a\ttab"\n3\t"a ""word"""\n')
    assert documents(tmp_path / "quoted.tsv") == ["two\nlines", "a\ttab", 'a "word"']


def test_parquet_and_a_named_column(tmp_path):
    parquet.write_table(pa.table({"n": [1, 2, 3, 4], "Body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert documents(tmp_path / "a.parquet", "body") == TEXTS
    with pytest.raises(iptx_jax.UserError, match=r"no column 'text' among \['n', 'Body'\]"):
        documents(tmp_path / "a.parquet")


def test_folders_and_globs_are_read_in_order_and_code_is_one_document_a_file(tmp_path, capsys):
    (tmp_path / "deep/.git").mkdir(parents=True)
    for name, text in {"b.txt": "b1\nb2", "deep/c.py": "if c:\n    c\n", "deep/.git/x.txt": "x", "z.png": "z"}.items():
        (tmp_path / name).write_text(text)
    prose.write_jsonl(tmp_path / "a.jsonl", ["a"])
    assert documents(tmp_path) == ["a", "b1", "b2", "if c:\n    c\n"]
    assert "z.png" in capsys.readouterr().err
    assert documents(f"{tmp_path}/**/*.txt") == ["b1", "b2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2: broken JSON"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: no column 'text' among \['body'\]"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: expected text, found list"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: the text is not valid Unicode"),
        ("a.json", b'[{"text": "a"}]', "line 1: not a JSON object"),
        ("a.csv", b"id,body\n1,a\n", "no column 'text'"),
        ("a.csv", b"text,text\na,b\n", "several columns"),
        ("a.csv", b"id,text\n1,a\n2,unquoted, comma\n", "line 3: 3 cells"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "line 3: unexpected end"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode() * 99)[:-30], "cut off"),
        ("a.txt.zst", pa.compress(b"line\n" * 999, "zstd", asbytes=True)[:-4], "cut off"),
        ("a.parquet", b"PAR1 cut", "not a whole Parquet file"),
        ("a.parquet", as_parquet(["ok", "x" * 101]), "row 2: over 100 characters"),
        ("a.parquet", as_parquet([b"ok", b"caf\xe9"]), "row 2: the text is not valid Unicode"),
        ("a.txt.gz", b"not an archive", "line 1: cut off or damaged"),
        ("a.txt", b"ok\n" + b"x" * 101, "line 2: over 100 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_rightly_is_named_with_its_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("iptx_jax.corpus.text.MAX_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(iptx_jax.UserError, match=f"{name}.*{message}"):
        documents(tmp_path / name)


@given(st.text("aก🦩 \n", min_size=1, max_size=40), st.integers(1, 200))
def test_passages_are_short_and_cover_the_text(unit, copies):
    passages = sample_passages([unit * copies], max_bytes=10**9)
    assert sorted("".join(passages)) == sorted(unit * copies)
    assert all(0 < len(passage.encode()) <= 1000 for passage in passages)


def test_long_documents_reach_the_library_in_parts_and_keep_their_ids(tiny_model, monkeypatch):
    texts = [" ".join(" ".join(prose.documents(language)).split()) for language in ("en", "hi")]
    tokenizer, sizes = Tokenizer(tiny_model), []
    whole, encode = tokenizer.encode(texts), tokenizer.encode
    monkeypatch.setattr("iptx_jax.tokenizer.folder._PART_BYTES", 500)
    monkeypatch.setattr("iptx_jax.tokenizer.folder._BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(tokenizer, "encode", lambda batch: sizes.append(sum(map(len, batch))) or encode(batch))
    assert [ids.tolist() for ids in tokenizer.encode_documents(texts)] == whole
    assert max(sizes) < 2500 < len(texts[0])


@pytest.fixture
def tfds_dataset(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    folder = tmp_path / "made_up_hindi/1.0.0"
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("made_up_hindi", tfds.core.Version("1.0.0"), str(folder), module_name="")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict({"text": tfds.features.Text()}))
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=70, file_format="array_record")
    writer.initialize_splits(["train"])
    writer.add_examples({"train": [{"text": text} for text in prose.documents("hi")]})
    writer.close_all()
    return "tfds:made_up_hindi"


def test_tfds_trains_as_the_same_text_in_a_file_does(tfds_dataset, tiny_config, finished_run, tmp_path, monkeypatch):
    assert documents(tfds_dataset) == prose.documents("hi")
    iptx_jax.run(tmp_path / "run", tiny_config(data={"hi": tfds_dataset}))
    assert builders.losses(tmp_path / "run") == builders.losses(finished_run)
    monkeypatch.setattr(sources, "_PART_BYTES", 10_000)
    parts = open_sources({"hi": tfds_dataset})[0].parts()
    assert len(parts) > 2
    assert [text for part in parts for text in part.documents()] == prose.documents("hi")
    for location, message in {"tfds:unheard_of": "not a prepared", f"{tfds_dataset}@test": "no split 'test'"}.items():
        with pytest.raises(iptx_jax.UserError, match=message):
            documents(location)
