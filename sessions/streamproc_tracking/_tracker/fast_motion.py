"""Objects that move further than their own size in a frame, so that their boxes never overlap.

When a box appears just as one like it vanishes, the new track notes the leap between them as a guess. If the
next frame has a box one more such leap on, the three are one object, and it has a velocity.
"""

import math

from streamproc_tracking._tracker.detections import Corners, Detections
from streamproc_tracking._tracker.tracklet import Leap, Tracklet

_REACH = 20.0  # the longest leap, in box sizes. Raising it joins more unrelated boxes.
_LIKE = 1.5  # by what factor widths and heights may differ
_TOLERANCE = 0.3  # by what fraction of a leap the third box may miss
_MAX_GUESSES = 4
_MAX_CANDIDATES = 400  # with more pairs of new and vanished boxes, three would line up by chance
_MAX_MISSES = 3  # for how many frames a new track's ID waits on a vanished object


def guess(new_tracks: list[Tracklet], tracks: list[Tracklet]) -> None:
    """Give each of `new_tracks` its shortest leaps from those `tracks` that vanished in this frame."""
    vanished = [track for track in tracks if track.misses == 1 and track.lost]
    if not 0 < len(vanished) * len(new_tracks) <= _MAX_CANDIDATES:
        return
    for new in new_tracks:
        x1, y1, x2, y2 = new.corners
        leaps = []
        for old in vanished:
            shift = _shift(old.corners, new.corners)
            if shift and old.kind == new.kind and math.hypot(*shift) <= _REACH * max(x2 - x1, y2 - y1):
                # The leap across a bounce is never repeated, so the ID is passed on to the next guess.
                origin = old.id or (old.leaps[0].origin if old.leaps else 0)
                leaps.append(Leap(origin, shift[0] / old.lost, shift[1] / old.lost))
        new.leaps = sorted(leaps, key=lambda leap: math.hypot(leap.vx, leap.vy))[:_MAX_GUESSES]


def may_inherit(new: Tracklet, tracks: list[Tracklet]) -> bool:
    """Whether a new track may yet turn out to be an object that has an ID."""
    origins = [leap.origin for leap in new.leaps if leap.origin]
    return bool(origins) and any(old.id in origins and old.misses <= _MAX_MISSES for old in tracks)


def confirm(track: Tracklet, found: Detections, candidates: list[int]) -> tuple[Leap, int] | None:
    """The track's leap that one of these detections repeats best, and that detection."""
    best, least = None, _TOLERANCE
    for detection in candidates:
        if shift := _shift(track.corners, found.corners[detection]):
            for leap in track.leaps:
                expected = leap.vx * track.lost, leap.vy * track.lost
                miss, length = math.dist(shift, expected), math.hypot(*expected)
                if miss < least * length:
                    best, least = (leap, detection), miss / length
    return best


def _shift(a: Corners, b: Corners) -> tuple[float, float] | None:
    """From the centre of one box to another's, if they are alike in shape."""
    width, height = a[2] - a[0], a[3] - a[1]
    if width / _LIKE < b[2] - b[0] < width * _LIKE and height / _LIKE < b[3] - b[1] < height * _LIKE:
        return (b[0] + b[2] - a[0] - a[2]) / 2, (b[1] + b[3] - a[1] - a[3]) / 2
    return None
