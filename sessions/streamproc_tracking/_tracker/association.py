"""Which detection belongs to which track. Matrices have a row for each track, a column for each detection."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from streamproc_tracking._tracker.detections import Detections, Mask, overlap, to_corners
from streamproc_tracking._tracker.kalman import KalmanFilters
from streamproc_tracking._tracker.tracklet import Tracklet
from streamproc_tracking._types import Floats

#: The index of each matched track's detection, by the track's index.
Pairs = dict[int, int]

# The weight of each coordinate's squared error. The bottom edge and the height tell near from far, and change
# least with pose. The width changes most.
_WEIGHTS = np.array([0.155, 0.33, 0.05, 0.23, 1.0])
_ERROR_FLOOR = np.array(0.05)  # in box sizes: the least error that is expected of any track
# This penalises a track whose position is uncertain, so that it does not take a well-placed track's box.
_VAGUENESS_WEIGHT = np.array(0.55)
# What a match is worth before its costs. Raising it bridges more gaps, and swaps more IDs.
_WORTH = np.array(1.02)
# An appearance adds its weight times its cosine distance, less the neutral distance.
_APPEARANCE_WEIGHT, _NEUTRAL_DISTANCE = 8.0, 0.1
_ZERO = np.array(0.0)

_SAME_OBJECT = 0.4  # the overlap at which the later stages match
# The last stage is for tracks seen this recently, and for boxes that show this share of the object's height.
_TOPS_SECONDS, _LEAST_SHOWN, _MOST_SHOWN = 0.55, 0.25, 0.7
_TOUCHING = 0.1  # the overlap with a tracked neighbour that rules such a box out
_NEAR = 0.2  # the overlap that a box of another class needs
_FAINT = 2.0  # the doubt at about half the usual score


def match(tracks: list[Tracklet], filters: KalmanFilters, found: Detections) -> Pairs:
    """The first stage: all tracks and detections, by motion, shape and score."""
    cost = _costs(tracks, filters, found)
    if _has_several_classes(tracks, found.classes):
        cost = _with_classes(cost, tracks, filters, found)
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


def _costs(tracks: list[Tracklet], filters: KalmanFilters, found: Detections) -> Floats:
    """The cost of each match, less its worth. It is 0 where no match is better."""
    errors = found.coordinates[:, None] - filters.mean[:, :, None]
    errors /= ((filters.expected_error + _ERROR_FLOOR) * filters.size)[:, :, None]
    errors *= errors
    distance = _WEIGHTS.dot(errors.reshape(len(_WEIGHTS), -1))
    cost = np.log1p(distance).reshape(len(tracks), -1)  # the logarithm, because real errors have long tails
    cost += found.doubt
    cost += (_VAGUENESS_WEIGHT * np.log(filters.expected_error[0]) - _WORTH)[:, None]
    if found.appearance is not None:
        for row, track in zip(cost, tracks, strict=True):
            if track.appearance is not None:
                row += _APPEARANCE_WEIGHT * (1 - found.appearance.dot(track.appearance) - _NEUTRAL_DISTANCE)
    capped: Floats = np.minimum(cost, _ZERO)
    return capped


def _has_several_classes(tracks: list[Tracklet], classes: list[float]) -> bool:
    kinds = [track.kind for track in tracks] + classes
    return kinds.count(kinds[0]) < len(kinds)


def _with_classes(cost: Floats, tracks: list[Tracklet], filters: KalmanFilters, found: Detections) -> Floats:
    """`cost`, with most matches between different classes ruled out.

    A box of another class may be the track's own object, wrongly labelled. Such a match stays if the box
    overlaps the track, the track is in view, and the track has no good box of its own class.
    """
    same_class = np.array([track.kind for track in tracks])[:, None] == np.array(found.classes)
    own: Floats = cost * same_class
    predicted = to_corners(filters.mean).tolist()

    def lying_on_tracks(pairs: Mask) -> list[list[int]]:
        listed: list[list[int]] = np.argwhere(pairs).tolist()
        return [pair for pair in listed if overlap(predicted[pair[0]], found.corners[pair[1]]) > _NEAR]

    if others := lying_on_tracks(cost < own):
        best = (own < 0) & (own == own.min(axis=0)) & (found.doubt < _FAINT)
        has_own = {row for row, _ in lying_on_tracks(best)}
        for row, column in others:
            if row not in has_own:
                own[row, column] = tracks[row].worth_of_other_class * cost[row, column]
    return own


def _assign(cost: Floats) -> Pairs:
    rows, columns = linear_sum_assignment(cost)
    chosen = zip(rows.tolist(), columns.tolist(), strict=True)
    return {row: column for row, column in chosen if cost.item(row, column) < 0}
