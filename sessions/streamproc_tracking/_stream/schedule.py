"""Which of a stream's pictures the detector sees, and whether those are enough."""

import enum
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from streamproc_tracking._motion.thumbnails import differ
from streamproc_tracking._stream.frames import TrackingFrame
from streamproc_tracking._stream.options import TrackingOptions
from streamproc_tracking._types import Pixels

#: The detector sees even a still scene this often, in case of changes too faint for the thumbnail.
_REST_SECONDS = 5.0
#: A live stream waits this many times its lag between detections. All streams of a busy worker lag alike, so
#: they slow down to the same rate. With a lower value the lag settles higher, and frames may be dropped.
_PATIENCE = 5.0
#: Containers round their timestamps.
_ROUNDING_SECONDS = 0.002

#: Detections per second that keep IDs. A camera is admitted only if all get this many.
NEEDED_RATE = 2.0
#: The same, less a margin for uneven frames.
_ENOUGH = 1.8
#: The warning comes once a stream is this many detections short. The shortfall is capped, so that it clears.
_WARN_AT, _MAX_SHORTFALL = 2.5, 6.0
_TOO_FEW = "under 2 detections a second are too few to keep the IDs of moving objects: "


class FrameAction(enum.Enum):
    DETECT = enum.auto()
    #: Carry the last boxes along with the picture's motion.
    FOLLOW = enum.auto()
    #: The picture is the one that the detector last saw.
    HOLD = enum.auto()


class FrameTiming(NamedTuple):
    """How a picture arrived."""

    #: The time since the last picture that was tracked.
    seconds: float
    #: The frames in that time: this one, and any that were dropped.
    frames: int
    #: Frames waiting behind it. None in lossless mode, where a queue is no sign of trouble.
    backlog: int | None

    @property
    def interval(self) -> float:
        return self.seconds / self.frames


@dataclass
class DetectionSchedule:
    """The schedule reads no clock, so a replay decides the same. Snapshots store these fields."""

    #: Pictures so far.
    count: int = 0
    #: Whether a turn of `detect_every` has come since the last detection.
    has_turn: bool = True
    #: The detections that `detect_rate` has allowed and that were not made.
    credit: float = 1.0
    #: Seconds since the last detection.
    waited: float = _REST_SECONDS
    #: The thumbnail at the last detection, until the scene changes.
    scene: Pixels | None = None
    #: Whether the last two detections saw the same scene. A single one might have missed an object.
    settled: bool = False
    #: How many detections the stream has lately fallen short of `_ENOUGH` a second.
    shortfall: float = 0.0
    warning: str | None = None

    def decide(
        self, options: TrackingOptions, stream_id: str, pace: FrameTiming, frame: TrackingFrame
    ) -> FrameAction:
        skip_still = options.skip_still
        if skip_still is None:
            skip_still = frame.packets is not None or options.detect_rate is not None
        # The ID sets the turn, so that cameras that start together do not all need the detector together.
        every = options.detect_every
        self.has_turn |= every == 1 or (self.count + zlib.crc32(stream_id.encode())) % every == 0
        if self.scene is not None and (frame.thumbnail is None or differ(self.scene, frame.thumbnail)):
            self.scene = None
        still = self.scene is not None
        rate = options.detect_rate or 0.0
        self.credit += pace.seconds * rate
        self.waited += pace.seconds
        due = (
            self.has_turn
            and self.credit >= 1 - _ROUNDING_SECONDS * rate
            and self.waited >= min(_PATIENCE * (pace.backlog or 0) * pace.interval, _REST_SECONDS)
            and not (still and self.settled and self.waited < _REST_SECONDS)
        )
        if due:
            self.has_turn, self.waited, self.settled = False, 0.0, still
            self.scene = frame.thumbnail if skip_still else None
            if rate:
                # Leftover credit is kept, so that the mean rate is met. Credit from a pause is dropped.
                self.credit = self.credit - 1 if self.credit - 1 < min(pace.seconds * rate, 1) else 0.0
        self._count(options, pace, covered=due or still, still=still)
        return FrameAction.DETECT if due else FrameAction.HOLD if still else FrameAction.FOLLOW

    def is_needed(self, time: float, pace: FrameTiming) -> bool:
        """Whether a detection at this time would be one of `NEEDED_RATE` a second. Ask before `decide`."""
        return (time * NEEDED_RATE) // 1 != ((time - pace.seconds - self.waited) * NEEDED_RATE) // 1

    def note_given(self, options: TrackingOptions, pace: FrameTiming) -> None:
        """The client has detected on this picture itself."""
        self.scene = None
        self._count(options, pace, covered=True, still=False)

    def _count(self, options: TrackingOptions, pace: FrameTiming, covered: bool, still: bool) -> None:
        self.count += 1
        # A step counts for a second at most, since one long gap is an outage and not a low rate.
        needed = 0.0 if still else _ENOUGH * min(pace.seconds, 1.0)
        self.shortfall = min(max(self.shortfall + needed - covered, 0.0), _MAX_SHORTFALL)
        if options.detect_rate is not None and options.detect_rate < _ENOUGH:
            self.warning = _TOO_FEW + "raise detect_rate to 2 or more"
        elif self.shortfall == 0:
            self.warning = None
        elif self.shortfall > _WARN_AT and self.warning is None:
            self.warning = _TOO_FEW + _remedy(options, pace)


def _remedy(options: TrackingOptions, pace: FrameTiming) -> str:
    if pace.interval * _ENOUGH <= 1:
        if pace.interval * options.detect_every * _ENOUGH > 1:
            return "lower detect_every, or use detect_rate in its place"
        if pace.backlog is not None:
            return (
                "the worker is behind, so use a lighter model, a smaller side, more workers or fewer cameras"
            )
    return "send more frames a second, or check that their times are in seconds"
