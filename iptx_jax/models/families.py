"""Each Hugging Face family: its config.json as a `Spec`, and its tensor names."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iptx_jax.errors import UserError
from iptx_jax.models.spec import LayerKind, Rope, Routing, Spec
from iptx_jax.storage import Json, read_json


@dataclass(frozen=True)
class Family:
    """`names` maps our modules to theirs, for import and export alike.

    Ours that share one name of theirs are its equal parts, in order, along the output axis.
    """

    read_spec: Callable[[Json], Spec]
    gguf_name: str  # llama.cpp's name for the architecture.
    names: dict[str, str]
    layer_names: dict[str, str]
    layer_prefix: str = "model.layers.{layer}."
    transposed: bool = True  # Whether their matrices are [outputs, inputs].


def _expect(config: Json, key: str, allowed: Collection[Any]) -> None:
    """The first allowed value is the default."""
    if config.get(key) is not None and config[key] not in allowed:
        raise ValueError(f"{key} = {config[key]!r} is not supported")


def _gpt2(config: Json) -> Spec:
    _expect(config, "activation_function", ["gelu_new", "gelu_pytorch_tanh"])
    _expect(config, "scale_attn_weights", [True])
    _expect(config, "scale_attn_by_inverse_layer_idx", [False])
    _expect(config, "add_cross_attention", [False])
    width, heads = config["n_embd"], config["n_head"]
    return Spec(
        rows=config["vocab_size"],
        width=width,
        hidden_width=config.get("n_inner") or 4 * width,
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        context=config["n_positions"],
        layers=(LayerKind(feed_forward="gelu"),) * config["n_layer"],
        tied=config.get("tie_word_embeddings", True),
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        rope=None,
        layer_norm=True,
        qkv_bias=True,
        output_bias=True,
        feed_forward_bias=True,
    )


def _rope(config: Json, default_base: float) -> Rope:
    # transformers 4 wrote rope_theta and rope_scaling; 5 writes both as rope_parameters.
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    _expect(rope, "type", ["default", "llama3"])
    _expect(rope, "rope_type", ["default", "llama3"])
    _expect(rope, "partial_rotary_factor", [1.0])
    _expect(rope, "rope_interleaved", [False])
    base = rope.get("rope_theta", default_base)
    if rope.get("rope_type", rope.get("type")) != "llama3":
        return Rope(base)
    context = rope["original_max_position_embeddings"]
    return Rope(base, rope["factor"], context / rope["low_freq_factor"], context / rope["high_freq_factor"])


def _rotary_spec(config: Json, **differences: Any) -> Spec:
    """What Llama's descendants share."""
    _expect(config, "hidden_act", ["silu"])
    heads = config["num_attention_heads"]
    shared = {
        "rows": config["vocab_size"],
        "width": config["hidden_size"],
        "hidden_width": config.get("intermediate_size"),
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_width": config.get("head_dim") or config["hidden_size"] // heads,
        "context": config["max_position_embeddings"],
        "layers": (LayerKind(),) * config["num_hidden_layers"],
        "tied": config.get("tie_word_embeddings", False),
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "rope": _rope(config, 1e4),
    }
    return Spec(**shared | differences)


def _llama(config: Json) -> Spec:
    bias = config.get("attention_bias", False)
    return _rotary_spec(config, qkv_bias=bias, output_bias=bias, feed_forward_bias=config.get("mlp_bias", False))


def _mistral(config: Json) -> Spec:
    _expect(config, "layer_types", [])
    layer = LayerKind(window=config.get("sliding_window", 4096))
    return _rotary_spec(config, layers=(layer,) * config["num_hidden_layers"])


def _qwen_layers(config: Json) -> tuple[LayerKind, ...]:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    slides = [layer >= config.get("max_window_layers", 28) for layer in range(config["num_hidden_layers"])]
    if config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    return tuple(LayerKind(window=window if sliding else None) for sliding in slides)


def _qwen2(config: Json) -> Spec:
    return _rotary_spec(config, layers=_qwen_layers(config), qkv_bias=True)


def _qwen3(config: Json) -> Spec:
    bias = config.get("attention_bias", False)
    config = {"head_dim": 128} | config
    return _rotary_spec(config, layers=_qwen_layers(config), qk_norm=True, qkv_bias=bias, output_bias=bias)


def _lfm2_spec(config: Json, hidden_width: int, dense_layers: int, routing: Routing | None) -> Spec:
    layers = range(config["num_hidden_layers"])
    attending = layers if config.get("full_attn_idxs") is None else config["full_attn_idxs"]
    kinds = config.get("layer_types") or ["full_attention" if layer in attending else "conv" for layer in layers]
    if unknown := set(kinds) - {"full_attention", "conv"}:
        raise ValueError(f"layer type {min(unknown)!r} is not supported")
    return _rotary_spec(
        config,
        hidden_width=hidden_width,
        layers=tuple(
            LayerKind("convolution" if kind == "conv" else "attention", "swiglu" if layer < dense_layers else "experts")
            for layer, kind in enumerate(kinds)
        ),
        tied=config.get("tie_embedding", config.get("tie_word_embeddings", True)),
        norm_epsilon=config.get("norm_eps", 1e-5),
        rope=_rope(config, 1e6),
        qk_norm=True,
        taps=config.get("conv_L_cache", 3),
        convolution_bias=config.get("conv_bias", False),
        routing=routing,
    )


