"""Which detection belongs to which track. Matrices have a row for each track, a column for each detection."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from streamproc_tracking._kernels import TABLE, VECTOR, inner, kernel, reads, writes
from streamproc_tracking._tracker.colours import Appearances
from streamproc_tracking._tracker.detections import Detections, overlap, to_corners
from streamproc_tracking._tracker.kalman import KalmanFilters
from streamproc_tracking._tracker.tracklet import Tracklet
from streamproc_tracking._types import Floats, Indices

#: The index of each matched track's detection, by the track's index.
Pairs = dict[int, int]

# The weight of each coordinate's squared error. The bottom edge and the height tell near from far, and change
# least with pose. The width changes most.
_WEIGHTS = np.array([0.155, 0.33, 0.05, 0.23, 1.0])
_ERROR_FLOOR = 0.05  # in box sizes: the least error that is expected of any track
# This penalises a track whose position is uncertain, so that it does not take a well-placed track's box.
_VAGUENESS_WEIGHT = 0.55
# What a match is worth before its costs. Raising it bridges more gaps, and swaps more IDs.
_WORTH = 1.02
# An appearance adds its weight times its cosine distance, less the neutral distance.
_APPEARANCE_WEIGHT, _NEUTRAL_DISTANCE = 8.0, 0.1
_NO_APPEARANCES = np.empty((0, 0), np.float32)

_SAME_OBJECT = 0.4  # the overlap at which the later stages match
# The last stage is for tracks seen this recently, and for boxes that show this share of the object's height.
_TOPS_SECONDS, _LEAST_SHOWN, _MOST_SHOWN = 0.55, 0.25, 0.7
_TOUCHING = 0.1  # the overlap with a tracked neighbour that rules such a box out
_NEAR = 0.2  # the overlap that a box of another class needs
_FAINT = 2.0  # the doubt at about half the usual score


def match(tracks: list[Tracklet], filters: KalmanFilters, found: Detections) -> Pairs:
    """The first stage: all tracks and detections, by motion, shape and score."""
    usual = seen = _NO_APPEARANCES
    if found.appearance is not None:
        seen, known = found.appearance, [each.appearance for each in tracks]
        usual = np.concatenate([seen[0] * np.nan if each is None else each for each in known])
        usual = usual.reshape(len(tracks), -1)
    cost = _costs(
        filters.mean, filters.expected_error, filters.size, usual, found.coordinates, found.doubt, seen
    )
    kinds = [track.kind for track in tracks]
    if len({*kinds, *found.classes}) > 1:
        classes = np.array([kinds, [track.worth_of_other_class for track in tracks]], np.float64)
        _apply_classes(cost, filters.mean, classes, found.rows, found.doubt)
    return _assign(cost)


def rematch(
    tracks: list[Tracklet], filters: KalmanFilters, found: Detections, pairs: Pairs, spare: list[int]
) -> Pairs:
    """The second stage: confident `spare` detections and the tracks not in `pairs`, by overlap alone.

    It holds on to an object that stops or turns more sharply than it ever has, so the overlap is with the
    predicted box or the last one seen, whichever is more.
    """
    cost = None
    for index, (track, predicted) in enumerate(zip(tracks, to_corners(filters.mean).tolist(), strict=True)):
        if index in pairs:
            continue
        left, right = min(predicted[0], track.corners[0]), max(predicted[2], track.corners[2])
        for detection in spare:
            corners = found.corners[detection]
            if corners[0] > right or corners[2] < left:
                continue
            most = max(overlap(predicted, corners), overlap(track.corners, corners))
            worth = 1.0 if track.kind == found.classes[detection] else track.worth_of_other_class
            if most > _SAME_OBJECT and worth:
                if cost is None:
                    cost = np.zeros((len(tracks), len(found.corners)))
                cost[index, detection] = -most * worth
    return {} if cost is None else _assign(cost)


def match_tops(tracks: list[Tracklet], filters: KalmanFilters, found: Detections, pairs: Pairs) -> Pairs:
    """The last stage: boxes that share a track's top and sides, but end far above or below it.

    It holds on to somebody whose legs an obstacle hides, or has just stopped hiding.
    """
    cost, spare = None, found.spare(pairs.values(), -np.inf)
    for index, (left, top, right, bottom) in enumerate(to_corners(filters.mean).tolist()):
        track = tracks[index]
        if index in pairs or not track.id or (track.lost > _TOPS_SECONDS and track.misses > 1):
            continue
        for detection in spare:
            x1, y1, x2, y2 = found.corners[detection]
            if x1 > right or x2 < left or track.kind != found.classes[detection]:
                continue
            low, whole = min(bottom, y2), max(bottom, y2) - top
            if not _LEAST_SHOWN * whole < low - top < _MOST_SHOWN * whole:
                continue
            shared = overlap([left, top, right, low], [x1, y1, x2, low])
            if (
                shared > _SAME_OBJECT
                and found.doubt[detection] < _FAINT
                and _is_alone(found, detection, pairs)
            ):
                if cost is None:
                    cost = np.zeros((len(tracks), len(found.corners)))
                cost[index, detection] = -shared
    return {} if cost is None else _assign(cost)


def _is_alone(found: Detections, detection: int, pairs: Pairs) -> bool:
    """In a crowd, a short box may as well be part of a neighbour."""
    box = found.corners[detection]
    return all(overlap(box, found.corners[other]) < _TOUCHING for other in pairs.values())


@kernel(TABLE, TABLE, TABLE, reads("float32", 2, "C"), TABLE, VECTOR, reads("float32", 2, "C"))
def _costs(
    mean: Floats,
    expected_error: Floats,
    size: Floats,
    usual: Appearances,
    coordinates: Floats,
    doubt: Floats,
    seen: Appearances,
) -> Floats:
    """The cost of each match, less its worth. It is 0 where no match is better.

    `usual` has the tracks' appearances, with NaN for one that has none, and `seen` the detections'.
    """
    costs, scale = np.zeros((mean.shape[1], len(doubt))), np.empty(len(_WEIGHTS))
    least_doubt = doubt.min()
    for track in range(len(costs)):
        for axis in range(len(_WEIGHTS)):
            scale[axis] = 1 / ((expected_error[axis, track] + _ERROR_FLOOR) * size[axis, track])
        base = _VAGUENESS_WEIGHT * np.log(expected_error[0, track]) - _WORTH
        has_colours = len(usual) > 0 and not np.isnan(usual[track, 0])
        # Nothing could make up for a greater distance, which rules out most pairs after one coordinate.
        furthest = np.exp(has_colours * _APPEARANCE_WEIGHT * _NEUTRAL_DISTANCE - base - least_doubt)
        for detection in range(len(doubt)):
            distance = 0.0
            for axis in range(len(_WEIGHTS)):
                error = (coordinates[axis, detection] - mean[axis, track]) * scale[axis]
                distance += _WEIGHTS[axis] * error * error
                if not distance < furthest:
                    break
            else:
                cost = np.log1p(distance) + doubt[detection] + base  # Real errors have long tails.
                if has_colours:
                    cosine = 0.0
                    for index in range(min(usual.shape[1], seen.shape[1])):
                        cosine += usual[track, index] * seen[detection, index]
                    cost += _APPEARANCE_WEIGHT * (1 - cosine - _NEUTRAL_DISTANCE)
                costs[track, detection] = cost if cost < 0 else 0.0
    return costs


@inner
def _lies_on(row: Floats, mean: Floats) -> bool:
    """Whether a detection overlaps a track's predicted box."""
    across = min(row[2], mean[0] + mean[2] / 2) - max(row[0], mean[0] - mean[2] / 2)
    shared = max(across, 0) * max(min(row[3], mean[1]) - max(row[1], mean[1] - mean[3]), 0)
    return bool(shared > _NEAR * ((row[2] - row[0]) * (row[3] - row[1]) + mean[2] * mean[3] - shared))


