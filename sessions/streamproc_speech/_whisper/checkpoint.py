"""Finds and reads a Whisper checkpoint in transformers' format. Nothing in it is run as code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer

from streamproc import SetupError, _hub

_OLDER_TOKENIZER = ["vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json"]
_SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors"]
_PICKLES = ["pytorch_model.bin", "pytorch_model-*-of-*.bin"]


@dataclass
class WhisperCheckpoint:
    folder: Path
    config: dict[str, Any]
    generation: dict[str, Any]
    weights: dict[str, torch.Tensor]
    tokenizer: Tokenizer


def load_checkpoint(model: str) -> WhisperCheckpoint:
    """Read a folder, or a hub name's files from the cache or else the hub."""
    try:
        # The config is checked first, so that another kind of model is not downloaded.
        config = _config(_hub.model_folder(model), model)
        folder = _hub.model_folder(model, _hub.WEIGHTS, ["generation_config.json"], ["tokenizer.json"])
        generation = folder / "generation_config.json"
        defaults = json.loads(generation.read_bytes()) if generation.exists() else {}
        return WhisperCheckpoint(folder, config, defaults, _weights(folder, model), _tokenizer(folder, model))
    except (SetupError, ModuleNotFoundError):
        raise
    except Exception as error:
        # The file readers' errors share no base class.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise SetupError(f"cannot load the model {model!r}: {reason}") from error


def _config(folder: Path, model: str) -> dict[str, Any]:
    path = folder / "config.json"
    config: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    if config.get("model_type") != "whisper":
        raise SetupError(f"{model!r} is not a Whisper checkpoint in transformers' format (see config.json)")
    return config


def _weights(folder: Path, model: str) -> dict[str, torch.Tensor]:
    def matching(patterns: list[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(folder.glob(pattern))]

    parts = [safetensors.torch.load_file(path) for path in matching(_SAFETENSORS)] or [
        torch.load(path, map_location="cpu", weights_only=True) for path in matching(_PICKLES)
    ]
    if not parts:
        raise SetupError(f"{model!r} has no weights: neither model.safetensors nor pytorch_model.bin")
    return {name.removeprefix("model."): tensor for part in parts for name, tensor in part.items()}


def _tokenizer(folder: Path, model: str) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    _hub.model_folder(model, *([name] for name in _OLDER_TOKENIZER))
    if not (folder / "vocab.json").exists():
        raise SetupError(f"{model!r} has no tokenizer: copy in the tokenizer.json of the model it came from")
    # Imported only for these older folders, because it takes seconds.
    from transformers import WhisperTokenizer

    tokenizer: Tokenizer = WhisperTokenizer.from_pretrained(folder).backend_tokenizer
    return tokenizer
