"""A YOLO-style ONNX file: a letterboxed image in, one of three layouts of boxes out."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streamproc import SetupError
from streamproc_tracking._detector import Pixels, Rows, as_rgb
from streamproc_tracking._images import resize
from streamproc_tracking._onnx import first_line, open_session

_PADDING = 114
_SAME_OBJECT_IOU = 0.7
_LOWEST_SCORE = 0.01
_MAX_CANDIDATES, _MAX_BOXES = 3000, 300


class YoloDetector:
    min_score = 0.1

    def __init__(self, model: str, device: str, side: int | None) -> None:
        path = Path(model).expanduser()
        if not path.is_file():
            raise SetupError(f"there is no model file {model}")
        try:
            self._session = open_session(path, device)
            metadata = self._session.get_modelmeta().custom_metadata_map
            names = ast.literal_eval(metadata.get("names", "[]"))
            self.labels: Sequence[str] = [str(names[index]) for index in range(len(names))]
            self._read_input(side, ast.literal_eval(metadata.get("imgsz", "[640, 640]")))
            shape = self._run([np.zeros((*self._size, 3), np.uint8)])[0].shape
            self._layout = self._find_layout(shape, metadata.get("end2end") == "True")
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise SetupError(f"cannot use {model} as a YOLO-style detector: {first_line(error)}") from None

    def prepare(self, image: Pixels) -> Pixels:
        height, width = image.shape[:2]
        scale = min(self._size[0] / height, self._size[1] / width)
        return resize(image, (max(1, round(height * scale)), max(1, round(width * scale))))

    def detect(self, images: list[tuple[Pixels, bool]]) -> list[Rows]:
        pictures = [as_rgb(*image) for image in images]
        step = self._batch or len(pictures)
        outputs = [row for at in range(0, len(pictures), step) for row in self._run(pictures[at : at + step])]
        found = []
        for picture, output in zip(pictures, outputs, strict=True):
            (top, left), (height, width) = self._margins(picture), picture.shape[:2]
            rows = self._read_boxes(output.astype(np.float32)) - np.array([left, top, left, top, 0, 0])
            found.append(rows / np.array([width, height, width, height, 1, 1]))
        return found

    def _read_input(self, side: int | None, trained: list[int]) -> None:
        inputs = self._session.get_inputs()
        shape = [size if isinstance(size, int) else None for size in inputs[0].shape]
        if len(inputs) != 1 or len(shape) != 4 or shape[1] not in (3, None):
            raise ValueError(f"it takes {[each.shape for each in inputs]}, not batch x 3 x height x width")
        if side and shape[2] and shape[2:] != [side, side]:
            raise ValueError(f"its size is fixed at {shape[3]} x {shape[2]}, so side cannot be {side}")
        self._name = inputs[0].name
        self._dtype = np.float16 if inputs[0].type == "tensor(float16)" else np.float32
        self._size = (shape[2] or side or trained[0], shape[3] or side or trained[1])
        # On a CPU, stacking gains nothing and only costs memory.
        self._batch = shape[0] or (None if "CUDAExecutionProvider" in self._session.get_providers() else 1)

    def _margins(self, picture: Pixels) -> tuple[int, int]:
        return (self._size[0] - picture.shape[0]) // 2, (self._size[1] - picture.shape[1]) // 2

    def _run(self, pictures: list[Pixels]) -> Any:
        canvas = np.full((self._batch or len(pictures), 3, *self._size), _PADDING, self._dtype)
        for planes, picture in zip(canvas, pictures, strict=False):
            (top, left), (height, width) = self._margins(picture), picture.shape[:2]
            planes[:, top : top + height, left : left + width] = picture.transpose(2, 0, 1)
        canvas /= 255
        return self._session.run(None, {self._name: canvas})[0][: len(pictures)]

    def _find_layout(self, shape: tuple[int, ...], end_to_end: bool) -> str:
        if len(shape) != 2:
            raise ValueError(f"it gives {list(shape)} for an image, not a table of boxes")
        classes = len(self.labels)
        cells = np.cumsum([(self._size[0] // step) * (self._size[1] // step) for step in (8, 16, 32, 64)])
        # With one or two classes the other layouts have six columns too, but a row for every grid cell.
        if shape[1] == 6 and (end_to_end or (shape[0] <= 1000 and shape[0] not in (*cells, *(3 * cells)))):
            return "finished"
        if shape[0] == 4 + classes or (not classes and 4 < shape[0] < shape[1]):
            return "columns"
        if shape[1] == 4 + classes or (not classes and shape[1] > 4 and shape[0] in cells):
            return "rows"
        if shape[1] == 5 + classes or (not classes and shape[1] > 5):
            return "objectness"
        raise ValueError(f"it gives {list(shape)} for an image, which does not fit {classes} classes")

    def _read_boxes(self, output: Any) -> Any:
        if self._layout == "finished":
            return output
        table = output.T if self._layout == "columns" else output
        by_class = table[:, 5:] * table[:, 4:5] if self._layout == "objectness" else table[:, 4:]
        scores = by_class.max(axis=1)
        best = np.flatnonzero(scores >= _LOWEST_SCORE)
        best = best[np.argsort(-scores[best], kind="stable")[:_MAX_CANDIDATES]]
        centres, halves = table[best, :2], table[best, 2:4] / 2
        rows = np.column_stack([centres - halves, centres + halves, scores[best], by_class[best].argmax(1)])
        return _without_repeats(rows)


def _without_repeats(rows: Any) -> Any:
    """Non-maximum suppression of rows sorted by score. It ignores class: one object gets one track."""
    kept: list[Any] = []
    while len(rows) and len(kept) < _MAX_BOXES:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        shared = (np.minimum(rows[:, 2:4], best[2:4]) - np.maximum(rows[:, :2], best[:2])).clip(0).prod(1)
        union = (rows[:, 2:4] - rows[:, :2]).prod(1) + (best[2:4] - best[:2]).prod() - shared
        rows = rows[shared <= _SAME_OBJECT_IOU * union]
    return np.array(kept).reshape(-1, 6)
