"""Reads safetensors straight into their shardings: each host touches only the slices it will hold."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open

from iptx_jax.errors import UserError
from iptx_jax.models.decoder import Decoder, arrays, with_arrays
from iptx_jax.models.families import Family, read_config
from iptx_jax.models.names import Placement, place
from iptx_jax.models.sharding import sharding_of
from iptx_jax.models.spec import Spec

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# Masks and frequencies that older releases of transformers saved, and that follow from the config.
_DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise UserError(f"{folder} has no model.safetensors, and pickles are never loaded; save it as safetensors")
    return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]


def abstract_model(spec: Spec) -> Decoder:
    return nnx.eval_shape(lambda: Decoder(spec, nnx.Rngs(0)))


def random_model(spec: Spec, mesh: Mesh, seed: int) -> Decoder:
    model = abstract_model(spec)
    shardings = {name: sharding_of(name, array.shape, mesh) for name, array in arrays(model).items()}
    return with_arrays(model, jax.jit(lambda: arrays(Decoder(spec, nnx.Rngs(seed))), out_shardings=shardings)())


class Checkpoint:
    """A Hugging Face folder, checked against its config. Nothing large is read until it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.family, self.spec = read_config(folder)
        self.tensors = _open_tensors(folder, self.family)
        self._model = abstract_model(self.spec)
        self._placements = {name: place(name, self.family, self.spec) for name in arrays(self._model)}
        self._drop_tied_head()
        self._check()
        # The commonest type among the matrices: norms and buffers are sometimes kept wider.
        dtypes = [tensor.get_dtype() for tensor in self.tensors.values() if len(tensor.get_shape()) == 2]
        self.dtype = _DTYPES[max(dtypes, key=dtypes.count)]

    def _drop_tied_head(self) -> None:
        if self.spec.tied and (head := self.tensors.pop("lm_head.weight", None)) is not None:
            embedding = self.tensors.setdefault(self.family.names["embedding"] + ".weight", head)
            if not np.array_equal(embedding[:], head[:]):
                raise UserError(
                    f"{self.folder}: lm_head.weight differs from the embedding that config.json ties it to; "
                    "set tie_word_embeddings to false"
                )

    def _check(self) -> None:
        wanted: dict[str, list[int]] = {}
        for name, array in arrays(self._model).items():
            placement = self._placements[name]
            *inputs, outputs = array.shape[placement.tensors.ndim :]
            shape = [*inputs, outputs * placement.parts]
            wanted |= dict.fromkeys(placement.tensors.ravel().tolist(), shape[::-1] if placement.transposed else shape)
        if unused := self.tensors.keys() - wanted.keys():
            raise UserError(f"{self.folder}: tensor {min(unused)} is not supported; choose a model without it")
        for name, shape in wanted.items():
            if name not in self.tensors:
                raise UserError(f"{self.folder}: tensor {name} is missing; download or save the model again")
            found, dtype = self.tensors[name].get_shape(), self.tensors[name].get_dtype()
            if found != shape or dtype not in _DTYPES:
                raise UserError(
                    f"{self.folder}: tensor {name} is {dtype} {found}, but config.json means floats {shape}; "
                    "download or save the model again"
                )

    def _read(self, placement: Placement, shape: tuple[int, ...], index: Any) -> np.ndarray:
        leading = placement.tensors.ndim
        *inputs, outputs = (
            slice(*part.indices(size)[:2]) for part, size in list(zip(index, shape, strict=True))[leading:]
        )
        shift = placement.part * shape[-1]
        window = (*inputs, slice(outputs.start + shift, outputs.stop + shift))
        names = np.asarray(placement.tensors[index[:leading]])
        pieces = [
            self.tensors[name][window[::-1]].T if placement.transposed else self.tensors[name][window]
            for name in names.ravel().tolist()
        ]
        dtype = jnp.dtype(_DTYPES[self.tensors[str(placement.tensors.flat[0])].get_dtype()])
        return np.array(pieces, dtype).reshape(*names.shape, *pieces[0].shape)

    def load(self, mesh: Mesh) -> Decoder:
        """The weights keep their stored type; training makes float32 masters of those that it changes."""
        loaded = {
            name: jax.make_array_from_callback(
                array.shape,
                sharding_of(name, array.shape, mesh),
                partial(self._read, self._placements[name], array.shape),
            )
            for name, array in arrays(self._model).items()
        }
        return with_arrays(self._model, loaded)


def _open_tensors(folder: Path, family: Family) -> dict[str, Any]:
    prefix = family.layer_prefix.partition(".")[0] + "."  # A model saved without its head lacks it.
    tensors = {}
    for path in weight_files(folder):
        try:
            file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); download or save the model again") from error
        for name in file.keys():  # noqa: SIM118
            if not _DERIVED.fullmatch(name):
                tensors[name if name.startswith((prefix, "lm_head.")) else prefix + name] = file.get_slice(name)
    return tensors