@kernel(writes("float64", 2), TABLE, TABLE, TABLE, VECTOR)
def _apply_classes(cost: Floats, mean: Floats, classes: Floats, rows: Floats, doubt: Floats) -> None:
    """Rule out most matches between classes. `classes` has each track's own, and its worth of another.

    A box of another class may be the track's own object, wrongly labelled. Such a match stays if the box
    overlaps the track, the track is in view, and the track has no good box of its own class.
    """
    best = np.zeros(len(rows))
    for track in range(len(cost)):
        for box in range(len(rows)):
            if classes[0, track] == rows[box, 5]:
                best[box] = min(best[box], cost[track, box])
    for track in range(len(cost)):
        kind, worth = classes[0, track], classes[1, track]
        for box in range(len(rows)):
            is_good = cost[track, box] == best[box] < 0 and kind == rows[box, 5] and doubt[box] < _FAINT
            if is_good and _lies_on(rows[box], mean[:, track]):
                worth = 0.0
        for box in range(len(rows)):
            if cost[track, box] < 0 and kind != rows[box, 5]:
                cost[track, box] *= worth if _lies_on(rows[box], mean[:, track]) else 0.0


@kernel(reads("float64", 2, "C"))
def _cheapest(cost: Floats) -> Indices:
    """Each track's cheapest detection, or -1 if it has none."""
    columns = np.empty(len(cost), np.intp)
    for row in range(len(cost)):
        least, columns[row] = 0.0, -1
        for column in range(cost.shape[1]):
            if cost[row, column] < least:
                least, columns[row] = cost[row, column], column
    return columns


def _assign(cost: Floats) -> Pairs:
    pairs = {row: column for row, column in enumerate(_cheapest(cost).tolist()) if column >= 0}
    if len({*pairs.values()}) == len(pairs):  # No two tracks want the same box, so nothing is cheaper.
        return pairs
    rows, columns = linear_sum_assignment(cost)
    chosen = zip(rows.tolist(), columns.tolist(), strict=True)
    return {row: column for row, column in chosen if cost.item(row, column) < 0}
