"""Telling a camera from a recording.

A recording that is taken for a camera would be read again whenever it ends. A camera that is taken for a
recording would not be reconnected. Most sources say which they are. Over HTTP, with no length, both can look
the same, and only their pace differs: a camera cannot send video faster than it films it.
"""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

from streamproc.media._input.address import SourceAddress
from streamproc.media._input.track import VideoTrack

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer

#: The length with which many cameras announce a response that never ends.
_ENDLESS_SIZE = 2**31 - 1
#: The count of frames in an AVI that is still being written.
_ENDLESS_FRAMES = 2**30
#: Formats whose playlist names segments. They have a duration once the playlist is closed.
SEGMENTED_FORMATS = ("hls", "dash")
# A relay starts a new viewer with what it has buffered since a keyframe, which is less than this.
_MAX_BUFFERED_SECONDS, _MAX_BUFFERED_BYTES = 20.0, 48 * 2**20
# The relay's buffer arrives in the first moment. After that, the pace is measured in windows.
_SETTLE_SECONDS, _WINDOW_SECONDS = 0.25, 2.0
# Video that comes so many times faster than real time is not being filmed.
_DOWNLOAD_SPEED = 1.5
# Video without timestamps is measured at a rate that few cameras pass.
_UNTIMED_FPS = 120
_LONGEST_STEP_SECONDS, _PACE_TOLERANCE = 2.0, 0.15


def is_live_by_header(address: SourceAddress, container: InputContainer) -> bool | None:
    """None where only the pace can tell."""
    form, seconds = container.format.name, stated_seconds(container)
    if address.is_webcam:
        return True
    if form in SEGMENTED_FORMATS:
        return not seconds
    if not address.is_remote or states_size(container):
        return False
    if form == "mpjpeg" or container.size == _ENDLESS_SIZE:
        return True
    # An MP4's header may describe its first fragment only, so a short duration proves nothing.
    if seconds > _MAX_BUFFERED_SECONDS:
        return False
    return None if address.is_http or "mp4" in form else not seconds


def states_size(container: InputContainer) -> bool:
    return (container.size or 0) > 0 and not _has_placeholder_size(container)


def stated_seconds(container: InputContainer) -> float:
    """The duration, or 0 where what FFmpeg reports is not the length of a whole recording."""
    form, frames = container.format.name, max(each.frames for each in container.streams)
    # FFmpeg estimates a duration from a placeholder size. For a fragmented MP4 whose end it cannot see, it
    # gives the time of the last fragment that it has probed, by a camera's clock that may have run for days.
    estimated = form in ("mpegts", "flv") and _has_placeholder_size(container)
    unfinished = "mp4" in form and not frames and not states_size(container)
    if estimated or unfinished or frames >= _ENDLESS_FRAMES:
        return 0.0
    return max(container.duration or 0, 0) / 1e6


def _has_placeholder_size(container: InputContainer) -> bool:
    """Whether the size is one such as 2147483647 or 999999999, which a file has only by chance."""
    size = container.size or 0
    return size > 10**6 and any(size % unit in (0, unit - 1) for unit in (2**24, 10**7))


class PaceMeter:
    """Compares the video that has come over one connection with the time that it took."""

    def __init__(self, track: VideoTrack, stated_seconds: float) -> None:
        self._track, self._stated_seconds = track, stated_seconds
        #: Of video so far.
        self.seconds = 0.0
        self._bytes, self._newest = 0, -math.inf
        self._began = self._now = time.monotonic()
        self._longest_silence = 0.0
        #: The time and the seconds of video when the first burst was over, and when this window began.
        self._settled = self._window = (self._began + _SETTLE_SECONDS, 0.0)

    def add(self, packet: Packet[Any]) -> None:
        now = time.monotonic()
        self._longest_silence, self._now = max(self._longest_silence, now - self._now), now
        self._bytes += packet.size
        if self._track.untimed:
            self.seconds += 1 / _UNTIMED_FPS
        elif (timestamp := self._track.timestamp(packet)) is not None:
            # A small step back is a B-frame. A leap of the camera's clock counts as one picture.
            step = timestamp - self._newest
            if not -1 <= step <= 0:
                self.seconds += step if 0 < step <= _LONGEST_STEP_SECONDS else 1 / self._track.fps
                self._newest = timestamp
        if now < self._settled[0]:
            self._settled = self._window = (self._settled[0], self.seconds)

    def is_live(self, *, ended: bool = False) -> bool | None:
        """None while more packets are needed to tell."""
        ahead = self.seconds - (self._now - self._began)
        if ahead > _MAX_BUFFERED_SECONDS or self._bytes > _MAX_BUFFERED_BYTES:
            return False
        elapsed, seconds = self._since(self._window)
        if elapsed >= (_SETTLE_SECONDS if ended else _WINDOW_SECONDS):
            # A source that states a duration is live only if it goes on beyond that.
            beyond = not self._stated_seconds or self.seconds > self._stated_seconds + 0.5
            if beyond and seconds < _DOWNLOAD_SPEED * elapsed:
                return True
            self._window = (self._now, self.seconds)
        return False if ended else None

    @property
    def kept_real_time(self) -> bool:
        """False for a download that was too slow to be known for one, unless it had a camera's very pace."""
        elapsed, seconds = self._since(self._settled)
        tolerance = _PACE_TOLERANCE * elapsed + 2 * self._longest_silence
        return self._track.untimed or elapsed <= 0 or abs(elapsed - seconds) <= tolerance

    def _since(self, mark: tuple[float, float]) -> tuple[float, float]:
        """The time that has passed since the mark, and the seconds of video that have come."""
        return self._now - mark[0], self.seconds - mark[1]
