"""What is known of one object, apart from its motion."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from streamproc_tracking._tracker.detections import Corners, Detections
from streamproc_tracking._types import Floats

# An unseen object counts as still in view for this long, or for this many frames if that is longer.
_IN_VIEW_SECONDS, _IN_VIEW_MISSES = 0.21, 6
_OTHER_CLASS = 0.7  # under 1, so that a track's own class comes first
_MAX_LEAD = 10  # a label gives way after about this many frames of another
# The weight of the newest detection in a running mean. Raising it follows a change sooner, and noise too.
_APPEARANCE_GAIN = 0.1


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
    #: 0 until the track is confirmed.
    id: int = 0
    #: Seconds since its first and its last detection, and the frames since then that the detector saw.
    age: float = 0.0
    lost: float = 0.0
    misses: int = 0
    #: Votes for `kind`, less votes against it.
    lead: int = 0
    appearance: Floats | None = None
    #: Guesses at where it came from, while it has been seen only once. See fast_motion.py.
    leaps: list[Leap] = field(default_factory=list)

    @classmethod
    def start(cls, found: Detections, index: int) -> Self:
        track = cls(found.classes[index], found.corners[index], found.scores[index])
        if found.appearance is not None:
            track._see_appearance(found.appearance[index])
        return track

    @property
    def worth_of_other_class(self) -> float:
        """What is left of a match's worth if the box has another class."""
        if self.lost >= _IN_VIEW_SECONDS and self.misses > _IN_VIEW_MISSES:
            return 0.0  # a box of another class, where a track was lost, is another object
        return _OTHER_CLASS

    def see(self, found: Detections, index: int) -> None:
        self.corners, self.score = found.corners[index], found.scores[index]
        self.lost, self.misses = 0.0, 0
        if found.appearance is not None:
            self._see_appearance(found.appearance[index])
        if (kind := found.classes[index]) == self.kind:
            self.lead += 1
        else:
            self.lead = min(self.lead, _MAX_LEAD) - 1
            if self.lead < -1:
                self.kind, self.lead = kind, 0

    def _see_appearance(self, appearance: Floats) -> None:
        if self.appearance is not None:
            appearance = self.appearance + _APPEARANCE_GAIN * (appearance - self.appearance)
        self.appearance = appearance / (appearance.dot(appearance) ** 0.5 or 1.0)

    def follow_camera(self, warp: list[list[float]]) -> None:
        """Carry the last detection along with its centre."""
        (a, b, right), (c, d, down) = warp
        x1, y1, x2, y2 = self.corners
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        dx, dy = a * x + b * y + right - x, c * x + d * y + down - y
        self.corners = [x1 + dx, y1 + dy, x2 + dx, y2 + dy]

    def snapshot(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return saved | {"leaps": [list(leap) for leap in self.leaps]}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        track = cls(**saved)
        track.leaps = [Leap(*leap) for leap in track.leaps]
        return track
