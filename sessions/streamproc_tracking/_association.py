"""Which detection belongs to which track. Matrices have a row for each track, a column for each detection."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from streamproc_tracking import _kalman
from streamproc_tracking import _table as row
from streamproc_tracking._table import Floats, Indices, Mask

# The weight of each row of LOOKS. Height tells near from far and changes least with pose; width changes most.
# Of two objects that overlap, the one behind keeps scoring lower, so doubt tells them apart too.
_WEIGHTS = np.array([1.0, 1.0, 0.5, 3.0, 4.0]) / 16
# A track that could be anywhere must not outbid one that is known to be here.
_VAGUENESS = np.array(0.55)
_MAX_COST = 3.25
_ZERO = np.array(0.0)

_TOUCHING = 0.1  # the overlap at which the second stage looks
_SAME_OBJECT = 0.4  # the overlap at which it matches
_OTHER_CLASS = 0.4  # scales an overlap, so that a track's own class comes first
_NEAR = 0.2  # the overlap that a box of another class needs
_FAINT = 1.75  # the doubt at half the usual score


def overlaps(boxes: Floats, edges: Floats, found: Floats) -> Floats:
    """Intersection over union of `boxes`, whose EDGES are `edges`, with the detections."""
    shared_edges = np.minimum(edges[:, :, None], found[row.FOUND_EDGES, None])
    sides = np.maximum(shared_edges[:2] + shared_edges[2:], _ZERO)
    shared = sides[0] * sides[1]
    ratio: Floats = shared / ((boxes[2] * boxes[3])[:, None] + found[2] * found[3] - shared)
    return ratio


def match(table: Floats, found: Floats, overlap: Floats, in_view: Mask | None) -> tuple[Indices, Indices]:
    """The first stage: all tracks and detections, by motion, shape and score.

    Only tracks `in_view` may take a box of another class. It is None when there is only one class.
    """
    expected = _kalman.expect(table)
    errors = found[row.LOOKS, None] - table[row.LOOKS, :, None]
    errors /= table[row.LOOKS_SPREAD, :, None]
    errors *= errors
    # The logarithm, because real errors have long tails.
    cost = np.log1p(_WEIGHTS.dot(errors.reshape(len(_WEIGHTS), -1))).reshape(overlap.shape)
    cost -= overlap
    cost += found[row.DOUBT] + (_VAGUENESS * np.log(expected[0]))[:, None]
    cost = np.minimum(cost, _MAX_COST)
    if in_view is not None:
        other = table[row.CLASS, :, None] != found[row.FOUND_CLASS]
        barred = other & ~(in_view & _may_flicker(found, overlap, other))
        cost = np.where(barred, _MAX_COST, np.where(other, (cost + _MAX_COST) / 2, cost))
    return _assign(cost, _MAX_COST)


def rematch(
    table: Floats, found: Floats, overlap: Floats, in_view: Mask | None, taken: Indices, spare: list[int]
) -> tuple[Indices, Indices] | None:
    """The second stage: confident `spare` detections and the tracks not `taken`, by overlap alone.

    It holds on to an object that stops or turns more sharply than it ever has, so the overlap is with the
    predicted box or the last one seen, whichever is more.
    """
    near = overlap.take(spare, 1)
    near[taken] = 0.0
    if not np.count_nonzero(near > _TOUCHING):
        return None
    found = found.take(spare, 1)
    last = table[row.BOX] - table[row.RATE] * table[row.LOST]
    near = np.maximum(near, overlaps(last, row.TO_EDGES.dot(last), found))
    near[taken] = 0.0
    near *= near > _SAME_OBJECT
    if in_view is not None:
        near *= np.where(table[row.CLASS, :, None] == found[row.FOUND_CLASS], 1.0, _OTHER_CLASS * in_view)
    tracks, detections = _assign(-near, 0.0)
    return (tracks, np.array(spare).take(detections)) if len(tracks) else None


def _may_flicker(found: Floats, overlap: Floats, other: Mask) -> Mask:
    """Where a box of another class could be the track's own object, wrongly labelled.

    It must lie on the track, and the track must not be the best one for a good box of its own class.
    """
    own = np.where(other, 0.0, overlap)
    claims = (own > _NEAR) & (own == own.max(axis=0)) & (found[row.DOUBT] < _FAINT)
    allowed: Mask = (overlap > _NEAR) & ~claims.any(axis=1, keepdims=True)
    return allowed


def _assign(cost: Floats, limit: float) -> tuple[Indices, Indices]:
    tracks, detections = linear_sum_assignment(cost)
    real = (cost[tracks, detections] < limit).nonzero()[0]
    return (tracks, detections) if len(real) == len(tracks) else (tracks[real], detections[real])
