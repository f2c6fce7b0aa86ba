"""An exported checkpoint on ONNX Runtime."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from streamproc import SetupError
from streamproc_tracking._detectors.checkpoint import DetectorCheckpoint
from streamproc_tracking._detectors.timing import CAMERA, cores, remembered_seconds, time_call
from streamproc_tracking._images import as_rgb, resize
from streamproc_tracking._types import Pixels, Rows

_log = logging.getLogger("streamproc.tracking")


class OnnxDetector:
    prepare_planes = None

    def __init__(self, checkpoint: DetectorCheckpoint, path: Path, device: str, session: Any = None) -> None:
        """`session` is that of another detector with the same file, which takes any size."""
        self.labels: Sequence[str] = checkpoint.labels
        self.min_score, self.input_size = checkpoint.min_score, checkpoint.input_size
        self._checkpoint = checkpoint
        self.session = session or _open_export(path, device)
        self.batch_size = 1
        if runs_on_gpu(self.session, device):
            self.seconds = _time_session(self.session, self.input_size(*CAMERA), None)
        else:
            self.seconds = seconds_on_cpu(checkpoint, path)

    def prepare(self, image: Pixels) -> Pixels:
        return resize(image, self.input_size(*image.shape[:2]), self._checkpoint.bicubic)

    def detect(self, images: list[tuple[Pixels, bool]], min_score: float = 0) -> list[Rows]:
        # Images run one by one: a CPU gains nothing from stacking them, and none can affect another.
        inputs = (np.ascontiguousarray(as_rgb(*image)[None]) for image in images)
        return [self.session.run(None, {"pixels": pixels})[0][0] for pixels in inputs]


def seconds_on_cpu(checkpoint: DetectorCheckpoint, path: Path) -> float:
    size = checkpoint.input_size(*CAMERA)
    return remembered_seconds(path, size, lambda: _time_session(_open_export(path, "cpu"), size, cores()))


def _time_session(session: Any, size: tuple[int, int], threads: int | None) -> float:
    pixels = np.zeros((1, *size, 3), np.uint8)
    return time_call(lambda: session.run(None, {"pixels": pixels}), threads)


def _open_export(path: Path, device: str) -> Any:
    try:
        return open_session(path, device)
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise SetupError(f"cannot load {path}; delete it to export again ({first_line(error)})") from None


def open_session(model: Path | bytes, device: str = "cpu", threads: int | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised anyway.
    options.intra_op_num_threads = threads or cores()
    # Spinning threads would take the cores from decoding and other workers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.startswith("cuda") and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # Without this it does not find the CUDA libraries that pip installs.
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0)}))
    return onnxruntime.InferenceSession(model, options, providers=providers)


def runs_on_gpu(session: Any, device: str) -> bool:
    """Also warns if a GPU was asked for and is unused, since ONNX Runtime falls back in silence."""
    on_gpu = "CUDAExecutionProvider" in session.get_providers()
    if device.startswith("cuda") and not on_gpu:
        _log.warning("detecting on the CPU: %s needs onnxruntime-gpu and its CUDA libraries", device)
    return on_gpu


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
