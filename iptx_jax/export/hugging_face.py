"""Writes a model as a Hugging Face folder, a shard at a time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from safetensors import SafetensorError
from safetensors.numpy import save_file

from iptx_jax.errors import UserError
from iptx_jax.models.decoder import Decoder, arrays
from iptx_jax.models.families import read_config
from iptx_jax.models.layers import Buffer
from iptx_jax.models.loading import abstract_model
from iptx_jax.models.names import place
from iptx_jax.storage import FREE_SPACE, read_json, write_json
from iptx_jax.tokenizer.folder import TOKENIZER_FILES, copy_files

SHARD_BYTES = 2 * 10**9


@partial(jax.jit, static_argnames="dtype", out_shardings=P())
def _fetch(array: jax.Array, index: tuple[int, ...], dtype: str) -> jax.Array:
    return array[index].astype(dtype)


def hugging_face_tensors(model: Decoder, base: Path, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor by its name in `base`'s family. Every host must go through this, since it gathers."""
    family, spec = read_config(base)
    tables = zip(("embedding/weight", "head/weight"), model.token_tables, strict=False)
    ours, buffers = arrays(model) | {name: table.whole() for name, table in tables}, arrays(model, Buffer)
    placements = {name: place(name, family, spec) for name in arrays(abstract_model(spec))}
    waiting: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for name, placement in placements.items():
        for index, theirs in np.ndenumerate(placement.tensors):
            parts = waiting[str(theirs)]
            parts[placement.part] = np.asarray(_fetch(ours[name], index, "float32" if name in buffers else dtype))
            if len(parts) == placement.parts:
                tensor = np.concatenate([part for _, part in sorted(waiting.pop(str(theirs)).items())], -1)
                # safetensors would write a transposed view's memory as it lies.
                yield str(theirs), np.ascontiguousarray(tensor.T if placement.transposed else tensor)


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], out: Path) -> None:
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        try:
            save_file(pending, out / f"{len(shards)}.partial", metadata={"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"the model could not be written in {out.parent} ({error}); {FREE_SPACE}") from error
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if not np.isfinite(tensor).all():
            raise UserError(f"tensor {name} is not finite as {tensor.dtype}; set export_dtype to float32")
        if pending and sum(each.nbytes for each in pending.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        pending[name] = tensor
        total += tensor.nbytes
    flush()
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    if len(files) == 1:
        files = ["model.safetensors"]
    else:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
    for index, file in enumerate(files):
        (out / f"{index}.partial").rename(out / file)


def write_model(model: Decoder, base: Path, tokenizer: Path, dtype: str, out: Path) -> None:
    """`base` gives the configs and `tokenizer` the tokenizer's files. Only the first host writes."""
    tensors = hugging_face_tensors(model, base, dtype)
    if jax.process_index() > 0:
        for _ in tensors:
            pass
        return
    _write_weights(tensors, out)
    config = read_json(base / "config.json")
    config.pop("auto_map", None)
    config.pop("tokenizer_class", None)
    rows = model.embedding.size
    # transformers 4 reads torch_dtype, and 5 reads dtype.
    config |= {"vocab_size": rows, "tie_word_embeddings": model.spec.tied, "dtype": dtype, "torch_dtype": dtype}
    write_json(out / "config.json", config)
    copy_files(("generation_config.json",), base, out)
    copy_files(TOKENIZER_FILES, tokenizer, out)
