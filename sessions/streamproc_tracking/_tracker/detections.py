"""One frame's detections, and the geometry of boxes.

The tracker follows five coordinates of an object: the x of its centre, the y of its bottom edge, its width,
its height, and how hidden it is. Feet stay on the ground while heads bob, and of two objects that overlap,
the one behind stays behind. Arrays have a row for each coordinate and a column for each object. Nothing is
measured in pixels, so any unit will do.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._types import Floats

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
#: x1, y1, x2, y2.
Corners = list[float]

# What occlusion and a low score add to each coordinate's log variance. Raising them trusts such boxes less.
_LOG_VARIANCE = np.array([[0.7, 1.5]] * 5)
# The overlap from which a box is a duplicate. A rider overlaps a bicycle, so another class needs more.
_DUPLICATE, _DUPLICATE_OF_OTHER_CLASS = 0.6, 0.8

_FROM_CORNERS = np.array([[0.5, 0, 0.5, 0], [0, 0, 0, 1], [-1, 0, 1, 0], [0, -1, 0, 1], [0, 0, 0, 0]])
_TO_CORNERS = np.array([[1, 0, -0.5, 0, 0], [0, 1, 0, -1, 0], [1, 0, 0.5, 0, 0], [0, 1, 0, 0, 0]])


@dataclass(slots=True)
class Detections:
    coordinates: Floats
    #: The variance of each coordinate, relative to a usual detection's.
    variances: Floats
    corners: list[Corners]
    scores: list[float]
    classes: list[float]
    #: How little each score is trusted: 0 at the stream's usual score, and more below it.
    doubt: Floats
    #: A row of unit length for each, if the caller has them.
    appearance: Floats | None

    @classmethod
    def from_rows(cls, rows: Floats, doubt: list[float], appearance: Floats | None) -> "Detections":
        """`rows` are x1, y1, x2, y2, score, class."""
        boxes = rows[:, :4]
        corners, (scores, classes) = boxes.tolist(), rows.T[4:].tolist()
        coordinates, flaws = _FROM_CORNERS.dot(boxes.T), np.array([_hidden(corners), doubt])
        coordinates[4] = flaws[0]
        return cls(
            coordinates, np.exp(_LOG_VARIANCE.dot(flaws)), corners, scores, classes, flaws[1], appearance
        )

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


def _hidden(corners: list[Corners]) -> list[float]:
    """For each box, the largest fraction that one nearer box covers. A lower bottom edge is nearer."""
    fractions = []
    for left, top, right, bottom in corners:
        most = 0.0
        for x1, y1, x2, y2 in corners:
            if x1 < right and x2 > left and y2 > bottom > y1:
                # Conditional expressions, since calls of min and max would take most of the time.
                width = (x2 if x2 < right else right) - (x1 if x1 > left else left)
                covered = width * (bottom - (y1 if y1 > top else top))
                if covered > most:
                    most = covered
        fractions.append(most and most / ((right - left) * (bottom - top)))
    return fractions
