"""A frame's boxes on their way from the detector to the tracker, and from there to the result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamproc_tracking._boxes import FRACTIONS_BELOW
from streamproc_tracking._kernels import FLOAT, TABLE, VECTOR, kernel
from streamproc_tracking._stream.options import label_of
from streamproc_tracking._tracker import Tracks
from streamproc_tracking._types import Floats, Rows


def in_pixels(rows: Rows, size: tuple[int, int], min_score: float, max_boxes: int) -> Floats:
    """The best of a detector's rows, cut to the image."""
    kept = _in_pixels(np.asarray(rows, np.float64), *size, min_score)
    return kept if len(kept) <= max_boxes else kept[np.argsort(-kept[:, 4], kind="stable")[:max_boxes]]


@kernel(TABLE, FLOAT, FLOAT, FLOAT)
def _in_pixels(rows: Floats, width: float, height: float, min_score: float) -> Floats:
    kept, count = np.empty((len(rows), 6)), 0
    for box in range(len(rows)):
        wanted = rows[box, 4] >= min_score
        for column in range(6):
            value = rows[box, column]
            wanted &= np.isfinite(value)
            side = height if column % 2 else width
            kept[count, column] = min(max(value, 0), 1) * side if column < 4 else value
        count += wanted
    return kept[:count]


@kernel(TABLE, FLOAT)
def usable(rows: Rows, min_score: float) -> Floats:
    """A copy of the rows that have an area and a high enough score."""
    kept, count = np.empty((len(rows), 6)), 0
    for box in range(len(rows)):
        for column in range(6):
            kept[count, column] = rows[box, column]
        count += rows[box, 2] > rows[box, 0] and rows[box, 3] > rows[box, 1] and rows[box, 4] >= min_score
    return kept[:count]


def describe(tracks: Tracks, zoom: tuple[float, float], labels: Sequence[str]) -> list[dict[str, Any]]:
    """The tracks as a result has them. `zoom` is from the tracker's pixels to the picture's."""
    rows = _rounded(tracks.boxes, tracks.velocities, tracks.scores, *zoom, FRACTIONS_BELOW).tolist()
    return [
        {"id": id, "label": label_of(labels, kind), "score": row[6], "box": row[:4], "velocity": row[4:6]}
        for id, kind, row in zip(tracks.ids.tolist(), tracks.classes.tolist(), rows, strict=True)
    ]


@kernel(TABLE, TABLE, VECTOR, FLOAT, FLOAT, FLOAT)
def _rounded(
    boxes: Floats, velocities: Floats, scores: Floats, across: float, down: float, fractions_below: float
) -> Floats:
    rows, unit = np.empty((len(boxes), 7)), 1e6
    for track in range(len(boxes)):
        for column in range(6):
            value = boxes[track, column] if column < 4 else velocities[track, column - 4]
            rows[track, column] = value * (down if column % 2 else across)
            if column < 4 and rows[track, column] >= fractions_below:
                unit = 1e2
    for track in range(len(boxes)):
        for column in range(6):
            rows[track, column] = np.rint(rows[track, column] * unit) / unit
        rows[track, 6] = np.rint(scores[track] * 1e4) / 1e4
    return rows
