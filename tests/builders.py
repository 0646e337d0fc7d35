"""Small tokenizers and models to test on."""

import json
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np

from iptx_jax.hub import model_folder

END = "<|endoftext|>"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
DISTILGPT2 = "distilbert/distilgpt2"

_SHARED = {
    "vocab_size": 1000,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 999,
    "eos_token_id": 999,
    "pad_token_id": None,
}
_LFM2 = _SHARED | {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention", "conv", "conv"]}
_GPT2 = {"model_type": "gpt2", "vocab_size": 1000, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 128}
_GPT2 |= {"bos_token_id": 999, "eos_token_id": 999}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gpt2": _GPT2,
    "gpt2-untied": _GPT2 | {"tie_word_embeddings": False},
    "llama": _SHARED | {"model_type": "llama", "tie_word_embeddings": True},
    "llama-untied": _SHARED | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": _SHARED
    | {
        "model_type": "llama",
        "rope_theta": 100.0,
        "rope_scaling": _LLAMA3_ROPE | {"original_max_position_embeddings": 64},
    },
    "mistral": _SHARED | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": _SHARED | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": _SHARED | {"model_type": "qwen3", "head_dim": 16},
    "lfm2": _LFM2 | {"model_type": "lfm2", "block_multiple_of": 24, "conv_bias": True},
    "lfm2-moe": _LFM2
    | {
        "model_type": "lfm2_moe",
        "num_dense_layers": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
}

CHAT_TEMPLATE = """{% for message in messages %}
    {% if message.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}
<|turn|>{{ message.role }}
{{ message.content }}<|over|>
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% endif %}"""


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


@cache
def _gpt2_tokenizer():
    return (model_folder(DISTILGPT2) / "tokenizer.json").read_text(encoding="utf-8")


def small_tokenizer_json(size=1000):
    """GPT-2's first merges, with a special token after the BPE vocabulary and not in it."""
    content = json.loads(_gpt2_tokenizer())
    model = content["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < size - 1}
    model["merges"] = model["merges"][: size - 257]
    content["added_tokens"][0]["id"] = size - 1
    return content


def write_tokenizer(folder, content=None):
    write(folder / "tokenizer.json", content or small_tokenizer_json())
    write(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END})
    return folder


def write_model(folder, family="llama", tokens=1000, dtype="float32", scale=0.05, **changes):
    """A random model made without PyTorch, which one of the two supported installs lacks."""
    import jax

    from iptx_jax.export import hugging_face
    from iptx_jax.models.decoder import arrays, with_arrays
    from iptx_jax.models.families import read_config
    from iptx_jax.models.loading import abstract_model
    from iptx_jax.models.sharding import make_mesh
    from iptx_jax.settings import MeshShape

    parts = write_tokenizer(folder.with_name(folder.name + "-parts"), small_tokenizer_json(tokens))
    write(parts / "config.json", CONFIGS[family] | changes)
    model, draw = abstract_model(read_config(parts)[1]), np.random.default_rng(0)
    weights = {
        name: (draw.normal(size=array.shape) * scale + ("norm/weight" in name)).astype("float32")
        for name, array in arrays(model).items()
    }
    folder.mkdir()
    with jax.set_mesh(make_mesh(MeshShape())):
        hugging_face.write_model(with_arrays(model, weights), parts, parts, dtype, folder)
    return folder


def write_chat_model(folder):
    """With a template, markers for its turns, and two end tokens."""
    write_model(folder, vocab_size=1002, intermediate_size=64)
    content = read(folder / "tokenizer.json")
    for index, marker in enumerate(["<|turn|>", "<|over|>"], start=1000):
        content["added_tokens"].append(content["added_tokens"][0] | {"id": index, "content": marker})
    write(folder / "tokenizer.json", content)
    write(folder / "generation_config.json", {"eos_token_id": [1001, 999]})
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


def write_reference_model(folder, family, shard="1GB", **changes):
    """A random model made by transformers, with every weight far enough from its default to matter."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[family] | changes))))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(torch.randn_like(tensor) * 0.2 + ("norm" in name or "ln_" in name))
    model.save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return model.eval()


def tensors(folder):
    import ml_dtypes  # noqa: F401  # Teaches NumPy bfloat16.
    from safetensors.numpy import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def command(*arguments):
    return [sys.executable, "-m", "iptx_jax", *map(str, arguments)]


def _succeed(arguments, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=900, check=False, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def iptx(*arguments, **options):
    """Runs the program in a process of its own, and insists that it succeeds."""
    return _succeed(command(*arguments), **options)


def script(path, *arguments):
    return _succeed([sys.executable, Path(__file__).parent.parent / path, *arguments])


def wait_until(condition, processes):
    """Gives up, and ends the processes, if one of them ends or they seem to hang."""
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            for process in processes:
                process.kill()
            raise AssertionError([process.communicate()[1] for process in processes])
        time.sleep(0.005)


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def losses(workdir):
    return [record["loss"] for record in metrics(workdir) if "loss" in record]


def weights(workdir):
    return (workdir / "model/model.safetensors").read_bytes()


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def write_config(path, config):
    path.write_text(f"def get_config():\n    return {config!r}\n")
    return path
