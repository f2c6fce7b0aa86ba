"""One stream's tracker: boxes in, boxes with lasting IDs out."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking import _association, _kalman
from streamproc_tracking._clock import Clock
from streamproc_tracking._table import (
    BOX,
    CLASS,
    FOUND_CLASS,
    FOUND_QUALITY,
    FOUND_SCORE,
    HITS,
    ID,
    LEAD,
    QUALITY,
    RATE,
    ROWS,
    SCORE,
    SEEN,
    Floats,
    Indices,
)

_SNAPSHOT_VERSION = 1

# Detectors calibrate their scores differently, so thresholds are on quality: a score over the usual score
# of the stream's tracked objects.
_FIRST_USUAL_SCORE, _MIN_USUAL_SCORE, _SCORES_REMEMBERED = 0.6, 0.5, 300
_IGNORE_BELOW, _START_FROM, _SURE_FROM, _MAX_QUALITY = 0.1, 0.8, 0.95, 1.25

# A box's overlap with a tracked one: from the first it needs a second sighting, from the others it is a
# duplicate. A rider overlaps a bicycle, so another class has to overlap more.
_CROWDED, _DUPLICATE, _DUPLICATE_OF_OTHER_CLASS = 0.3, 0.5, 0.8

_COAST_SECONDS, _COAST_FROM_HITS = 0.11, 5
_MAX_LEAD = 10  # so a label gives way after this many frames of another
_MAX_LOST = 1000

_TO_CORNERS = (_association.TO_EDGES * [[-1], [-1], [1], [1]]).T
_TO_FOUND = np.zeros((11, 6))
_TO_FOUND[:4, :4] = [[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]]
_TO_FOUND[4:8, :4] = np.diag([-1, -1, 1, 1])
_TO_FOUND[FOUND_SCORE, 4] = _TO_FOUND[FOUND_CLASS, 5] = 1
_NONE: Indices = np.empty(0, np.intp)


@dataclass(slots=True)
class Tracks:
    """The tracks of one frame. Row i of each array belongs to `ids[i]`."""

    ids: NDArray[np.int64]
    #: N x 4: x1, y1, x2, y2.
    boxes: Floats
    scores: Floats
    classes: NDArray[np.int64]
    #: N x 2, in pixels per second.
    velocities: Floats
    #: The IDs that will not be seen again.
    ended: list[int]


class Tracker:
    """Follows one stream's objects from frame to frame.

    `keep_lost` is how many seconds an unseen object keeps its ID. Raising it bridges longer occlusions, and
    more often hands an old ID to a newcomer. `start_score` is the lowest score that starts a track; by
    default it follows the stream's usual score. Lowering it finds fainter objects, and more false ones.
    """

    def __init__(self, keep_lost: float = 1.5, start_score: float | None = None) -> None:
        self.keep_lost = keep_lost
        self.start_score = start_score
        self.next_id = 1
        self._table: Floats = np.empty((ROWS, 0))
        self._shown = _NONE
        self._clock = Clock()
        self._usual_score, self._scores_seen = _FIRST_USUAL_SCORE, 0
        # On the first frame, and when the detector skips frames, a second sighting is too long to wait for.
        self._hurry = True

    def update(self, detections: NDArray[Any], time: float, warp: NDArray[Any] | None = None) -> Tracks:
        """Track a frame's detections: N x 6 finite rows of x1, y1, x2, y2, score, class.

        `time` is in seconds. `warp` is the camera's motion since the last frame, as a 2 x 3 affine map.
        """
        ended = self._advance(time, warp)
        found = self._read(detections)
        table = self._table
        start_score = _START_FROM * self._usual_score if self.start_score is None else self.start_score
        spare = (found[FOUND_SCORE] >= start_score).nonzero()[0].tolist()
        tracks, overlap = _NONE, np.empty((0, found.shape[1]))
        if table.size and found.size:
            overlap = _association.overlaps(table, found)
            mixed = len({*table[CLASS].tolist(), *found[FOUND_CLASS].tolist()}) > 1
            tracks, matches = _association.match(table, found, overlap, mixed)
            spare = _without(spare, matches)
            if spare and len(tracks) < table.shape[1]:
                more, their_matches = _association.rematch(table, found, overlap, mixed, tracks, spare)
                if len(more):
                    tracks, matches = np.concatenate([tracks, more]), np.concatenate([matches, their_matches])
                    spare = _without(spare, their_matches)
            if len(tracks):
                self._correct(tracks, found.take(matches, 1), mixed)
        born = self._start(found, spare, overlap, tracks) if spare else None
        if len(tracks) < table.shape[1]:
            ended += self._end_lost()
        if born is not None:
            self._table = np.concatenate([self._table, born], axis=1)
        self._hurry = False
        self._choose_shown(coast=found.size > 0)
        return self._report(ended)

    def predict(self, time: float, warp: NDArray[Any] | None = None) -> Tracks:
        """Move the tracks last shown to a frame that the detector skipped. It counts as no miss."""
        ended = self._advance(time, warp)
        self._hurry = True
        return self._report(ended)

    def snapshot(self) -> dict[str, Any]:
        return {
            "version": _SNAPSHOT_VERSION,
            "keep_lost": self.keep_lost,
            "start_score": self.start_score,
            "next_id": self.next_id,
            "table": self._table.copy(),
            "shown": self._shown.tolist(),
            "clock": asdict(self._clock),
            "usual_score": self._usual_score,
            "scores_seen": self._scores_seen,
            "hurry": self._hurry,
        }

    @classmethod
    def restore(cls, snapshot: dict[str, Any]) -> Self:
        if snapshot["version"] != _SNAPSHOT_VERSION:
            raise ValueError(f"this release cannot read a tracker snapshot of version {snapshot['version']}")
        tracker = cls(snapshot["keep_lost"], snapshot["start_score"])
        tracker.next_id = snapshot["next_id"]
        tracker._table = np.array(snapshot["table"], np.float64)
        tracker._shown = np.array(snapshot["shown"], np.intp)
        tracker._clock = Clock(**snapshot["clock"])
        tracker._usual_score, tracker._scores_seen = snapshot["usual_score"], snapshot["scores_seen"]
        tracker._hurry = snapshot["hurry"]
        return tracker

    def _advance(self, time: float, warp: NDArray[Any] | None) -> list[int]:
        # A slow camera's frames may be further apart than `keep_lost`. Only a gap unusual for it ends all.
        longest_gap = 2 * self.keep_lost + 5 * (self._clock.interval or 1.0)
        seconds = self._clock.step(float(time))
        if seconds > longest_gap:
            self._shown, self._hurry = _NONE, True
            return self._end(np.ones(self._table.shape[1], bool))
        _kalman.predict(self._table, seconds)
        if warp is not None:
            _kalman.follow_camera(self._table, np.asarray(warp, np.float64))
        return []

    def _read(self, detections: NDArray[Any]) -> Floats:
        floor = min(
            _IGNORE_BELOW * self._usual_score, math.inf if self.start_score is None else self.start_score
        )
        found: Floats = _TO_FOUND.dot(detections.compress(detections[:, 4] >= floor, 0).T)
        sizes = found[2:4]
        np.maximum(sizes, 1e-6, out=sizes)
        np.minimum(found[FOUND_SCORE] / self._usual_score, _MAX_QUALITY, out=found[FOUND_QUALITY])
        return found

    def _correct(self, tracks: Indices, found: Floats, mixed: bool) -> None:
        table = self._table.take(tracks, 1)
        _kalman.correct(table, found[BOX], found[FOUND_QUALITY])
        table[SCORE : QUALITY + 1] = found[FOUND_SCORE : FOUND_QUALITY + 1]
        table[SEEN] = self._clock.elapsed
        counts = table[HITS : LEAD + 1]
        counts += 1.0
        if mixed:
            _vote(table, found[FOUND_CLASS])
        if np.count_nonzero(table[ID]) < len(tracks):
            self._confirm(table, table[ID] == 0)
        self._table[:, tracks] = table

        scores = found[FOUND_SCORE].tolist()
        self._scores_seen = max(min(self._scores_seen + len(scores), _SCORES_REMEMBERED), len(scores))
        change = (math.fsum(scores) - len(scores) * self._usual_score) / self._scores_seen
        self._usual_score = max(self._usual_score + change, _MIN_USUAL_SCORE)

    def _start(self, found: Floats, spare: list[int], overlap: Floats, tracks: Indices) -> Floats | None:
        """Columns for the `spare` detections, less those that duplicate a track or a better detection."""
        new = found.take(spare, 1)
        crowding = np.zeros(len(spare))
        if len(tracks):
            near = overlap.take(tracks, 0).take(spare, 1)
            keep = ~_duplicates(near, self._table[CLASS].take(tracks), new[FOUND_CLASS]).any(axis=0)
            new, crowding = new.compress(keep, 1), near.max(axis=0).compress(keep)
        if len(crowding) > 1:
            # Sorted, so that IDs do not depend on the order of the detector's rows.
            order = np.lexsort((new[FOUND_CLASS], *new[BOX][::-1], -new[FOUND_SCORE]))
            new, crowding = new.take(order, 1), crowding.take(order)
            keep = _distinct(new)
            new, crowding = new.compress(keep, 1), crowding.compress(keep)
        if not len(crowding):
            return None
        born = _kalman.start(new[BOX], new[FOUND_QUALITY])
        born[SCORE : QUALITY + 1] = new[FOUND_SCORE : FOUND_QUALITY + 1]
        born[SEEN], born[CLASS] = self._clock.elapsed, new[FOUND_CLASS]
        born[HITS : LEAD + 1] = 1.0
        self._confirm(born, self._hurry | (born[QUALITY] >= _SURE_FROM) & (crowding < _CROWDED))
        return born

    def _confirm(self, table: Floats, which: NDArray[np.bool_]) -> None:
        for column in which.nonzero()[0].tolist():
            table[ID, column] = self.next_id
            self.next_id += 1

    def _end_lost(self) -> list[int]:
        # A track with no ID yet ends at its first miss.
        lost = self._clock.elapsed - self._table[SEEN]
        over = lost > np.sign(self._table[ID]) * self.keep_lost
        if len(lost) > _MAX_LOST:
            over[np.argsort(lost, kind="stable")[np.count_nonzero(lost == 0) + _MAX_LOST :]] = True
        return self._end(over) if np.count_nonzero(over) else []

    def _end(self, over: NDArray[np.bool_]) -> list[int]:
        ids = self._table[ID].compress(over).tolist()
        self._table = self._table.compress(~over, 1)
        return [int(each) for each in ids if each]

    def _choose_shown(self, coast: bool) -> None:
        """Confirmed tracks that were seen. An established one also rides out a blink of the detector."""
        table, now = self._table, self._clock.elapsed
        since = np.where(table[HITS] >= _COAST_FROM_HITS, now - _COAST_SECONDS, now) if coast else now
        self._shown = np.logical_and(table[SEEN] >= since, table[ID]).nonzero()[0]

    def _report(self, ended: list[int]) -> Tracks:
        shown = self._table.take(self._shown, 1)
        ids, classes = shown[ID].astype(np.int64), shown[CLASS].astype(np.int64)
        return Tracks(ids, shown[BOX].T.dot(_TO_CORNERS), shown[SCORE], classes, shown[RATE][:2].T, ended)


def _without(detections: list[int], matched: Indices) -> list[int]:
    return sorted(set(detections).difference(matched.tolist()))


def _vote(table: Floats, classes: Floats) -> None:
    """A running majority vote on each track's class. The frame has already been counted in favour."""
    against = table[CLASS] != classes
    table[LEAD, against] = np.minimum(table[LEAD, against], _MAX_LEAD) - 2
    beaten = table[LEAD] < 0
    table[CLASS, beaten], table[LEAD, beaten] = classes[beaten], 1


def _duplicates(overlap: Floats, classes: Floats, other_classes: Floats) -> NDArray[np.bool_]:
    return overlap > np.where(classes[:, None] == other_classes, _DUPLICATE, _DUPLICATE_OF_OTHER_CLASS)


def _distinct(found: Floats) -> NDArray[np.bool_]:
    """Non-maximum suppression of detections that are sorted best first."""
    twins = _duplicates(_association.overlaps(found, found), found[FOUND_CLASS], found[FOUND_CLASS])
    keep = np.ones(len(twins), bool)
    if np.count_nonzero(twins) > len(twins):
        for index in range(len(twins)):
            if keep[index]:
                keep[index + 1 :] &= ~twins[index, index + 1 :]
    return keep
