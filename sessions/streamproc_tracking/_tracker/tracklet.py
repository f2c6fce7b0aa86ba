"""What is known of one object, apart from its motion."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from streamproc_tracking._tracker.colours import Appearances, blend
from streamproc_tracking._tracker.detections import Corners, Detections

# An unseen object counts as still in view for this long, or for this many frames if that is longer.
_IN_VIEW_SECONDS, _IN_VIEW_MISSES = 0.21, 6
_OTHER_CLASS = 0.7  # under 1, so that a track's own class comes first
_MAX_VOTES = 100  # all of a track's votes are halved at this, so that a lasting change wins in the end
# A track's label is believed after this many votes, or fewer if they agree or were cast over this long.
_SETTLED_VOTES, _UNANIMOUS_VOTES, _SETTLED_SECONDS = 5, 3, 0.45


class Leap(NamedTuple):
    """A guess that a new box is an object that has just vanished elsewhere, at this velocity."""

    #: The ID of that object, or 0 if it had none.
    origin: int
    vx: float
    vy: float


@dataclass(slots=True)
class Tracklet:
    kind: float
    #: The corners and the score of its last detection.
    corners: Corners
    score: float
    #: 0 until the track is confirmed. It is then negative, and never shown, until its class is a wanted one.
    id: int = 0
    #: Seconds since its first and its last detection, and the frames since then that the detector saw.
    age: float = 0.0
    lost: float = 0.0
    misses: int = 0
    #: The detections of each class. `kind` is the class with the most.
    votes: dict[float, float] = field(default_factory=dict)
    appearance: Appearances | None = None
    #: Guesses at where it came from, while it has been seen only once. See fast_motion.py.
    leaps: list[Leap] = field(default_factory=list)

    @classmethod
    def start(cls, found: Detections, index: int) -> Self:
        track = cls(found.classes[index], found.corners[index], found.scores[index])
        track.votes[track.kind] = 1
        if found.appearance is not None:
            track._see_appearance(found.appearance, index)
        return track

    @property
    def worth_of_other_class(self) -> float:
        """What is left of a match's worth if the box has another class."""
        if self.lost >= _IN_VIEW_SECONDS and self.misses > _IN_VIEW_MISSES:
            return 0.0  # a box of another class, where a track was lost, is another object
        return _OTHER_CLASS

    @property
    def settled(self) -> bool:
        count = sum(self.votes.values())
        needed = _UNANIMOUS_VOTES if len(self.votes) == 1 else _SETTLED_VOTES
        return count >= needed or (count > 1 and self.age - self.lost >= _SETTLED_SECONDS)

    def see(self, found: Detections, index: int, detected: bool) -> None:
        """A box that was only carried along from an earlier detection has no vote."""
        self.corners, self.score = found.corners[index], found.scores[index]
        self.lost, self.misses = 0.0, 0
        if found.appearance is not None:
            self._see_appearance(found.appearance, index)
        if detected:
            votes, kind = self.votes, found.classes[index]
            votes[kind] = count = votes.get(kind, 0) + 1
            if count > votes[self.kind]:
                self.kind = kind
            if count > _MAX_VOTES or len(votes) > _MAX_VOTES:
                self.votes = {each: some / 2 for each, some in votes.items() if some > 1 or each == self.kind}

    def _see_appearance(self, seen: Appearances, index: int) -> None:
        if self.appearance is None:
            self.appearance = seen[index].copy()
        blend(self.appearance, seen, index)

    def follow_camera(self, warp: list[list[float]]) -> None:
        """Carry the last detection along with its centre."""
        (a, b, right), (c, d, down) = warp
        x1, y1, x2, y2 = self.corners
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        dx, dy = a * x + b * y + right - x, c * x + d * y + down - y
        self.corners = [x1 + dx, y1 + dy, x2 + dx, y2 + dy]

    def snapshot(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in self.__dataclass_fields__}
        saved["appearance"] = None if self.appearance is None else self.appearance.copy()
        return saved | {"votes": dict(self.votes), "leaps": [list(leap) for leap in self.leaps]}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        track = cls(**saved)
        track.votes, track.leaps = dict(track.votes), [Leap(*leap) for leap in track.leaps]
        if track.appearance is not None:
            track.appearance = np.array(track.appearance, np.float32)
        return track
