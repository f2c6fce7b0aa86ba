"""Geometry of whole tables of boxes."""

import numpy as np

from streamproc_tracking._types import Rows

#: Coordinates from 0 to 1 may overshoot, but not as far as this.
FRACTIONS_BELOW = 2
_MAX_CANDIDATES, _MAX_BOXES = 3000, 300


def are_fractions(boxes: Rows) -> bool:
    """Whether the boxes are fractions of the picture. Read as pixels, they would all lie in the first two."""
    if not len(boxes) or boxes.item(0, 2) >= FRACTIONS_BELOW:  # The usual case, and quick to see.
        return False
    sizes = boxes[:, 2:4] - boxes[:, :2]
    return bool(((sizes > 0) & (sizes < 0.99)).all(axis=1).any() and boxes[:, :4].max() < FRACTIONS_BELOW)


def overlaps(these: Rows, those: Rows) -> Rows:
    """Intersection over union, with a row for each of `these` and a column for each of `those`."""
    a, b = these.T[:4, :, None], np.ascontiguousarray(those.T[:4])
    across = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0])
    down = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1])
    shared = np.maximum(across, 0) * np.maximum(down, 0)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return np.asarray(shared / np.maximum(areas - shared, 1e-30))


def non_maximum_suppression(rows: Rows, same_iou: float) -> Rows:
    """The best of each group of overlapping rows, best first. Class is ignored: one object, one box."""
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    kept = rows[:0]
    # In pieces, because the cost of comparing all pairs at once grows with the square of the rows.
    for start in range(0, min(len(rows), _MAX_CANDIDATES), 128):
        piece = rows[start : start + 128]
        if start:
            piece = piece[~(overlaps(piece, kept) > same_iou).any(axis=1)]
        same, beaten, best = overlaps(piece, piece) > same_iou, np.zeros(len(piece), bool), []
        for index in range(len(piece)):
            if not beaten[index]:
                best.append(index)
                beaten |= same[index]
        kept = np.concatenate([kept, piece[best]])
    return kept[:_MAX_BOXES]
