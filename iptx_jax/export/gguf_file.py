"""`iptx export`: a Hugging Face folder as a GGUF file that llama.cpp runs exactly."""

import math
from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from iptx_jax.console import say, track
from iptx_jax.errors import UserError
from iptx_jax.export import gguf_model, model_card
from iptx_jax.export.gguf_model import Tensor
from iptx_jax.export.gguf_tokenizer import add_tokenizer, check_tokenizer
from iptx_jax.hub import Location, model_folder
from iptx_jax.models.loading import Checkpoint
from iptx_jax.outputs import check_outside
from iptx_jax.settings import GGUF_TYPES, check_choice
from iptx_jax.storage import atomic_file
from iptx_jax.tokenizer import expansion
from iptx_jax.tokenizer.folder import Tokenizer

_ALWAYS_FLOAT32 = ("ffn_gate_inp", "shortconv.conv", "position_embd")  # llama.cpp computes with them as they are.
_Q8_BLOCK = 32


def _stored_type(tensor: Tensor, kind: str) -> Type:
    if len(tensor.shape) == 1 or any(part in tensor.name for part in _ALWAYS_FLOAT32):
        return Type.F32
    return Type.F16 if kind == "Q8_0" and tensor.shape[-1] % _Q8_BLOCK else Type[kind]


@jax.jit
def _as_q8(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each block is a float16 scale and 32 signed bytes. The library's NumPy does the same, far more slowly."""
    blocks = values.reshape(-1, _Q8_BLOCK)
    scales = jnp.abs(blocks).max(-1, keepdims=True) / 127
    steps = jax.lax.round(blocks * jnp.where(scales > 0, 1 / scales, 0)).astype(jnp.int8)
    scale_bytes = jax.lax.bitcast_convert_type(scales[:, 0].astype(jnp.float16), jnp.int8)
    return jnp.concatenate([scale_bytes, steps], 1), scales.max()


@jax.jit
def _as_float16(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    return values.astype(jnp.float16), jnp.abs(values).max()


def _encode(tensor: Tensor, stored: Type) -> np.ndarray:
    if stored in (Type.F32, Type.BF16):
        return tensor.read().astype(np.float32 if stored == Type.F32 else jnp.bfloat16)
    encoded, largest = (_as_q8 if stored == Type.Q8_0 else _as_float16)(tensor.read().ravel())
    if not float(largest) <= float(np.finfo(np.float16).max):
        raise UserError(f"tensor {tensor.name} is out of the range of {stored.name}; use --type BF16")
    return np.asarray(encoded)


def _write(writer: gguf.GGUFWriter, tensors: list[Tensor], kind: str) -> None:
    """The sizes follow from the shapes, so only one tensor is in memory at a time."""
    typed = [(tensor, _stored_type(tensor, kind)) for tensor in tensors]
    for tensor, stored in typed:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, stored in track(typed, "Writing"):
            writer.write_tensor_data(_encode(tensor, stored))
    finally:
        writer.close()


def _check_output(out: Path, folder: Path) -> None:
    if not (folder / expansion.FILE_NAME).exists():
        check_outside(out, folder)
    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise UserError(f"{out} is not a file name that ends in .gguf; choose one")


def export_gguf(model: Location, out: Location, kind: str = "F16", inexact: bool = False) -> Path:
    """Refuses a model that llama.cpp would tokenise or compute differently.

    A folder from `extend` gives a file with only the vocabulary, for `llama-tokenize`. With `inexact`, the
    differences on unusual input that the base has too are accepted.
    """
    kind, out, folder = kind.upper(), Path(out).expanduser(), model_folder(model)
    check_choice("type", kind, GGUF_TYPES)
    _check_output(out, folder)
    tokenizer = Tokenizer(folder)
    check_tokenizer(tokenizer, inexact)
    checkpoint = Checkpoint(model_folder(model, weights=True)) if (folder / "config.json").exists() else None
    with atomic_file(out) as partial:
        writer = gguf.GGUFWriter(partial, checkpoint.family.gguf_name if checkpoint else "llama")
        writer.add_name(out.stem)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_tokenizer(writer, tokenizer)
        if checkpoint:
            gguf_model.check_model(checkpoint, tokenizer.size)
            gguf_model.add_shape(writer, checkpoint.spec)
            if (context := gguf_model.usable_context(checkpoint.spec)) < checkpoint.spec.context:
                say(f"llama.cpp has no sliding window for this family, so the context is {context:,} tokens.")
        if card := model_card.read_card(folder):
            writer.add_description(card)
        _write(writer, list(gguf_model.tensors(checkpoint, tokenizer.size)) if checkpoint else [], kind)
    return out
