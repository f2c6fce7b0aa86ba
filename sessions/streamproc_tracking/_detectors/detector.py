"""What the handler needs of a detector, and the choice of one from its settings."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from streamproc import SetupError
from streamproc.media import YuvPlanes
from streamproc_tracking._boxes import are_fractions
from streamproc_tracking._detectors import sizing
from streamproc_tracking._images import as_rgb, resize
from streamproc_tracking._types import Pixels, Rows

_log = logging.getLogger("streamproc.tracking")

DEFAULT_MODEL = "facebook/detr-resnet-50"


class Detector(Protocol):
    labels: Sequence[str]
    #: Boxes scored below this are not worth tracking.
    min_score: float
    #: The most images that are worth a call. More would gain nothing, and keep other streams waiting.
    batch_size: int
    #: The measured wall time for each 16:9 image of a full batch, or 0 if that is not known.
    seconds: float

    @property
    def input_size(self) -> Callable[[int, int], tuple[int, int]]:
        """From a picture's height and width to the model's. `prepare` does not resize one of that size."""

    def prepare(self, image: Pixels) -> Any:
        """Do the work that needs no other image, such as resizing. Runs on the decoding threads."""

    @property
    def prepare_planes(self) -> Callable[[YuvPlanes, tuple[int, int]], Any] | None:
        """`prepare` for a video's planes and their input size, if the detector scales on its own device."""

    def detect(self, images: list[tuple[Any, bool]], min_score: float = 0) -> list[Rows]:
        """Take prepared images, each with whether it is BGR. Give N x 6 rows for each, with the corners
        as fractions of the image. An image's rows do not depend on the other images.

        Rows scored under `min_score` are not needed, and may be left out.
        """


class FunctionDetector:
    """A user's own function from RGB images to boxes in pixels."""

    labels: Sequence[str] = ()
    min_score = seconds = 0.0
    batch_size = 32
    prepare_planes = None

    def __init__(self, find: Callable[[list[Pixels]], Iterable[Any]], longest: int | None = None) -> None:
        if longest is not None and longest < 1:
            raise SetupError(f"longest_side must be 1 or more, not {longest}")
        self._find, self._longest = find, longest

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        scale = min(1, self._longest / max(height, width)) if self._longest else 1
        return max(1, round(height * scale)), max(1, round(width * scale))

    def prepare(self, image: Pixels) -> Pixels:
        return resize(image, self.input_size(*image.shape[:2]))

    def detect(self, images: list[tuple[Pixels, bool]], min_score: float = 0) -> list[Rows]:
        # The function gets copies, since it may write to them.
        found = list(self._find([as_rgb(*image).copy() for image in images]))
        if len(found) != len(images):
            raise ValueError(f"find_objects gave {len(found)} arrays for {len(images)} images")
        return [
            _fractions(boxes, image.shape[0], image.shape[1], min_score)
            for boxes, (image, _) in zip(found, images, strict=True)
        ]


def _fractions(boxes: Any, height: int, width: int, min_score: float) -> Rows:
    rows = np.asarray(boxes.tolist() if hasattr(boxes, "cpu") else boxes, np.float64)
    if rows.size and rows.shape[1:] != (6,):
        raise ValueError(
            f"find_objects must give N x 6 rows (x1, y1, x2, y2, score, class), not {rows.shape}"
        )
    rows = rows.reshape(-1, 6)
    rows = rows[np.isfinite(rows).all(axis=1) & (rows[:, 4] >= min_score)]
    if min(height, width) > 2 and are_fractions(rows):
        raise ValueError("find_objects gave boxes from 0 to 1; they must be in the image's pixels")
    return rows / np.array([width, height, width, height, 1, 1], np.float64)


def load_detector(
    model: str, device: str, runtime: str, side: int | None, int8: bool | None, layout: str = "auto"
) -> Detector:
    if runtime not in ("auto", "onnx", "torch"):
        raise SetupError(f"runtime must be auto, onnx or torch, not {runtime!r}")
    if side is not None and not 32 <= side <= 4096:
        raise SetupError(f"side must be from 32 to 4096, not {side}")
    if model.lower().endswith(".onnx"):
        if runtime == "torch" or int8:
            raise SetupError("an ONNX file runs as it is: runtime=torch and int8 are for checkpoints")
        from streamproc_tracking._detectors.yolo import YoloDetector

        return YoloDetector(model, device, side, layout)
    if layout != "auto":
        raise SetupError("layout is for an ONNX file: a checkpoint says what it is")

    from streamproc_tracking._detectors.checkpoint import find

    on_onnx = runtime == "onnx" or (runtime == "auto" and device == "cpu")
    if int8 and not (on_onnx and device == "cpu"):
        raise SetupError("int8 is for ONNX Runtime on a CPU")
    checkpoint = find(model, side)
    if on_onnx:
        from streamproc_tracking._detectors.export import ExportFailed, exported
        from streamproc_tracking._detectors.onnx_runtime import OnnxDetector

        try:
            return OnnxDetector(checkpoint, exported(checkpoint, bool(int8)), device)
        except ExportFailed as error:
            if runtime == "onnx" or int8:
                raise
            _log.warning("%s; running it in torch instead (runtime=torch skips the attempt)", error)

    from streamproc_tracking._detectors.torch_runtime import TorchDetector

    return TorchDetector(checkpoint, device)


def fit_to_cpu(detector: Detector, model: str) -> Detector:
    """The same model at a size and precision that keep up with a live camera. It may be `detector`."""
    from streamproc_tracking._detectors.checkpoint import find
    from streamproc_tracking._detectors.export import exported
    from streamproc_tracking._detectors.onnx_runtime import OnnxDetector, seconds_on_cpu

    if not isinstance(detector, OnnxDetector):
        return detector
    full = find(model)
    side, int8 = sizing.choose(
        full.edges[0], lambda at, int8: seconds_on_cpu(find(model, at), exported(full, int8))
    )
    if (side, int8) == (full.edges[0], False):
        return detector
    return OnnxDetector(find(model, side), exported(full, int8), "cpu", None if int8 else detector.session)
