"""One stream's state: its options, its clock and its tracker."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from streamproc_tracking._camera_motion import estimate
from streamproc_tracking._detector import Pixels, Rows
from streamproc_tracking._frames import Frame
from streamproc_tracking._tracker import Tracker

_SNAPSHOT_VERSION = 1


@dataclass(frozen=True)
class Options:
    classes: list[str] | None
    labels: list[str]
    min_score: float | None
    fps: float
    bgr: bool
    detect_every: int
    camera_motion: bool


@dataclass
class Camera:
    options: Options
    tracker: Tracker
    #: Images so far.
    count: int = 0
    time: float | None = None
    #: The first image's width and height. The tracker stays in its pixels, so a change of size keeps IDs.
    size: tuple[int, int] | None = None
    thumbnail: Pixels | None = None

    def advance(
        self, frame: Frame, found: Rows | None, labels: Sequence[str], skipped: int
    ) -> dict[str, Any]:
        """Track one image, given its boxes in its own pixels, or None if the detector sat this one out."""
        if frame.time is not None:
            self.time = frame.time
        else:
            self.time = 0.0 if self.time is None else self.time + (1 + skipped) / self.options.fps
        self.count += 1
        self.size = self.size or frame.size
        zoom = np.ones(4)
        if frame.size and self.size:
            zoom[0::2], zoom[1::2] = frame.size[0] / self.size[0], frame.size[1] / self.size[1]
        warp = self._warp(frame)
        if found is None:
            tracks = self.tracker.predict(self.time, warp)
        else:
            found = self._wanted(found, labels)
            found[:, :4] /= zoom
            tracks = self.tracker.update(found, self.time, warp)
        columns = zip(
            tracks.ids.tolist(),
            tracks.classes.tolist(),
            tracks.scores.round(4).tolist(),
            (tracks.boxes * zoom).round(2).tolist(),
            (tracks.velocities * zoom[:2]).round(2).tolist(),
            strict=True,
        )
        return {
            "tracks": [
                {"id": id, "label": _label(labels, kind), "score": score, "box": box, "velocity": velocity}
                for id, kind, score, box, velocity in columns
            ],
            "ended": list(tracks.ended),
        }

    def _wanted(self, found: Rows, labels: Sequence[str]) -> Rows:
        """A copy of the rows that the options ask for, less boxes with no area."""
        keep = (found[:, 2] > found[:, 0]) & (found[:, 3] > found[:, 1])
        if self.options.min_score is not None:
            keep &= found[:, 4] >= self.options.min_score
        if classes := self.options.classes:
            kinds = found[:, 5].astype(int).tolist()
            keep &= np.array(
                [_label(labels, kind) in classes or str(kind) in classes for kind in kinds], bool
            )
        return found[keep]

    def _warp(self, frame: Frame) -> Rows | None:
        if not self.options.camera_motion:
            return None
        previous, self.thumbnail = self.thumbnail, frame.thumbnail
        if previous is None or frame.thumbnail is None or self.size is None:
            return None
        return estimate(previous, frame.thumbnail, self.size)

    def snapshot(self) -> dict[str, Any]:
        return {
            "version": _SNAPSHOT_VERSION,
            "options": asdict(self.options),
            "tracker": self.tracker.snapshot(),
            "count": self.count,
            "time": self.time,
            "size": self.size,
            "thumbnail": self.thumbnail,
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        if saved["version"] > _SNAPSHOT_VERSION:
            raise ValueError(f"this tracking snapshot has version {saved['version']}, from a later release")
        size = (saved["size"][0], saved["size"][1]) if saved["size"] else None
        tracker = Tracker.restore(saved["tracker"])
        return cls(
            Options(**saved["options"]), tracker, saved["count"], saved["time"], size, saved["thumbnail"]
        )


def _label(labels: Sequence[str], kind: int) -> str:
    return labels[kind] if 0 <= kind < len(labels) else str(kind)
