"""A checkpoint as llama.cpp wants it: its shape as GGUF metadata, and its tensors under GGUF's names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np

from iptx_jax.errors import UserError
from iptx_jax.models.attention import frequencies
from iptx_jax.models.loading import Checkpoint
from iptx_jax.models.spec import Spec

_EXPERT_NUMBER = re.compile(r"model\.(layers\.\d+\.feed_forward\.experts\.)(\d+)\.(.*)")
TOKEN_TABLES = ("token_embd.weight", "output.weight")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def check_model(checkpoint: Checkpoint, size: int) -> None:
    spec, architecture = checkpoint.spec, checkpoint.family.gguf_name
    lacking = {
        "conv_bias": spec.convolution_bias,
        "attention_bias": architecture == "qwen3" and spec.output_bias,
        "norm_topk_prob = false": spec.routing and not spec.routing.normalised,
        "head_dim": architecture not in ("llama", "qwen3") and spec.heads * spec.head_width != spec.width,
    }
    if setting := next((setting for setting, used in lacking.items() if used), None):
        raise UserError(
            f"llama.cpp's {architecture} has no {setting}, which {checkpoint.folder} sets; use transformers"
        )
    if spec.rows < size:
        raise UserError(f"{checkpoint.folder} has {size:,} tokens but {spec.rows:,} rows; `iptx run` adds the rows")


def usable_context(spec: Spec) -> int:
    """llama.cpp slides no window in these families, so it is exact only as far as the window reaches."""
    return min(spec.context, *(kind.window or spec.context for kind in spec.layers))


def add_shape(writer: gguf.GGUFWriter, spec: Spec) -> None:
    writer.add_context_length(usable_context(spec))
    writer.add_block_count(len(spec.layers))
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.hidden_width)
    writer.add_head_count(spec.heads)
    writer.add_key_length(spec.head_width)
    writer.add_value_length(spec.head_width)
    (writer.add_layer_norm_eps if spec.layer_norm else writer.add_layer_norm_rms_eps)(spec.norm_epsilon)
    if spec.rope:
        writer.add_rope_freq_base(spec.rope.base)
        writer.add_rope_dimension_count(spec.head_width)
    if spec.taps:
        writer.add_shortconv_l_cache(spec.taps)
        writer.add_head_count_kv([spec.kv_heads * (kind.mixer == "attention") for kind in spec.layers])
    else:
        writer.add_head_count_kv(spec.kv_heads)
    if spec.routing:
        writer.add_expert_count(spec.routing.experts)
        writer.add_expert_used_count(spec.routing.active)
        writer.add_expert_feed_forward_length(spec.routing.hidden_width)
        writer.add_leading_dense_block_count(sum(kind.feed_forward != "experts" for kind in spec.layers))
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def _lay_out(checkpoint: Checkpoint, name: str, size: int, tensor: np.ndarray) -> np.ndarray:
    """`tensor` has a first axis of experts, of length one for anything else."""
    spec = checkpoint.spec
    if spec.routing and "_exps" in name:  # llama.cpp has no scale on this router, so it goes into the weights.
        return tensor * spec.routing.scale if "down" in name and spec.routing.scale != 1 else tensor
    (tensor,) = tensor
    if name in TOKEN_TABLES:
        return tensor[:size]  # Without the spare rows, which could otherwise be sampled.
    if "shortconv.conv" in name:
        return tensor[:, 0]
    if checkpoint.family.gguf_name == "llama" and re.search(r"attn_[qk]\.", name):
        # Its RoPE turns neighbouring channels, and that of transformers the two halves of a head.
        return tensor.reshape(-1, 2, spec.head_width // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
    return tensor if checkpoint.family.transposed or not name.startswith("blk.") else tensor.T


def _read(checkpoint: Checkpoint, name: str, size: int, sources: list[str]) -> np.ndarray:
    stacked = np.array([checkpoint.tensors[source][:] for source in sources], np.float32)
    return np.ascontiguousarray(_lay_out(checkpoint, name, size, stacked))


def _sources(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """For each GGUF name, the tensors that it is made of: one, or a layer's experts in order."""
    architectures = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[checkpoint.family.gguf_name], len(checkpoint.spec.layers))
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for source in checkpoint.tensors:
        expert = _EXPERT_NUMBER.fullmatch(source)
        key = expert[1] + expert[3] if expert else source.replace("expert_bias", "expert_bias.bias")
        found[str(names.get_name(key, (".weight", ".bias")))][int(expert[2]) if expert else 0] = source
    return {name: [source for _, source in sorted(each.items())] for name, each in found.items()}


def tensors(checkpoint: Checkpoint, size: int) -> Iterator[Tensor]:
    """None is read until asked for. The tables have `size` rows."""
    spec = checkpoint.spec
    for name, sources in _sources(checkpoint).items():
        blank = np.broadcast_to(np.int8(0), (len(sources), *checkpoint.tensors[sources[0]].get_shape()))
        shape = blank.shape if "_exps" in name else _lay_out(checkpoint, name, size, blank).shape
        yield Tensor(name, shape, partial(_read, checkpoint, name, size, sources))
    if spec.rope and spec.rope.factor != 1:
        stretch = frequencies(replace(spec.rope, factor=1), spec.head_width) / frequencies(spec.rope, spec.head_width)
        yield Tensor("rope_freqs.weight", stretch.shape, stretch.copy)
    if spec.routing and not spec.routing.biased:
        zeros = np.zeros(spec.routing.experts, np.float32)
        for layer in (index for index, kind in enumerate(spec.layers) if kind.feed_forward == "experts"):
            yield Tensor(f"blk.{layer}.exp_probs_b.bias", zeros.shape, zeros.copy)
