"""One stream's tracker: boxes in, boxes with lasting IDs out."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking import _association, _kalman
from streamproc_tracking import _table as row
from streamproc_tracking._clock import Clock
from streamproc_tracking._table import Floats, Indices, Mask

_SNAPSHOT_VERSION = 1

# Detectors calibrate their scores differently, so thresholds are fractions of the usual score of the
# stream's tracked objects.
_FIRST_USUAL_SCORE, _MIN_USUAL_SCORE, _SCORES_REMEMBERED = 0.6, 0.5, 300
_IGNORE_BELOW, _START_FROM, _SURE_FROM = 0.1, 0.8, 0.95
_DOUBT_AT_ZERO = 3.5
# Doubt stops changing at these. So a faint box right on its track still keeps it going.
_LOWEST, _HIGHEST = 0.4, 1.25

# A new box's overlap with a tracked one: from the first it needs a second sighting, from the others it is a
# duplicate. A rider overlaps a bicycle, so another class has to overlap more.
_CROWDED, _DUPLICATE, _DUPLICATE_OF_OTHER_CLASS = 0.3, 0.5, 0.8

_COAST_SECONDS, _COAST_FROM_AGE = 0.11, 0.27
_IN_VIEW_SECONDS = 0.21
_MAX_LEAD = 10  # a label gives way after about this many frames of another
_MAX_LOST = 1000
_MIN_BOX = np.array([[-np.inf], [-np.inf], [1e-6], [1e-6]])  # errors are divided by a track's size

_TO_CORNERS = (row.TO_EDGES * [[-1], [-1], [1], [1]]).T
_TO_FOUND = np.zeros((row.FOUND_ROWS, 6))
_TO_FOUND[row.BOX, :4] = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-2, 0, 2, 0], [0, -2, 0, 2]]) / 2
_TO_FOUND[row.FOUND_EDGES, :4] = np.diag([-1, -1, 1, 1])
_TO_FOUND[row.SCORE, 4] = _TO_FOUND[row.FOUND_CLASS, 5] = 1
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
        self._table: Floats = np.empty((row.ROWS, 0))
        self._shown: list[int] = []
        self._clock = Clock()
        self._usual_score, self._scores_seen = _FIRST_USUAL_SCORE, 0
        # On the first frame, and when the detector skips frames, a second sighting is too long to wait for.
        self._hurry = True

    def update(self, detections: NDArray[Any], time: float, warp: NDArray[Any] | None = None) -> Tracks:
        """Track a frame's detections: N x 6 finite rows of x1, y1, x2, y2, score, class.

        `time` is in seconds. `warp` is the camera's motion since the last frame, as a 2 x 3 affine map.
        """
        ended = self._advance(time, warp)
        found, spare = self._read(detections)
        table, tracks, overlap = self._table, _NONE, None
        if table.size and found.size:
            overlap = _association.overlaps(table, table[row.EDGES], found)
            mixed = len({*table[row.CLASS].tolist(), *found[row.FOUND_CLASS].tolist()}) > 1
            in_view = self._in_view() if mixed else None
            tracks, matches = _association.match(table, found, overlap, in_view)
            spare.difference_update(matches.tolist())
            if spare and (more := _association.rematch(table, found, overlap, in_view, tracks, [*spare])):
                _kalman.doubt_velocity(table, more[0])
                tracks, matches = np.concatenate([tracks, more[0]]), np.concatenate([matches, more[1]])
                spare.difference_update(more[1].tolist())
            if len(tracks):
                self._correct(tracks, found.take(matches, 1), mixed)
        if spare:
            self._start(found, sorted(spare), overlap, tracks)
        ended += self._review(coast=found.size > 0)
        self._hurry = False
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
            "table": self._table[: row.STORED].copy(),
            "shown": list(self._shown),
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
        tracker.next_id, tracker._hurry = snapshot["next_id"], snapshot["hurry"]
        tracker._table, tracker._shown = np.array(snapshot["table"], np.float64), list(snapshot["shown"])
        tracker._clock = Clock(**snapshot["clock"])
        tracker._usual_score, tracker._scores_seen = snapshot["usual_score"], snapshot["scores_seen"]
        return tracker

    def _advance(self, time: float, warp: NDArray[Any] | None) -> list[int]:
        # A slow camera's frames may be further apart than `keep_lost`. Only a gap unusual for it ends all.
        longest_gap = 2 * self.keep_lost + 5 * (self._clock.interval or 1.0)
        (seconds, slack), ended = self._clock.step(float(time)), []
        if seconds > longest_gap:
            ended, self._shown, self._hurry = self._keep([]), [], True
        if slack:
            _kalman.doubt_time(self._table, slack)
        if warp is not None:
            _kalman.follow_camera(self._table, np.asarray(warp, np.float64))
        self._table = _kalman.predict(self._table, seconds)
        return ended

    def _read(self, detections: NDArray[Any]) -> tuple[Floats, set[int]]:
        """The detections as columns, and which of them could start a track."""
        usual = self._usual_score
        start_score = _START_FROM * usual if self.start_score is None else self.start_score
        scores = detections[:, 4].tolist()
        ranked = sorted(scores) or [usual]
        if ranked[0] < (floor := min(_IGNORE_BELOW * usual, start_score)):
            detections = detections.take([index for index, score in enumerate(scores) if score >= floor], 0)
            scores = detections[:, 4].tolist()
        found: Floats = _TO_FOUND.dot(detections.T)
        rated = scores
        if ranked[0] < _LOWEST * usual or ranked[-1] > _HIGHEST * usual:
            rated = np.minimum(np.maximum(found[row.SCORE], _LOWEST * usual), _HIGHEST * usual).tolist()
        found[row.DOUBT] = [_DOUBT_AT_ZERO * (1.0 - score / usual) for score in rated]
        return found, {index for index, score in enumerate(scores) if score >= start_score}

    def _in_view(self) -> Mask:
        """A column that marks the tracks just seen. Another class where one was lost is another object."""
        in_view: Mask = self._table[row.LOST, :, None] < _IN_VIEW_SECONDS
        in_view[self._shown] = True
        return in_view

    def _correct(self, tracks: Indices, found: Floats, mixed: bool) -> None:
        table = self._table.take(tracks, 1)
        _kalman.correct(table, found)
        lead = table[row.LEAD]
        lead += table[row.ONE]
        if mixed:
            _vote(table, found[row.FOUND_CLASS])
        if not all(ids := table[row.ID].tolist()):
            table[row.ID] = [known or self._new_id() for known in ids]
        self._table[:, tracks] = table

        scores = found[row.SCORE].tolist()
        self._scores_seen += len(scores)
        memory = min(self._scores_seen, _SCORES_REMEMBERED + len(scores))
        usual = self._usual_score + (sum(scores) - len(scores) * self._usual_score) / memory
        self._usual_score = usual if usual > _MIN_USUAL_SCORE else _MIN_USUAL_SCORE

    def _start(self, found: Floats, spare: list[int], overlap: Floats | None, tracks: Indices) -> None:
        """Add tracks for the `spare` detections, less those that duplicate a track or a better detection."""
        new = found.take(spare, 1)
        crowding = [0.0] * len(spare)
        if overlap is not None and len(tracks):
            near = overlap.take(tracks, 0).take(spare, 1)
            crowding = np.maximum.reduce(near).tolist()
            if max(crowding) > _DUPLICATE:
                twins = _duplicates(near, self._table[row.CLASS].take(tracks), new[row.FOUND_CLASS])
                new, crowding = _pick(new, crowding, np.flatnonzero(~twins.any(axis=0)).tolist())
        if len(crowding) > 1:
            new, crowding = _pick(new, crowding, _distinct(new))
        if not crowding:
            return
        born = _kalman.start(new)
        born[row.BOX], born[row.CLASS] = np.maximum(new[row.BOX], _MIN_BOX), new[row.FOUND_CLASS]
        sure = _SURE_FROM * self._usual_score
        born[row.ID] = [
            self._new_id() if self._hurry or (score >= sure and crowd < _CROWDED) else 0
            for score, crowd in zip(new[row.SCORE].tolist(), crowding, strict=True)
        ]
        self._table = np.concatenate([self._table, born], axis=1)

    def _new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def _review(self, coast: bool) -> list[int]:
        """End the tracks that are lost for good, and choose which of the rest to show."""
        columns = self._table[row.LOST : row.ID + 1].T.tolist()
        blink = _COAST_SECONDS if coast else 0.0
        alive: list[int] = []
        self._shown = []
        # A track with no ID yet ends at its first miss. An established one rides out a blink of the detector.
        keep_lost = self.keep_lost if len(columns) <= _MAX_LOST else self._shortened_keep()
        for index, (lost, age, known) in enumerate(columns):
            if not lost or (known and lost <= keep_lost):
                if known and (not lost or (lost <= blink and age - lost >= _COAST_FROM_AGE)):
                    self._shown.append(len(alive))
                alive.append(index)
        return self._keep(alive) if len(alive) < len(columns) else []

    def _shortened_keep(self) -> float:
        """The longest that tracks can be kept with no more than `_MAX_LOST` of them lost."""
        lost = np.sort(self._table[row.LOST])
        lost = lost[lost > 0]
        if len(lost) <= _MAX_LOST:
            return self.keep_lost
        return min(self.keep_lost, math.nextafter(lost[_MAX_LOST], 0))

    def _keep(self, tracks: list[int]) -> list[int]:
        """End all other tracks, and give their IDs."""
        before = self._table[row.ID].tolist()
        self._table = self._table.take(tracks, 1)
        return sorted(map(int, set(before).difference(self._table[row.ID].tolist(), [0])))

    def _report(self, ended: list[int]) -> Tracks:
        shown = self._table.take(self._shown, 1)
        ids, classes = shown[row.ID].astype(np.int64), shown[row.CLASS].astype(np.int64)
        boxes = shown[row.BOX].T.dot(_TO_CORNERS)
        return Tracks(ids, boxes, shown[row.SCORE], classes, shown[row.VELOCITY].T, ended)


def _vote(table: Floats, classes: Floats) -> None:
    """A running majority vote on each track's class. The frame has already been counted in favour."""
    against = table[row.CLASS] != classes
    if np.count_nonzero(against):
        table[row.LEAD, against] = np.minimum(table[row.LEAD, against], _MAX_LEAD) - 2
        beaten = table[row.LEAD] < -1
        table[row.CLASS, beaten], table[row.LEAD, beaten] = classes[beaten], 0


def _pick(found: Floats, crowding: list[float], which: list[int]) -> tuple[Floats, list[float]]:
    return found.take(which, 1), [crowding[index] for index in which]


def _duplicates(overlap: Floats, classes: Floats, other_classes: Floats) -> Mask:
    return overlap > np.where(classes[:, None] == other_classes, _DUPLICATE, _DUPLICATE_OF_OTHER_CLASS)


def _distinct(found: Floats) -> list[int]:
    """Non-maximum suppression. The order is the boxes' own, so IDs do not depend on the detector's."""
    overlap = _association.overlaps(np.maximum(found[row.BOX], _MIN_BOX), found[row.FOUND_EDGES], found)
    twins = _duplicates(overlap, found[row.FOUND_CLASS], found[row.FOUND_CLASS])
    kept: list[int] = []
    for index in np.lexsort((found[row.FOUND_CLASS], *found[3::-1], -found[row.SCORE])).tolist():
        if not np.count_nonzero(twins[index].take(kept)):
            kept.append(index)
    return kept
