"""Which detection belongs to which track. Matrices have a row for each track, a column for each detection."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from streamproc_tracking import _kalman
from streamproc_tracking import _table as row
from streamproc_tracking._table import Floats, Indices

# The weight of each row of LOOKS. Height tells near from far and changes least with pose; width changes most.
# Of two objects that overlap, the one behind keeps scoring lower, so doubt tells them apart too.
_WEIGHTS = np.array([1.0, 1.0, 0.5, 3.0, 8.0]) / 16
# A track that could be anywhere must not outbid one that is known to be here.
_VAGUENESS = np.array(0.55)
_MAX_COST = 3.25
_ZERO = np.array(0.0)

_SAME_OBJECT = 0.4  # the overlap at which the second stage matches
_NEAR = 0.2  # the overlap that a box of another class needs
_FAINT = 1.75  # the doubt at half the usual score


def overlaps(boxes: Floats, edges: Floats, found: Floats) -> Floats:
    """Intersection over union of `boxes`, whose EDGES are `edges`, with the detections."""
    shared_edges = np.minimum(edges[:, :, None], found[row.FOUND_EDGES, None])
    sides = np.maximum(shared_edges[:2] + shared_edges[2:], _ZERO)
    shared = sides[0] * sides[1]
    ratio: Floats = shared / ((boxes[2] * boxes[3])[:, None] + found[2] * found[3] - shared)
    return ratio


def match(table: Floats, found: Floats, overlap: Floats, mixed: bool) -> tuple[Indices, Indices]:
    """The first stage: all tracks and detections, by motion, shape and score. `mixed`: classes differ."""
    expected = _kalman.expect(table)
    errors = found[row.LOOKS, None] - table[row.LOOKS, :, None]
    errors /= table[row.LOOKS_SPREAD, :, None]
    errors *= errors
    # The logarithm, because real errors have long tails.
    cost = np.log1p(_WEIGHTS.dot(errors.reshape(len(_WEIGHTS), -1))).reshape(overlap.shape)
    cost -= overlap
    cost += found[row.DOUBT] + (_VAGUENESS * np.log(expected[0]))[:, None]
    cost = np.minimum(cost, _MAX_COST)
    if mixed:
        other, barred = _class_rule(table, found, overlap)
        cost = np.where(barred, _MAX_COST, np.where(other, (cost + _MAX_COST) / 2, cost))
    return _assign(cost, _MAX_COST)


def rematch(
    table: Floats, found: Floats, overlap: Floats, mixed: bool, taken: Indices, spare: list[int]
) -> tuple[Indices, Indices] | None:
    """The second stage: confident `spare` detections and the tracks not `taken`, by overlap alone.

    It holds on to an object that stops or turns more sharply than it ever has.
    """
    near = overlap.take(spare, 1)
    near[taken] = 0.0
    if not np.count_nonzero(near > _SAME_OBJECT):
        return None
    if mixed:
        near[_class_rule(table, found, overlap)[1].take(spare, 1)] = 0.0
    tracks, detections = _assign(-np.maximum(near, _SAME_OBJECT), -_SAME_OBJECT)
    return tracks, np.array(spare).take(detections)


def _class_rule(table: Floats, found: Floats, overlap: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The pairs whose classes differ, and those among them that cannot be one object with a flickering label.

    It can be one if the box lies on the track, and no good box of the track's own class does.
    """
    other = table[row.CLASS, :, None] != found[row.FOUND_CLASS]
    near = overlap > _NEAR
    has_own = (near & ~other & (found[row.DOUBT] < _FAINT)).any(axis=1, keepdims=True)
    return other, other & (has_own | ~near)


def _assign(cost: Floats, limit: float) -> tuple[Indices, Indices]:
    tracks, detections = linear_sum_assignment(cost)
    real = (cost[tracks, detections] < limit).nonzero()[0]
    return (tracks, detections) if len(real) == len(tracks) else (tracks[real], detections[real])
