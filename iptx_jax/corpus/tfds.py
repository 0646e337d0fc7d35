"""Reads a prepared TFDS data set, without TensorFlow."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from iptx_jax.corpus.text import as_text, find_column
from iptx_jax.errors import UserError

PREFIX = "tfds:"


def _open(location: str) -> tuple[Any, str]:
    """The builder and the split for `tfds:NAME` or `tfds:NAME@SPLIT`. It never downloads."""
    from tensorflow_datasets.core import file_adapters, read_only_builder, registered  # Slow to import.

    name, _, split = location.removeprefix(PREFIX).partition("@")
    split = split or "train"
    cure = f"run `tfds build {name} --file_format=array_record`, or set TFDS_DATA_DIR to where it is"
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except (registered.DatasetNotFoundError, ValueError) as error:
        raise UserError(f"{location} is not a prepared data set; {cure}") from error
    if builder.info.file_format not in file_adapters.FileFormat.with_random_access():
        raise UserError(f"{location} is stored in a format that needs TensorFlow; {cure}")
    if split.partition("[")[0] not in builder.info.splits:
        raise UserError(f"{location} has no split '{split}'; add @SPLIT, one of {list(builder.info.splits)}")
    return builder, split


def read_dataset(location: str, column: str) -> Iterator[str]:
    builder, split = _open(location)
    name = find_column(builder.info.features.keys(), column, location)
    for record in builder.as_data_source(split=split):
        yield as_text(record[name], location)


def identify_dataset(location: str) -> list[Any]:
    """TFDS changes a data set's version with its content, so this stands for a hash of it."""
    builder, split = _open(location)
    sizes = [[part.num_examples, part.num_bytes] for part in builder.info.splits.values()]
    return [builder.info.full_name, split, sizes]


def stored_bytes(location: str) -> int:
    builder, split = _open(location)
    return builder.info.splits[split.partition("[")[0]].num_bytes


def divide(location: str, count: int) -> list[str]:
    """Locations of `count` consecutive slices of the split."""
    builder, split = _open(location)
    if "[" in split:
        return [location]
    size = builder.info.splits[split].num_examples
    bounds = sorted({size * index // count for index in range(count + 1)})
    return [f"{location.partition('@')[0]}@{split}[{a}:{b}]" for a, b in itertools.pairwise(bounds)]
