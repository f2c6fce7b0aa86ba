"""An ONNX detector file, from YOLO's many families or Ultralytics' RT-DETR, on ONNX Runtime."""

import ast
import contextlib
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from streamproc import SetupError
from streamproc_tracking._detectors import coco
from streamproc_tracking._detectors.layouts import LAYOUTS, OutputLayout, Size, count_cells
from streamproc_tracking._detectors.onnx_layout import draw_test_picture, recognise
from streamproc_tracking._detectors.onnx_runtime import first_line, open_session, runs_on_gpu
from streamproc_tracking._detectors.onnx_shapes import without_shapes
from streamproc_tracking._detectors.timing import CAMERA, cores, time_call
from streamproc_tracking._images import resize
from streamproc_tracking._types import Pixels, Rows

_PADDING = 114
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
# A model this quick keeps up with a camera on one core. Threads would waste CPU on its small layers.
_LIGHT_SECONDS = 1 / 30
_GPU_BATCH = 32


class YoloDetector:
    min_score = 0.1
    prepare_planes = None

    def __init__(self, model: str, device: str, side: int | None, layout: str = "auto") -> None:
        path = Path(model).expanduser()
        if layout not in ("auto", *LAYOUTS):
            raise SetupError(f"layout must be one of auto, {', '.join(LAYOUTS)}, not {layout!r}")
        if not path.is_file():
            raise SetupError(f"there is no model file {model}")
        # A YOLO's feature maps line up only where the size is a multiple of its coarsest grid's step.
        square = (math.ceil(side / 32) * 32,) * 2 if side else None
        try:
            self._session = open_session(path, device, threads=1)
            metadata = self._session.get_modelmeta().custom_metadata_map
            self._on_gpu = runs_on_gpu(self._session, device)
            fixed = self._read_input(square or ast.literal_eval(metadata.get("imgsz", "[640, 640]")))
            names = _read_names(metadata.get("names", "[]"))
            self._layout = OutputLayout()  # For the test picture, until the real one is known.
            self._layout, classes = recognise(self._try, self._size, metadata, len(names), layout)
            source = self._free_size(path, device, square) if fixed else path
            if side and self._size not in (square, (side, side)):
                raise ValueError(
                    f"its size is fixed at {self._size[1]} x {self._size[0]}, so side cannot be {side}"
                )
            # A GPU keeps one input size: it stacks pictures of all shapes, and plans anew for each size.
            self._trims = not self._on_gpu and self._batch == 1 and self._takes_other_sizes()
            self._pool = self._share_cores(source, device)
            self.batch_size = (
                _GPU_BATCH if self._on_gpu else (self._batch or 1) * (cores() if self._pool else 1)
            )
            batch = [(draw_test_picture(self.input_size(*CAMERA)), False)] * self.batch_size
            threads = None if self._on_gpu else cores()
            self.seconds = time_call(lambda: self.detect(batch, self.min_score), threads) / len(batch)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise SetupError(f"cannot use {model} as a YOLO-style detector: {first_line(error)}") from None
        # YOLOX's export holds no names, and all its published weights are COCO's.
        from_coco = self._layout.placing == "corner" and classes == len(coco.NAMES)
        self.labels: Sequence[str] = names or (coco.NAMES if from_coco else ())

    def input_size(self, height: int, width: int) -> Size:
        if self._layout.placing == "stretched":
            return self._size
        scale = min(self._size[0] / height, self._size[1] / width)
        return max(1, round(height * scale)), max(1, round(width * scale))

    def prepare(self, image: Pixels) -> Pixels:
        return resize(image, self.input_size(*image.shape[:2]))

    def detect(self, images: list[tuple[Pixels, bool]], min_score: float = 0) -> list[Rows]:
        step = self._batch or len(images)
        groups = [images[at : at + step] for at in range(0, len(images), step)]
        each = self._pool.map if self._pool and len(groups) > 1 else map
        return [rows for found in each(self._detect_together, groups, repeat(min_score)) for rows in found]

    def _detect_together(self, images: list[tuple[Pixels, bool]], min_score: float) -> list[Rows]:
        layout, size = self._layout, self._canvas(*images[0][0].shape[:2])
        pictures = [image if bgr == layout.bgr else image[..., ::-1] for image, bgr in images]
        found = []
        for picture, output in zip(pictures, self._run(pictures, layout, size)[0], strict=False):
            (top, left), (height, width) = _margins(picture, layout, size), picture.shape[:2]
            rows = layout.read(output, size, min_score) - np.array([left, top, left, top, 0, 0])
            found.append(rows / np.array([width, height, width, height, 1, 1]))
        return found

    def _canvas(self, height: int, width: int) -> Size:
        """The input's size for a prepared picture. A square one would be nearly half padding for 16:9."""
        if not self._trims:
            return self._size
        step = self._layout.strides[-1]
        return math.ceil(height / step) * step, math.ceil(width / step) * step

    def _try(self, picture: Pixels) -> Sequence[Any]:
        return self._run([picture], self._layout, picture.shape[:2])

    def _run(self, pictures: list[Pixels], layout: OutputLayout, size: Size) -> Sequence[Any]:
        # Padded and reordered while still 8-bit, which moves a quarter of the bytes.
        shape = (*size, 3) if self._channels_last else (3, *size)
        canvas = np.full((self._batch or len(pictures), *shape), _PADDING, np.uint8)
        for each, picture in zip(canvas, pictures, strict=False):
            (top, left), (height, width) = _margins(picture, layout, size), picture.shape[:2]
            planes = each.transpose(2, 0, 1) if self._channels_last else each
            planes[:, top : top + height, left : left + width] = picture.transpose(2, 0, 1)
        values = canvas.astype(self._dtype, copy=False)
        if layout.white == 1 and self._dtype is not np.uint8:
            values /= 255
        outputs: Sequence[Any] = self._session.run(None, {self._name: values})
        return outputs

    def _read_input(self, wanted: Sequence[int]) -> bool:
        """Returns whether the file fixes its size. If it does not, the size is `wanted`."""
        inputs = self._session.get_inputs()
        shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        self._channels_last = shape[3:] == [3]
        if len(inputs) != 1 or len(shape) != 4 or not (self._channels_last or shape[1] in (3, None)):
            takes = " and ".join(f"{each.name} {each.shape}" for each in inputs)
            raise ValueError(f"it takes {takes}, not one input of batch x 3 x height x width")
        if inputs[0].type not in _TYPES:
            raise ValueError(f"it takes {inputs[0].type}, not float32, float16 or uint8")
        self._name = inputs[0].name
        self._dtype: Any = _TYPES[inputs[0].type]
        height, width = shape[1:3] if self._channels_last else shape[2:]
        self._size = (height or wanted[0], width or wanted[1])
        # On a CPU, stacking gains nothing and only costs memory.
        self._batch = shape[0] or (None if self._on_gpu else 1)
        return bool(height)

    def _free_size(self, path: Path, device: str, wanted: Size | None) -> Path | bytes:
        """Remove the fixed input size from YOLOX's export, whose layers work at any size.

        Returns what the session in use was opened from: the changed model, or the path if that failed.
        """
        if self._layout.boxes != "offsets":
            return path
        model, fixed = without_shapes(path.read_bytes()), self._session
        with contextlib.suppress(Exception):  # This fails if its weights are in a separate file.
            self._session = open_session(model, device, threads=1)
            if self._takes_other_sizes():
                self._size = wanted or self._size
                return model
        self._session = fixed
        return path

    def _takes_other_sizes(self) -> bool:
        """Whether the model runs on a small input, and gives a row for each cell of that input's grid."""
        strides = self._layout.strides
        if not strides or self._layout.scores == "best":
            return False
        size = (2 * strides[-1], 3 * strides[-1])
        try:
            shape = self._try(draw_test_picture(size))[0].shape
        except Exception:  # ONNX Runtime refuses the size.
            return False
        return shape[2 if self._layout.transposed else 1] in [count_cells(size, strides) * n for n in (1, 3)]

    def _share_cores(self, model: Path | bytes, device: str) -> ThreadPoolExecutor | None:
        """A light model runs several images at once, a thread each. A heavy one gives all threads to each."""
        if self._on_gpu or cores() == 1:
            return None
        picture, began = draw_test_picture(self._size), time.thread_time()
        self._try(picture)
        if time.thread_time() - began < _LIGHT_SECONDS:
            return ThreadPoolExecutor(cores(), "detector")
        self._session = open_session(model, device)
        return None


def _margins(picture: Pixels, layout: OutputLayout, size: Size) -> Size:
    if layout.placing == "corner":
        return 0, 0
    return (size[0] - picture.shape[0]) // 2, (size[1] - picture.shape[1]) // 2


def _read_names(text: str) -> list[str]:
    """Class names from a list, or from a map by number, written as Python or JSON."""
    names = ast.literal_eval(text)
    by_number = {int(key): name for key, name in names.items()} if isinstance(names, dict) else names
    return [str(by_number[number]) for number in range(len(names))]
