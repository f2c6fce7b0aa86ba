"""What `track` reads frames from."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal, NamedTuple

from streamproc import SetupError, media
from streamproc_tracking._runner.mot import read_detections

Mode = Literal["live", "lossless"]

_DETECTIONS_FPS = 30.0


class SourceOptions(NamedTuple):
    """How the user wants a source to be read. They are flags of `track`."""

    fps: float | None
    track: int | str | None
    mode: Mode | None
    retry_for: float
    start_time: float | None


@dataclasses.dataclass(frozen=True)
class TrackSource:
    frames: Iterable[dict[str, Any]]
    fps: float
    length: int | None = None
    mode: Mode = "lossless"
    #: A camera's footage cannot be read again, whatever mode it is tracked in.
    is_camera: bool = False
    close: Callable[[], None] = lambda: None
    #: When a recording began, in Unix seconds, if that is known.
    start_time: float | None = None

    def check_start_time(self, name: str) -> None:
        if not self.is_camera and self.start_time is None:
            remedy = "give it with --start-time, or as start_time in a site file"
            raise SetupError(f"{name} does not say when it was recorded, which totals need: {remedy}")


def may_be_live(name: str) -> bool:
    return "://" in name or name.isdecimal() or name.startswith(("/dev/", "video="))


def video(name: str, options: SourceOptions) -> TrackSource:
    wait = options.retry_for
    frames = media.packets(name, fps=options.fps, track=options.track, reconnect_for=wait, wait=wait > 0)
    is_camera, mode = frames.mode == "live", options.mode or frames.mode
    start_time = None if is_camera else options.start_time or frames.start_time
    return TrackSource(frames, frames.fps, frames.length, mode, is_camera, frames.close, start_time)


def detections(name: str, options: SourceOptions) -> TrackSource:
    fps = options.fps or _DETECTIONS_FPS
    frames = ({"detections": rows, "time": n / fps} for n, rows in enumerate(read_detections(name)))
    return TrackSource(frames, fps, mode=options.mode or "lossless", start_time=options.start_time)


def read_start_time(text: str) -> float:
    """Unix seconds from ISO 8601, which is local time unless it has an offset."""
    with contextlib.suppress(ValueError, OverflowError):
        # As a date, the digits of a Unix time can be read in a way that nobody meant.
        if not text.isdecimal() and (time := datetime.fromisoformat(text.strip()).timestamp()) > 0:
            return time
    raise SetupError(f"the start time {text!r:.40} is not like 2027-01-15T08:00:00, or that with Z or +01:00")
