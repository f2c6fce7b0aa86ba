"""One stream's state, and the two halves of a frame: before the detector, and after it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from streamproc import BadFrame, Stream
from streamproc.media import Decoder
from streamproc_tracking._counting.counter import StreamCounter, TrackedObject
from streamproc_tracking._images import as_rgb
from streamproc_tracking._motion import camera_motion
from streamproc_tracking._motion.follower import BoxFollower
from streamproc_tracking._motion.thumbnails import view_moved
from streamproc_tracking._stream import rows
from streamproc_tracking._stream.frames import TrackingFrame
from streamproc_tracking._stream.options import TrackingOptions
from streamproc_tracking._stream.schedule import DetectionSchedule, FrameAction, FrameTiming
from streamproc_tracking._tracker import Tracker, Tracks, Wanted, colours
from streamproc_tracking._types import Pixels, Rows

_SNAPSHOT_VERSION = 3
#: Under a steady camera, the tracker's prediction is as good as optical flow for this long.
_COAST_SECONDS = 0.06
#: In a scene that stays still, the tracker runs this often, and its tracks are repeated in between.
_REPEAT_SECONDS = 0.19
_SAME = (1.0, 1.0)


class FramePlan(NamedTuple):
    """What `TrackingState.plan` has decided for a frame."""

    frame: TrackingFrame
    time: float
    pace: FrameTiming
    action: FrameAction
    #: Whether the detector has seen this same scene before.
    same_scene: bool
    #: Whether to keep the picture's thumbnail, for measuring motion from it.
    watched: bool
    warning: str | None
    #: Whether the camera could not do without this detection.
    keeps_ids: bool = False

    @property
    def needs_detector(self) -> bool:
        return self.action is FrameAction.DETECT and self.frame.detections is None


class FrameContext(NamedTuple):
    """What the handler knows about a frame that the stream's state does not."""

    uid: str
    #: The names of its class numbers.
    labels: Sequence[str]
    max_boxes: int
    #: The model's own `min_score`, or 0 if the boxes or the threshold are the user's.
    default_min_score: float


class LastUpdate(NamedTuple):
    """The last picture whose boxes the tracker was given."""

    thumbnail: Pixels | None = None
    camera_moved: bool = False
    seconds_ago: float = 0.0
    frames_ago: int = 0


