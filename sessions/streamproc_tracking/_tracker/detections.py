"""One frame's detections, and the geometry of boxes.

The tracker follows five coordinates of an object: the x of its centre, the y of its bottom edge, its width,
its height, and how hidden it is. Feet stay on the ground while heads bob, and of two objects that overlap,
the one behind stays behind. Arrays have a row for each coordinate and a column for each object. Nothing is
measured in pixels, so any unit will do.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from streamproc_tracking._kernels import TABLE, VECTOR, kernel
from streamproc_tracking._tracker.colours import Appearances
from streamproc_tracking._types import Floats

#: x1, y1, x2, y2.
Corners = list[float]

# What occlusion and a low score add to each coordinate's log variance. Raising them trusts such boxes less.
_WHEN_HIDDEN, _WHEN_DOUBTED = 0.7, 1.5
# The overlap from which a box is a duplicate. A rider overlaps a bicycle, so another class needs more.
_DUPLICATE, _DUPLICATE_OF_OTHER_CLASS = 0.6, 0.8

_TO_CORNERS = np.array([[1, 0, -0.5, 0, 0], [0, 1, 0, -1, 0], [1, 0, 0.5, 0, 0], [0, 1, 0, 0, 0]])


@dataclass(slots=True)
class Detections:
    #: N x 6, and the same as lists below.
    rows: Floats
    coordinates: Floats
    #: The variance of each one's coordinates, relative to a usual detection's.
    variances: Floats
    corners: list[Corners]
    scores: list[float]
    classes: list[float]
    #: How little each score is trusted: 0 at the stream's usual score, and more below it.
    doubt: Floats
    #: A row of unit length for each, if the caller has them.
    appearance: Appearances | None

    @classmethod
    def from_rows(cls, rows: Floats, doubt: Floats, appearance: Appearances | None) -> "Detections":
        """`rows` are x1, y1, x2, y2, score, class."""
        corners, (scores, classes) = rows[:, :4].tolist(), rows.T[4:].tolist()
        return cls(rows, *_measure(rows, doubt), corners, scores, classes, doubt, appearance)

    def spare(self, taken: Collection[int], min_score: float) -> list[int]:
        """The detections that are not `taken`, and score at least `min_score`."""
        if len(taken) == len(self.scores):
            return []
        taken = set(taken)
        return [index for index, score in enumerate(self.scores) if score >= min_score and index not in taken]


def to_corners(coordinates: Floats) -> Floats:
    """A row of x1, y1, x2, y2 for each object."""
    corners: Floats = _TO_CORNERS.dot(coordinates).T
    return corners


def distinct(found: Detections, spare: list[int], taken: list[int]) -> dict[int, float]:
    """The `spare` detections that duplicate no `taken` or better one, each with its largest such overlap.

    They are sorted by score and position, so that IDs do not depend on the detector's order.
    """
    corners, classes = found.corners, found.classes
    kept: dict[int, float] = {}
    for index in sorted(spare, key=lambda each: (-found.scores[each], corners[each], classes[each])):
        most = 0.0
        for other in (*taken, *kept):
            if shared := overlap(corners[index], corners[other]):
                if shared > (_DUPLICATE if classes[other] == classes[index] else _DUPLICATE_OF_OTHER_CLASS):
                    break
                most = max(most, shared)
        else:
            kept[index] = most
    return kept


def overlap(a: Corners, b: Corners) -> float:
    """Intersection over union."""
    if a[0] >= b[2] or b[0] >= a[2] or a[1] >= b[3] or b[1] >= a[3]:
        return 0.0
    shared = (min(a[2], b[2]) - max(a[0], b[0])) * (min(a[3], b[3]) - max(a[1], b[1]))
    return shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@kernel(TABLE, VECTOR)
def _measure(rows: Floats, doubt: Floats) -> tuple[Floats, Floats]:
    """The boxes' coordinates and variances."""
    coordinates, variances = np.empty((5, len(rows))), np.empty(len(rows))
    for box in range(len(rows)):
        left, top, right, bottom = rows[box, 0], rows[box, 1], rows[box, 2], rows[box, 3]
        # Hidden is the largest fraction that one nearer box covers. A lower bottom edge is nearer.
        most = 0.0
        for other in range(len(rows)):
            x1, y1, x2, y2 = rows[other, 0], rows[other, 1], rows[other, 2], rows[other, 3]
            if y2 > bottom > y1 and x1 < right and x2 > left:
                most = max(most, (min(x2, right) - max(x1, left)) * (bottom - max(y1, top)))
        hidden = most / ((right - left) * (bottom - top)) if most else 0.0
        coordinates[0, box], coordinates[1, box] = (left + right) / 2, bottom
        coordinates[2, box], coordinates[3, box], coordinates[4, box] = right - left, bottom - top, hidden
        variances[box] = np.exp(_WHEN_HIDDEN * hidden + _WHEN_DOUBTED * doubt[box])
    return coordinates, variances