def _lfm2(config: Json) -> Spec:
    width = config.get("block_ff_dim") or config["intermediate_size"]
    if config.get("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        if (multiplier := config.get("block_ffn_dim_multiplier", 1.0)) is not None:
            multiple = config.get("block_multiple_of", 256)
            width = -(-int(multiplier * width) // multiple) * multiple
    return _lfm2_spec(config, width, config["num_hidden_layers"], None)


def _lfm2_moe(config: Json) -> Spec:
    routing = Routing(
        experts=config["num_experts"],
        active=config["num_experts_per_tok"],
        hidden_width=config["moe_intermediate_size"],
        biased=config.get("use_expert_bias", True),
        normalised=config.get("norm_topk_prob", True),
        scale=config.get("routed_scaling_factor", 1.0),
    )
    return _lfm2_spec(config, config["intermediate_size"], config["num_dense_layers"], routing)


_GPT2_NAMES = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
_GPT2_LAYER = {
    "mixer_norm": "ln_1",
    "mixer/query": "attn.c_attn",
    "mixer/key": "attn.c_attn",
    "mixer/value": "attn.c_attn",
    "mixer/output": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward/up": "mlp.c_fc",
    "feed_forward/down": "mlp.c_proj",
}
_LLAMA_NAMES = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
_LLAMA_LAYER = {
    "mixer_norm": "input_layernorm",
    "mixer/query": "self_attn.q_proj",
    "mixer/key": "self_attn.k_proj",
    "mixer/value": "self_attn.v_proj",
    "mixer/output": "self_attn.o_proj",
    "mixer/query_norm": "self_attn.q_norm",
    "mixer/key_norm": "self_attn.k_norm",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward/gate": "mlp.gate_proj",
    "feed_forward/up": "mlp.up_proj",
    "feed_forward/down": "mlp.down_proj",
}
_LFM2_NAMES = _LLAMA_NAMES | {"final_norm": "model.embedding_norm"}
_LFM2_LAYER = _LLAMA_LAYER | {
    "mixer_norm": "operator_norm",
    "mixer/output": "self_attn.out_proj",
    "mixer/query_norm": "self_attn.q_layernorm",
    "mixer/key_norm": "self_attn.k_layernorm",
    "mixer/input_gate": "conv.in_proj",
    "mixer/output_gate": "conv.in_proj",
    "mixer/signal": "conv.in_proj",
    "mixer/taps": "conv.conv",
    "mixer/down": "conv.out_proj",
    "feed_forward_norm": "ffn_norm",
    "feed_forward/gate": "feed_forward.w1",
    "feed_forward/up": "feed_forward.w3",
    "feed_forward/down": "feed_forward.w2",
    "feed_forward/router": "feed_forward.gate",
    "feed_forward": "feed_forward",  # For its expert_bias.
    "feed_forward/experts/gate": "feed_forward.experts.{expert}.w1",
    "feed_forward/experts/up": "feed_forward.experts.{expert}.w3",
    "feed_forward/experts/down": "feed_forward.experts.{expert}.w2",
}

FAMILIES = {
    "gpt2": Family(_gpt2, "gpt2", _GPT2_NAMES, _GPT2_LAYER, layer_prefix="transformer.h.{layer}.", transposed=False),
    "llama": Family(_llama, "llama", _LLAMA_NAMES, _LLAMA_LAYER),
    "mistral": Family(_mistral, "llama", _LLAMA_NAMES, _LLAMA_LAYER),
    "qwen2": Family(_qwen2, "qwen2", _LLAMA_NAMES, _LLAMA_LAYER),
    "qwen3": Family(_qwen3, "qwen3", _LLAMA_NAMES, _LLAMA_LAYER),
    "lfm2": Family(_lfm2, "lfm2", _LFM2_NAMES, _LFM2_LAYER),
    "lfm2_moe": Family(_lfm2_moe, "lfm2moe", _LFM2_NAMES, _LFM2_LAYER),
}


def read_config(folder: Path) -> tuple[Family, Spec]:
    path = folder / "config.json"
    if not path.exists():
        raise UserError(f"{path} is missing; give a Hugging Face model, not only a tokenizer")
    config = read_json(path)
    if (kind := config.get("model_type")) not in FAMILIES:
        raise UserError(f"{path}: model type {kind!r} is not supported; choose one of {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise UserError(f"{path}: the model is quantised; start from its full-precision release")
    try:
        return FAMILIES[kind], FAMILIES[kind].read_spec(config)
    except KeyError as error:
        raise UserError(f"{path} lacks {error}; save the model again with transformers") from error
    except ValueError as error:
        raise UserError(f"{path}: {error}; choose a model without it") from error
