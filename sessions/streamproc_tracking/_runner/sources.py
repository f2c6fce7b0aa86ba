"""What `track` reads frames from."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal

from streamproc import media
from streamproc_tracking._runner.mot import read_detections

Mode = Literal["live", "lossless"]


@dataclasses.dataclass(frozen=True)
class TrackSource:
    frames: Iterable[dict[str, Any]]
    fps: float
    length: int | None = None
    mode: Mode = "lossless"
    #: A camera's footage cannot be read again, whatever mode it is tracked in.
    is_camera: bool = False
    close: Callable[[], None] = lambda: None


def may_be_live(name: str) -> bool:
    return "://" in name or name.isdecimal() or name.startswith(("/dev/", "video="))


def video(
    name: str, fps: float | None, track: int | str | None, mode: Mode | None, retry_for: float
) -> TrackSource:
    frames = media.packets(name, fps=fps, track=track, reconnect_for=retry_for, wait=retry_for > 0)
    is_camera = frames.mode == "live"
    return TrackSource(frames, frames.fps, frames.length, mode or frames.mode, is_camera, frames.close)


def detections(name: str, fps: float, mode: Mode | None) -> TrackSource:
    frames = ({"detections": rows, "time": n / fps} for n, rows in enumerate(read_detections(name)))
    return TrackSource(frames, fps, mode=mode or "lossless")
