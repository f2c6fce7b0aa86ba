"""Keeps a checkpoint's encoded padding on disk, since encoding it is the longest part of a worker's start."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

# Raise this with any change to what the encoder makes of its padding.
_FORMAT = 1


def padding_path(folder: Path, device: torch.device) -> Path:
    """Where the padding of the checkpoint in `folder` is kept. Changing any of its files changes the path."""
    files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]
    digest = hashlib.sha256(repr([_FORMAT, str(folder.resolve()), device.type, stamps]).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = os.environ.get("STREAMPROC_CACHE") or Path(home, "streamproc")
    return Path(cache, "speech", f"{digest[:16]}.safetensors")


def cached_padding(path: Path, device: torch.device, encode: Callable[[], Tensor]) -> Tensor:
    """Reads the padding, or else encodes and saves it. A cache that cannot be used only costs time."""
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        return safetensors.torch.load(path.read_bytes())["padding"].to(device)
    padding = encode()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several workers may start at once, and none may read half of a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            whole = Path(scratch, path.name)
            whole.write_bytes(safetensors.torch.save({"padding": padding.cpu()}))
            whole.replace(path)
    return padding
