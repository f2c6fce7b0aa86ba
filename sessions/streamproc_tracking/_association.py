"""Which detection belongs to which track."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from streamproc_tracking import _kalman
from streamproc_tracking._table import BOX, CLASS, EDGES, FOUND_CLASS, FOUND_QUALITY, QUALITY, Floats, Indices

# The merit of a pair is a weighted sum, and a pair with none is not matched.
_BASE = -1.16
_OVERLAP = 0.5
_DISTANCE = 0.4
_VAGUENESS = 0.22  # a track that could be anywhere must not outbid one that is known to be here
_QUALITY = 1.4
_QUALITY_CHANGE = 0.4  # of two objects that overlap, the one behind keeps scoring lower
_MIN_QUALITY = 0.35  # so that a faint box exactly on its track always keeps it going
# Height tells near from far and changes least with pose, width most. The divisor makes the tail heavy.
_AXES = np.array([1.0, 1.0, 0.5, 3.0]) / 16

_SAME_OBJECT = 0.4  # the overlap at which a box is taken for a track's object, whatever else differs
_OTHER_CLASS = 0.5  # scales the merit of a pair whose classes differ

TO_EDGES = np.array([[-1, 0, 0.5, 0], [0, -1, 0, 0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])


def overlaps(boxes: Floats, found: Floats) -> Floats:
    """Intersection over union, with a row for each of `boxes` and a column for each detection."""
    edges = np.minimum(TO_EDGES.dot(boxes[BOX])[:, :, None], found[EDGES, None])
    sides = np.maximum(edges[:2] + edges[2:], 0.0)
    shared = sides[0] * sides[1]
    ratio: Floats = shared / ((boxes[2] * boxes[3])[:, None] + found[2] * found[3] - shared)
    return ratio


def match(table: Floats, found: Floats, overlap: Floats, mixed: bool) -> tuple[Indices, Indices]:
    """The first stage: all tracks and detections, by motion, shape and score. `mixed`: classes differ."""
    expected = _kalman.expected_error(table)
    errors = found[BOX, None] - table[BOX, :, None]
    errors /= (expected * _kalman.sizes(table))[:, :, None]
    errors *= errors
    distance = _AXES.dot(errors.reshape(4, -1)).reshape(overlap.shape)

    quality = np.maximum(found[FOUND_QUALITY], _MIN_QUALITY)
    merit = _OVERLAP * overlap - _DISTANCE * np.log1p(distance)
    merit -= _QUALITY_CHANGE * np.abs(quality - table[QUALITY, :, None])
    merit += _QUALITY * quality + (_BASE - _VAGUENESS * np.log(expected[0]))[:, None]
    if mixed:
        other, barred = _class_rule(table, found, overlap)
        merit[other] *= _OTHER_CLASS
        merit[barred] = 0.0
    return _assign(np.maximum(merit, 0.0))


def rematch(
    table: Floats, found: Floats, overlap: Floats, mixed: bool, taken: Indices, spare: list[int]
) -> tuple[Indices, Indices]:
    """The second stage: confident `spare` detections and the tracks not `taken`, by overlap alone.

    It holds on to an object that stops or turns more sharply than it ever has.
    """
    merit = overlap.take(spare, 1)
    merit[taken] = 0.0
    merit[merit < _SAME_OBJECT] = 0.0
    if mixed:
        merit[_class_rule(table, found, overlap)[1].take(spare, 1)] = 0.0
    tracks, detections = _assign(merit)
    return tracks, np.array(spare).take(detections)


def _class_rule(table: Floats, found: Floats, overlap: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The pairs whose classes differ, and those among them that cannot be one object with a flickering label.

    It can be one if the box lies on the track, and no good box of the track's own class does.
    """
    other = table[CLASS, :, None] != found[FOUND_CLASS]
    near = overlap > _SAME_OBJECT / 2
    has_own = (near & ~other & (found[FOUND_QUALITY] > 0.5)).any(axis=1, keepdims=True)
    return other, other & (has_own | ~near)


def _assign(merit: NDArray[Any]) -> tuple[Indices, Indices]:
    tracks, detections = linear_sum_assignment(merit, maximize=True)
    real = merit[tracks, detections].nonzero()
    return tracks[real], detections[real]
