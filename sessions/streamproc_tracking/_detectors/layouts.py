"""The kinds of ONNX detector file: how each wants its picture, and how its table of boxes is read."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from streamproc_tracking._boxes import non_maximum_suppression
from streamproc_tracking._types import Rows

Size = tuple[int, int]

# This is lower than the default `min_score`, because a stream may ask for weaker boxes.
_LOWEST_SCORE = 0.01


@dataclass(frozen=True)
class OutputLayout:
    #: The picture keeps its shape in the input's centre or top left corner, or is stretched over all of it.
    placing: Literal["centre", "corner", "stretched"] = "centre"
    bgr: bool = False
    #: The input's value for white.
    white: int = 1
    #: Corners; a centre and a size; or an offset from the row's grid cell and the logarithm of a size.
    boxes: Literal["corners", "centres", "offsets"] = "centres"
    #: Boxes are in fractions of the input, not in its pixels.
    fractions: bool = False
    #: After the box come a score for each class; objectness and then those; or one score and its class.
    scores: Literal["classes", "objectness", "best"] = "classes"
    #: Boxes that overlap by more than this are one object. None if the model gives each object once.
    same_iou: float | None = 0.7
    #: The table has a column, not a row, for each box.
    transposed: bool = False
    #: The steps in pixels of the grids that the rows stand for, where that is known.
    strides: tuple[int, ...] = ()

    def read(self, output: Rows, size: Size, min_score: float = 0) -> Rows:
        """One image's output as N x 6 rows, in the pixels of an input of that height and width."""
        table, min_score = output.T if self.transposed else output, max(min_score, _LOWEST_SCORE)
        # Nearly all rows are background. They are dropped first, by an upper bound on their score.
        bound = table[:, 4:].max(axis=1) if self.scores == "classes" else table[:, 4]
        chosen = np.flatnonzero(bound >= min_score)
        table = table[chosen].astype(np.float32, copy=False)
        rows = table[:, :6].copy() if self.scores == "best" else self._with_best_class(table)
        if self.boxes == "offsets":
            cells = grid(size, self.strides)[chosen]
            rows[:, :2] = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
            rows[:, 2:4] = np.exp(np.minimum(rows[:, 2:4], 10)) * cells[:, 2:]
        if self.boxes != "corners":
            rows[:, :2] -= rows[:, 2:4] / 2
            rows[:, 2:4] += rows[:, :2]
        if self.fractions:
            rows[:, :4] *= size[::-1] * 2
        rows = rows[rows[:, 4] >= min_score]
        return non_maximum_suppression(rows, self.same_iou) if self.same_iou else rows

    def _with_best_class(self, table: Rows) -> Rows:
        by_class = table[:, 5:] if self.scores == "objectness" else table[:, 4:]
        classes = by_class.argmax(axis=1)
        rows = np.empty((len(table), 6), np.float32)
        rows[:, :4], rows[:, 4], rows[:, 5] = table[:, :4], by_class[np.arange(len(table)), classes], classes
        if self.scores == "objectness":
            rows[:, 4] *= table[:, 4]
        return rows


#: By the values of the `layout` setting.
LAYOUTS = {
    "yolox": OutputLayout("corner", bgr=True, white=255, boxes="offsets", scores="objectness", same_iou=0.45),
    "yolox-decoded": OutputLayout("corner", bgr=True, white=255, scores="objectness", same_iou=0.45),
    "yolov5": OutputLayout(scores="objectness"),
    "yolov8": OutputLayout(),
    "end-to-end": OutputLayout(boxes="corners", scores="best", same_iou=None),
    "rt-detr": OutputLayout("stretched", fractions=True, same_iou=None),
}


def count_cells(size: Size, strides: tuple[int, ...]) -> int:
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)


@lru_cache(64)
def grid(size: Size, strides: tuple[int, ...]) -> Rows:
    """Each cell's column, row and stride, in the order of a model's rows."""
    cells = [
        (x, y, stride)
        for stride in strides
        for y in range(math.ceil(size[0] / stride))
        for x in range(math.ceil(size[1] / stride))
    ]
    return np.array(cells, np.float32)
