"""Finds and reads a Whisper checkpoint in transformers' format. Nothing in it is run as code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from tokenizers import Tokenizer

from streamproc import SetupError

_SMALL_FILES = ["*.json", "merges.txt"]
_SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors"]
_PICKLES = ["pytorch_model.bin", "pytorch_model-*-of-*.bin"]


@dataclass
class Checkpoint:
    config: dict[str, Any]
    generation: dict[str, Any]
    weights: dict[str, torch.Tensor]
    tokenizer: Tokenizer


def load(model: str) -> Checkpoint:
    """Read a folder, or a hub name's files from the cache or else the hub."""
    try:
        folder = Path(model).expanduser()
        if not folder.is_dir():
            folder = _fetch(model)
        config = _config(folder, model)
        generation = folder / "generation_config.json"
        return Checkpoint(
            config,
            json.loads(generation.read_bytes()) if generation.exists() else {},
            _weights(folder, model),
            _tokenizer(folder, model),
        )
    except (SetupError, ModuleNotFoundError):
        raise
    except Exception as error:
        # The hub's client and the file readers share no base class.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise SetupError(f"cannot load the model {model!r} from a folder or the hub: {reason}") from error


def _fetch(model: str) -> Path:
    # The cache goes first, so that a worker restarts quickly and without a network.
    cached = huggingface_hub.try_to_load_from_cache(model, "tokenizer.json")
    if isinstance(cached, str):
        folder = Path(cached).parent
        whole = ("config.json", "generation_config.json", "model.safetensors")
        if all((folder / name).exists() for name in whole):
            return folder
    folder = Path(huggingface_hub.hf_hub_download(model, "config.json")).parent
    _config(folder, model)
    for patterns in (_SAFETENSORS, _PICKLES):
        # The folder is named after a commit. Asking for that one keeps the files of two versions apart.
        huggingface_hub.snapshot_download(model, revision=folder.name, allow_patterns=_SMALL_FILES + patterns)
        if _matching(folder, patterns):
            break
    return folder


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _config(folder: Path, model: str) -> dict[str, Any]:
    path = folder / "config.json"
    config: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    if config.get("model_type") != "whisper":
        raise SetupError(f"{model!r} is not a Whisper checkpoint in transformers' format (see config.json)")
    return config


def _weights(folder: Path, model: str) -> dict[str, torch.Tensor]:
    parts = [safetensors.torch.load_file(path) for path in _matching(folder, _SAFETENSORS)] or [
        torch.load(path, map_location="cpu", weights_only=True) for path in _matching(folder, _PICKLES)
    ]
    if not parts:
        raise SetupError(f"{model!r} has no weights: neither model.safetensors nor pytorch_model.bin")
    return {name.removeprefix("model."): tensor for part in parts for name, tensor in part.items()}


def _tokenizer(folder: Path, model: str) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not (folder / "vocab.json").exists():
        raise SetupError(f"{model!r} has no tokenizer: copy in the tokenizer.json of the model it came from")
    # Imported only for these older folders, because it takes seconds.
    from transformers import WhisperTokenizer

    tokenizer: Tokenizer = WhisperTokenizer.from_pretrained(folder).backend_tokenizer
    return tokenizer
