"""What `track` reads frames from."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

from streamproc import Client, Error, media
from streamproc.commands import shown
from streamproc_tracking._runner.mot import read_detections

Mode = Literal["live", "lossless"]


@dataclasses.dataclass(frozen=True)
class TrackSource:
    name: str
    frames: Iterable[dict[str, Any]]
    fps: float
    length: int | None = None
    mode: Mode = "lossless"
    #: A camera's footage cannot be read again, whatever mode it is tracked in.
    is_camera: bool = False
    close: Callable[[], None] = lambda: None

    def limited(self, count: int | None, mode: Mode | None) -> "TrackSource":
        length = min(count, self.length or count) if count else self.length
        frames = itertools.islice(self.frames, count)
        return dataclasses.replace(self, frames=frames, length=length, mode=mode or self.mode)


def takes_packets(client: Client) -> bool:
    """Whether the server's handler decodes video. The first release's did not, and had no `detected`."""
    with client.session("tracking") as session:
        try:
            return "detected" in session.submit({"detections": []}).result()
        except Error:
            return False


def may_be_live(name: str) -> bool:
    return "://" in name or name.isdecimal() or name.startswith(("/dev/", "video="))


def video(
    name: str, *, packets: bool, fps: float | None, track: int | str | None, retry_for: float
) -> TrackSource:
    read = media.packets if packets else media.video
    frames = read(name, fps=fps, track=track, reconnect_for=retry_for, wait=retry_for > 0)
    is_camera = frames.mode == "live"
    return TrackSource(shown(name), frames, frames.fps, frames.length, frames.mode, is_camera, frames.close)


def detections(name: str, fps: float) -> TrackSource:
    boxes = read_detections(name)
    return TrackSource(
        shown(name), ({"detections": rows, "time": n / fps} for n, rows in enumerate(boxes)), fps
    )
