"""Telling the layout of an ONNX detector file, or why it cannot be read.

Shapes alone are ambiguous, and many files have no metadata. So the model is also shown a test picture.
It need find nothing there: the range of the numbers in its background rows says what they mean.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamproc_tracking._detectors.layouts import LAYOUTS, OutputLayout, Size, count_cells, grid
from streamproc_tracking._types import Pixels, Rows

#: Gives all the model's outputs for a picture.
Run = Callable[[Pixels], Sequence[Any]]

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_OTHER_TASKS = {
    "segment": "a segmentation model",
    "pose": "a pose model",
    "obb": "a model of oriented boxes",
    "classify": "a classification model",
}
_EXTRAS = "the key points of a pose model, the angles of oriented boxes or a segmentation model's masks"
# A coordinate this large is in pixels. Fractions, grid offsets and logarithms of sizes are all smaller.
_PIXELS_FROM = 16


def recognise(
    run: Run, size: Size, metadata: Mapping[str, str], classes: int, name: str
) -> tuple[OutputLayout, int]:
    """The file's layout and its number of classes, if the table tells it. Raises ValueError with the reason.

    `classes` is the number of names in the file, and `name` is the `layout` setting.
    """
    if (task := metadata.get("task", "detect")) != "detect":
        raise ValueError(f"it is {_OTHER_TASKS.get(task, f'a model for the task {task!r}')}")
    output = _only_table(run(draw_test_picture(size)), size)
    transposed = _is_transposed(output.shape, size, classes)
    table = _OutputTable(output.T if transposed else output, size, classes)
    layout = LAYOUTS[_guess(table, transposed, metadata) if name == "auto" else name]
    layout = replace(layout, transposed=transposed, strides=table.strides)
    if layout.placing == "stretched" and table.ends_with_class:
        layout = replace(layout, scores="best")
    if layout.boxes == "centres" and table.fractions_on_grid:
        layout = replace(layout, fractions=True)
    return layout, _count_classes(table, layout, name)


def draw_test_picture(size: Size) -> Pixels:
    """Blocks of random colours, the same every time."""
    blocks = np.random.default_rng(0).integers(0, 256, (size[0] // 24 + 1, size[1] // 24 + 1, 3), np.uint8)
    return blocks.repeat(24, axis=0).repeat(24, axis=1)[: size[0], : size[1]]


class _OutputTable:
    """The output for the test picture, with a row for each box, and what can be seen in it."""

    def __init__(self, rows: Rows, size: Size, classes: int) -> None:
        self.rows, self.classes, self.columns = rows, classes, rows.shape[1]
        self.strides, self.anchors = _find_grid(len(rows), size)
        boxes = rows[rows[:, :4].any(axis=1), :4]  # Rows of zeros are padding.
        self.empty = not len(boxes)
        reach = abs(boxes).max(initial=0)
        self.pixels, self.fractions = reach >= _PIXELS_FROM, 0 < reach <= 2
        self.corners = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).sum() >= 0.9 * len(boxes)
        self.ends_with_class = self.columns == 6 and not (rows[:, 5] % 1).any()
        self.fractions_on_grid = False
        if self.fractions and self.strides:
            cells = grid(size, self.strides)
            # The centres of a grid's boxes spread evenly over the picture, as its cells do.
            places = np.percentile((cells[:, :2] + 0.5) * cells[:, 2:] / size[::-1], [10, 50, 90], axis=0)
            self.fractions_on_grid = (
                abs(np.percentile(rows[:, :2], [10, 50, 90], axis=0) - places).max() < 0.1
            )

    def __str__(self) -> str:
        return f"{len(self.rows)} boxes of {self.columns} numbers"


def _only_table(outputs: Sequence[Any], size: Size) -> Rows:
    shapes = [np.shape(output) for output in outputs]
    gives = " and ".join(" x ".join(map(str, shape)) for shape in shapes)
    if any(len(shape) == 4 and shape[2:] == (size[0] // 4, size[1] // 4) for shape in shapes[1:]):
        raise ValueError(f"it is a segmentation model: it gives {gives}")
    if len(shapes[0]) == 2 and shapes[0][1] == 7:
        raise ValueError(f"it gives {gives}, as YOLOv7 does with NMS inside; export it with --grid alone")
    if len(shapes[0]) == 2:
        raise ValueError(
            f"it gives {gives}, like a classification model, and no table of boxes for each image"
        )
    if any(len(shape) == 3 and shape[2] == 4 for shape in shapes):
        raise ValueError(f"it gives its boxes apart from their scores ({gives}); run it in find_objects")
    if len(shapes[0]) != 3:
        raise ValueError(f"it gives {gives}, not one table of boxes for each image")
    return np.asarray(outputs[0][0], np.float32)


def _find_grid(rows: int, size: Size) -> tuple[tuple[int, ...], int]:
    """The strides, and the boxes for each cell, that make that many rows."""
    grids = ((strides, anchors) for strides in _STRIDES for anchors in (1, 3))
    return next((each for each in grids if count_cells(size, each[0]) * each[1] == rows), ((), 0))


def _is_transposed(shape: tuple[int, ...], size: Size, classes: int) -> bool:
    on_grid = [bool(_find_grid(count, size)[1]) for count in shape]
    if shape[1] == 6 or (classes and shape[1] in (4 + classes, 5 + classes) and shape[0] != 4 + classes):
        return False
    return on_grid[1] if on_grid[0] != on_grid[1] else shape[0] < shape[1]


def _guess(table: _OutputTable, transposed: bool, metadata: Mapping[str, str]) -> str:
    if table.ends_with_class and not table.fractions and (table.corners or metadata.get("end2end") == "True"):
        return "end-to-end"
    # Ultralytics names the classes. Other models with such rows may want their pixels normalised.
    if table.fractions and table.classes and not transposed and not table.strides:
        about = (metadata.get("head", "") + metadata.get("description", "")).lower()
        if "rtdetr" in about or "rt-detr" in about or not table.corners:
            return "rt-detr"
    elif table.pixels or table.fractions_on_grid or table.empty:
        if transposed and not table.classes and _scores_on_background(table):
            raise ValueError(
                f"its layout is unclear ({table}): some scores are high everywhere, like the angles of "
                "oriented boxes or classes behind an objectness; for a plain detector, set layout to yolov5 "
                "or yolov8"
            )
        objectness = False if transposed else _has_objectness(table)
        if objectness:
            # Of the models with one box for each cell, YOLOv6 fills in an objectness of 1.
            yolox = table.anchors == 1 and not table.classes and not (table.rows[:, 4] == 1).all()
            return "yolox-decoded" if yolox else "yolov5"
        if objectness is not None:
            return "yolov8"
    elif table.anchors == 1 and not transposed:
        return "yolox"
    raise ValueError(f"its layout is unclear ({table}); set layout to one of {', '.join(LAYOUTS)}")


def _has_objectness(table: _OutputTable) -> bool | None:
    """Whether the fifth number is objectness, or the first class's score. None if there is no telling."""
    if table.classes or table.columns <= 5:
        return table.columns == 5 + table.classes > 5
    if not table.strides:
        return None
    if table.anchors == 3 or table.columns == 5 + 80 or (table.rows[:, 4] == 1).all():
        return True
    # A model with objectness never trains its class scores on background, so they stay far from 0 there.
    if _scores_on_background(table):
        return True
    return False if np.median(table.rows[:, 4:].max(axis=1)) < 0.005 else None


