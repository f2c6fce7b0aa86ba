"""Non-maximum suppression."""

import numpy as np

from streamproc_tracking._boxes import overlaps
from streamproc_tracking._types import Rows

_MAX_CANDIDATES, _MAX_BOXES = 3000, 300


def without_repeats(rows: Rows, same_iou: float) -> Rows:
    """The best of each group of overlapping rows, best first. Class is ignored: one object, one box."""
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    kept = rows[:0]
    # In pieces, because comparing all pairs at once grows with the square of their number.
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
