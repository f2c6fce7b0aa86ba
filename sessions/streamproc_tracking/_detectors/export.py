"""Exporting a checkpoint to ONNX, once, into the user's cache.

The export runs in a process of its own, so a worker that serves the result never holds torch.
"""

import hashlib
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from streamproc import SetupError, _children
from streamproc_tracking._detectors.checkpoint import DetectorCheckpoint, find

# Raise this when the exported graph changes, so that older files are not used.
_FORMAT = 3
_BAD_CHECKPOINT = 3


class ExportFailed(SetupError):
    """The model loads, but has no faithful ONNX form."""


def exported(checkpoint: DetectorCheckpoint, int8: bool) -> Path:
    """The path of the checkpoint's ONNX file, which is made now if this is its first use."""
    path = _cache_path(checkpoint, int8)
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".lock").touch()
    except OSError as error:
        raise SetupError(
            f"cannot write to {path.parent}: {error.strerror}; set STREAMPROC_CACHE to another folder"
        ) from None
    command = _children.command(
        __name__, checkpoint.name, checkpoint.side or 0, "int8" if int8 else "float", path
    )
    doing = f"Exporting {checkpoint.name} to ONNX{' in int8' if int8 else ''}"
    code, last_line = _run_showing_time(command, f"{doing} (first use only)")
    if code == _BAD_CHECKPOINT:
        raise SetupError(last_line)
    if code:
        raise ExportFailed(f"cannot export model {checkpoint.name} to ONNX: {last_line or f'exit {code}'}")
    return path


def _cache_path(checkpoint: DetectorCheckpoint, int8: bool) -> Path:
    files = [(file.name, file.stat()) for file in sorted(checkpoint.folder.iterdir()) if file.is_file()]
    identity = [_FORMAT, str(checkpoint.folder), checkpoint.fixed or checkpoint.padded]
    identity += [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files if not name.endswith(".md")]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("STREAMPROC_CACHE") or home / "streamproc")
    return folder / "tracking" / f"{digest}{'-int8' if int8 else ''}.onnx"


def _run_showing_time(command: list[str], doing: str) -> tuple[int, str]:
    began, terminal = time.monotonic(), sys.stderr.isatty()
    print(f"{doing}...", end="" if terminal else "\n", file=sys.stderr, flush=True)
    environment = _children.environment()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as child:
        try:
            while True:
                try:
                    errors = child.communicate(timeout=1)[1].decode(errors="replace").strip()
                    return child.returncode, errors.rpartition("\n")[2]
                except subprocess.TimeoutExpired:
                    if terminal:
                        print(f"\r{doing}... {time.monotonic() - began:.0f} s", end="", file=sys.stderr)
        finally:
            child.kill()
            if terminal:
                print(file=sys.stderr)


def _export(checkpoint: DetectorCheckpoint, path: Path, int8: bool) -> None:
    """Write the ONNX file, and check it against torch at a size other than the one traced."""
    import torch

    from streamproc_tracking._detectors.network import DetectorNetwork
    from streamproc_tracking._detectors.onnx_runtime import open_session

    network = DetectorNetwork(checkpoint)
    rng = np.random.default_rng(0)
    sizes = [(96, 128), (176, 112)]
    if checkpoint.fixed or checkpoint.padded:
        sizes = [checkpoint.input_size(*size) for size in sizes]
    traced, other = (rng.integers(0, 256, (1, *size, 3), np.uint8) for size in sizes)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        expected = network(torch.from_numpy(other)).numpy()
        # The tracing exporter takes seconds where the dynamo one takes minutes.
        torch.onnx.export(
            network,
            (torch.from_numpy(traced),),
            str(path),
            input_names=["pixels"],
            output_names=["boxes"],
            dynamic_axes=None if checkpoint.fixed else {"pixels": {1: "height", 2: "width"}},
            opset_version=17,
            dynamo=False,
        )
    (got,) = open_session(path).run(None, {"pixels": other})
    # Models that pick their best queries may order near ties differently, so any row may match.
    distances = np.abs(got[0, :, None, :5] - expected[0, None, :, :5]).max(-1).min(-1)
    if not np.median(distances) < 1e-3:
        raise ValueError("its boxes differ from torch's")
    if int8:
        from streamproc_tracking._detectors.quantise import quantise

        quantise(checkpoint, path)


def _main(name: str, side: str, precision: str, target: str) -> int:
    from filelock import FileLock

    path = Path(target)
    partial = path.with_suffix(".partial")
    # Workers start together: one exports, and the others find the file when they get the lock.
    with FileLock(path.with_suffix(".lock")):
        try:
            if path.exists():
                return 0
            _export(find(name, int(side) or None), partial, precision == "int8")
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        except Exception as error:
            print("\n" + (str(error).strip().partition("\n")[0] or repr(error)), file=sys.stderr)
            return _BAD_CHECKPOINT if isinstance(error, SetupError) else 1
        finally:
            partial.unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