def _scores_on_background(table: _OutputTable) -> bool:
    """Whether the fifth number is near 0 in most rows, as a score must be, while a later one is not."""
    if table.columns <= 5:
        return False
    return bool(np.median(table.rows[:, 4]) < 0.01 and np.median(table.rows[:, 5:].max(axis=1)) >= 0.05)


def _count_classes(table: _OutputTable, layout: OutputLayout, name: str) -> int:
    """The number of classes. Raises ValueError if the table does not fit the layout, guessed or set."""
    classes: int = table.columns - (5 if layout.scores == "objectness" else 4)
    scores = table.rows[:, 4:5] if layout.scores == "best" else table.rows[:, 4:]
    if layout.scores == "best":
        classes = table.classes
    elif table.classes and table.classes != classes:
        raise ValueError(
            f"it gives {table}, which does not fit {table.classes} classes"
            + (f": the rest may be {_EXTRAS}" if classes > table.classes else "")
        )
    if not ((scores >= -1e-3) & (scores <= 1.001)).all():
        raise ValueError(
            f"it gives {table}, and not all after the box are scores from 0 to 1: "
            f"they may be logits, or {_EXTRAS}"
        )
    if layout.scores == "best" and not table.ends_with_class:
        misfit = "its rows are not a box, a score and a class"
    elif layout.scores != "best" and classes < 1:
        misfit = "it has no scores for classes"
    elif layout.boxes == "offsets":
        if table.anchors == 1 and not table.pixels and not table.fractions_on_grid:
            return classes
        misfit = "its boxes are not offsets on a grid"
    elif not table.empty and not (table.fractions if layout.fractions else table.pixels):
        misfit = f"its boxes are not in {'fractions of the picture' if layout.fractions else 'pixels'}"
    elif layout.boxes == "centres" and table.corners and table.rows[:, :4].all() and len(table.rows) > 50:
        misfit = "its boxes are corners, not centres and sizes"
    else:
        return classes
    raise ValueError(f"it gives {table}, but {misfit}{'' if name == 'auto' else f' as layout={name} needs'}")
