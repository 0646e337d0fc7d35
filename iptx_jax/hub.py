"""Finds a model's files, in a local folder or on the Hugging Face Hub."""

import os
from contextlib import nullcontext
from pathlib import Path

from iptx_jax.console import console
from iptx_jax.errors import UserError

type Location = str | os.PathLike[str]

# Neither list names a pickle or a Python file, so none is ever downloaded.
_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHT_FILES = ["model*.safetensors"]
_UNUSED_FILES = ["onnx/*", "coreml/*", "original/*", "vocab.json"]


def model_folder(model: Location, weights: bool = False) -> Path:
    """The folder with the model's config and tokenizer, and if asked for its weights."""
    local = Path(model).expanduser()
    if local.is_dir():
        return local
    from huggingface_hub import snapshot_download, utils  # Slow to import, and a local folder does not need it.
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        with nullcontext() if weights and console.is_terminal else utils.disable_progress_bars():
            patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
            folder = snapshot_download(str(model), allow_patterns=patterns, ignore_patterns=_UNUSED_FILES)
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        raise UserError(
            f"model '{model}' is not a folder and could not be fetched from Hugging Face; "
            "check the name and the network, and run `hf auth login` if it is gated"
        ) from error
    return Path(folder)