@dataclass
class TrackingState:
    options: TrackingOptions
    tracker: Tracker
    schedule: DetectionSchedule = field(default_factory=DetectionSchedule)
    follower: BoxFollower = field(default_factory=BoxFollower)
    counter: StreamCounter = field(default_factory=StreamCounter)
    #: This is made at the first frame of packets.
    decoder: Decoder | None = None
    time: float | None = None
    #: The first picture's width and height. The tracker stays in its pixels, so a change of size keeps IDs.
    size: tuple[int, int] | None = None
    #: The tracks of the last result.
    tracks: list[dict[str, Any]] = field(default_factory=list)
    last_update: LastUpdate = field(default=LastUpdate())

    def check(self, frames: list[TrackingFrame]) -> None:
        """Raise `BadFrame` for what does not fit the stream so far. Changes nothing."""
        # A container's times are in seconds, however far apart.
        self.tracker.clock.check([each.time for each in frames if each.time is not None and not each.packets])
        if not self._has_places(frames):
            return
        try:
            self.counter.check(
                [
                    (each.lines, each.zones, each.size, None if each.packets else each.detections)
                    for each in frames
                ]
            )
        except ValueError as error:
            raise BadFrame(str(error)) from None

    def _has_places(self, frames: list[TrackingFrame]) -> bool:
        return bool(self.counter.lines or self.counter.zones) or any(
            each.lines or each.zones for each in frames
        )

    def plan(self, frame: TrackingFrame, stream: Stream, skipped: int) -> FramePlan:
        """Decide whether the detector sees the frame. A whole list is planned before any is detected."""
        options, previous = self.options, self.time
        frame.bgr = frame.from_array and options.bgr
        seconds = 0.0 if previous is None else (1 + skipped) / options.fps
        self.time = (previous or 0.0) + seconds if frame.time is None else frame.time
        if previous is not None and self.time > previous:
            seconds = self.time - previous
        pace = FrameTiming(seconds, 1 + skipped, stream.backlog if stream.live else None)

        watched = bool(options.camera_motion)
        if frame.detections is not None:
            self.schedule.note_given(options, pace)
            return FramePlan(
                frame, self.time, pace, FrameAction.DETECT, False, watched, self.schedule.warning
            )
        needed = self.schedule.is_needed(self.time, pace)
        action = self.schedule.decide(options, stream.id, pace, frame)
        watched |= options.detect_every > 1 or options.detect_rate is not None
        watched |= stream.live or frame.packets is not None
        return FramePlan(
            frame, self.time, pace, action, self.schedule.settled, watched, self.schedule.warning, needed
        )

    def advance(self, plan: FramePlan, found: Rows | None, context: FrameContext) -> dict[str, Any]:
        """A planned frame's result. `found` is its detections in its own pixels, if it has any."""
        frame, labels = plan.frame, context.labels
        self.size = self.size or frame.size
        zoom = _SAME
        if frame.size and self.size:
            zoom = frame.size[0] / self.size[0], frame.size[1] / self.size[1]
        if found is not None:
            found = self._worth_tracking(found, plan, context.default_min_score)
            if zoom != _SAME:
                found[:, :4] /= zoom * 2
        wanted = functools.partial(self.options.wants, labels)
        if (tracks := self._track(plan, found, context.max_boxes, wanted)) is not None:
            self.tracks = rows.describe(tracks, zoom, labels)
        result = self._result(
            [] if tracks is None else tracks.ended, plan.action is FrameAction.DETECT, frame
        )
        if plan.warning:
            result["warning"] = plan.warning
        step = self.counter.set_frame(plan.time, frame.wall_time, frame.size)
        unwanted = []
        if self.options.classes and self._has_places([frame]):
            unwanted = [each.id for each in self.tracker.numbered() if not wanted(each.kind)]
        return self._counted(result, frame, unwanted, step, context.uid)

    def answer_without_picture(self, frame: TrackingFrame, uid: str) -> dict[str, Any]:
        """The result of a frame that only sets places or recalls events."""
        return self._counted(self._result([], False, frame), frame, [], 0.0, uid)

    def end(self, uid: str) -> dict[str, Any] | None:
        """A last result in which every track ends, if that gives any events."""
        ended = sorted(track.id for track in self.tracker.numbered())
        if not (events := self.counter.count([], ended, [], 0.0)):
            return None
        return {"tracks": [], "ended": ended, "detected": False} | self.counter.report(events, uid)

    def _counted(
        self, result: dict[str, Any], frame: TrackingFrame, unwanted: list[int], step: float, uid: str
    ) -> dict[str, Any]:
        counter = self.counter
        if frame.recall:
            result["recalled"] = [*map(dict, counter.recent)]
        events = counter.set_places(frame.lines, frame.zones)
        objects = (
            [
                TrackedObject(track.id, shown["label"], track.corners, track.age - track.lost, settled)
                for shown, (track, settled) in zip(self.tracks, self.tracker.shown(), strict=False)
            ]
            if counter.lines or counter.zones
            else []
        )
        events += counter.count(objects, result["ended"], unwanted, step)
        return result | counter.report(events, uid)

    def _result(self, ended: list[int], detected: bool, frame: TrackingFrame) -> dict[str, Any]:
        # The tracks are copied, since a subclass or a later stage may write to them.
        tracks = [each | {"box": [*each["box"]], "velocity": [*each["velocity"]]} for each in self.tracks]
        result = {"tracks": tracks, "ended": list(ended), "detected": detected}
        return result if frame.wall_time is None else result | {"wall_time": frame.wall_time}

    def _track(self, plan: FramePlan, found: Rows | None, max_boxes: int, wanted: Wanted) -> Tracks | None:
        """Update the tracker. Gives None if the last result's tracks are to be repeated."""
        last = self.last_update
        seconds, frames = last.seconds_ago + plan.pace.seconds, last.frames_ago + plan.pace.frames
        self.last_update = LastUpdate(last.thumbnail, last.camera_moved, seconds, frames)
        if plan.action is FrameAction.HOLD and plan.same_scene and seconds < _REPEAT_SECONDS:
            return None
        steady = not (last.camera_moved or self.options.camera_motion)
        if plan.action is FrameAction.FOLLOW and steady and seconds < _COAST_SECONDS:
            return self.tracker.predict(plan.time)

        thumbnail = plan.frame.thumbnail if plan.watched else None
        warp = None if plan.action is FrameAction.HOLD else self._camera_motion(last.thumbnail, thumbnail)
        self.last_update = LastUpdate(thumbnail, camera_moved=warp is not None)
        appearance = None
        if found is not None:
            self.follower.replace(found, plan.same_scene)
        elif plan.action is FrameAction.HOLD:
            self.follower.hold()
        elif thumbnail is not None and self.size:
            self.follower.move(last.thumbnail, thumbnail, self.size, warp, seconds=seconds, frames=frames)
        if found is None or plan.same_scene:
            assert self.size is not None  # Only pictures are followed or held.
            found = self.follower.in_view(self.size)
        if plan.action is FrameAction.DETECT and (image := plan.frame.sample) is not None and self.size:
            appearance = colours.describe(as_rgb(image, plan.frame.bgr), found, *self.size)
        detected = plan.action is FrameAction.DETECT
        return self.tracker.update(
            found, plan.time, warp, appearance, max_boxes=max_boxes, detected=detected, wanted=wanted
        )

    def _worth_tracking(self, found: Rows, plan: FramePlan, default_min_score: float) -> Rows:
        """A copy of the rows that have an area and a high enough score. They calibrate the tracker too."""
        found = rows.usable(found, -math.inf if self.options.min_score is None else self.options.min_score)
        if min_score := self.tracker.scores.calibrate(found, plan.time, default_min_score):
            found = rows.usable(found, min_score)
        if plan.frame.time is not None and not plan.frame.packets:
            self.tracker.clock.observe(found, plan.time, plan.frame.wall_time)
        return found

    def _camera_motion(self, before: Pixels | None, after: Pixels | None) -> Rows | None:
        if before is None or after is None or self.size is None or self.options.camera_motion is False:
            return None
        if not (self.options.camera_motion or view_moved(before, after)):
            return None
        return camera_motion.estimate(before, after, self.size)

    def snapshot(self) -> dict[str, Any]:
        return {
            "version": _SNAPSHOT_VERSION,
            "options": asdict(self.options),
            "tracker": self.tracker.snapshot(),
            "schedule": dict(vars(self.schedule)),
            "follower": dict(vars(self.follower)),
            "counter": self.counter.snapshot(),
            "decoder": self.decoder and self.decoder.snapshot(),
            "time": self.time,
            "size": self.size,
            "tracks": self.tracks,
            "last_look": self.last_update._asdict(),
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        if saved["version"] > _SNAPSHOT_VERSION:
            raise ValueError(f"this tracking snapshot has version {saved['version']}, from a later release")
        if saved["version"] == 1:
            # Version 1 has no boxes to follow. None are needed, since a new schedule starts by detecting.
            saved = saved | {"schedule": {"count": saved["count"]}, "follower": {}, "counter": {}}
            saved |= {"decoder": None, "tracks": [], "last_look": {"thumbnail": saved["thumbnail"]}}
        if saved["version"] < 3:
            saved = saved | {"counter": saved["counter"] | {"first_size": saved["size"]}}
        return cls(
            options=TrackingOptions(**saved["options"]),
            tracker=Tracker.restore(saved["tracker"]),
            schedule=DetectionSchedule(**_in_c_order(saved["schedule"])),
            follower=BoxFollower(**saved["follower"]),
            counter=StreamCounter.restore(saved["counter"]),
            decoder=saved["decoder"] and Decoder.restore(saved["decoder"]),
            time=saved["time"],
            size=(saved["size"][0], saved["size"][1]) if saved["size"] else None,
            tracks=saved["tracks"],
            last_update=LastUpdate(**_in_c_order(saved["last_look"])),
        )


def _in_c_order(fields: dict[str, Any]) -> dict[str, Any]:
    """Kernels need that of a thumbnail. An earlier release stored a rotated image's in Fortran order."""
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    return fields | {name: np.ascontiguousarray(array) for name, array in arrays.items()}
