"""Which waiting frames live mode drops. The SDK and the worker each apply this to their own queue.

An ordinary frame is dropped for any newer one. Compressed video cannot be, because each picture needs
those before it, back to a keyframe. So only the end of a group of pictures is ever dropped.
"""

from collections import deque
from typing import Generic, TypeVar

import msgspec

from streamproc._protocol.codec import DECODE_ERRORS

T = TypeVar("T")

#: When a keyframe finds more than this much video waiting, that video is dropped. The time is long enough
#: for one call of a slow detector, after which a stream catches up by itself.
STALE_SECONDS = 0.8
#: With this many frames of video waiting, the rest of their group is dropped as it comes.
MAX_WAITING = 256
_MAP_MARKERS = frozenset([*range(0x82, 0x90), 0xDE, 0xDF])


class _VideoFields(msgspec.Struct, gc=False):
    """The fields by which a frame's data is known to be compressed video."""

    packets: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    keyframe: bool | None = None
    time: float | None = None


_read_video = msgspec.msgpack.Decoder(_VideoFields).decode


def _as_video(data: bytes | memoryview) -> _VideoFields | None:
    if not data or data[0] not in _MAP_MARKERS:
        return None
    try:
        video = _read_video(data)
    except DECODE_ERRORS:
        return None
    return video if video.keyframe is not None and len(video.packets) else None


class Shedder(Generic[T]):
    """Tracks the frames of one queue that may still be dropped."""

    def __init__(self) -> None:
        self._ordinary: T | None = None
        #: The waiting frames of video, each with its `time`.
        self._video: deque[tuple[T, float | None]] = deque()
        self._awaits_keyframe = False

    @property
    def waiting_video(self) -> int:
        return len(self._video)

    def add(self, frame: T, data: bytes | memoryview, keep: bool) -> list[T]:
        """The frames to drop now that this one has joined the queue, which may include itself."""
        dropped = [] if self._ordinary is None else [self._ordinary]
        self._ordinary = None
        if (video := _as_video(data)) is None:
            self._ordinary = None if keep else frame
            return dropped
        if video.keyframe:
            if self._is_stale(video.time):
                dropped += self.cut()
            self._awaits_keyframe = False
        if keep:
            self._video.clear()  # The kept frame cannot be decoded without them, so they stay too.
        elif self._awaits_keyframe or len(self._video) >= MAX_WAITING:
            self._awaits_keyframe = True
            dropped.append(frame)
        else:
            self._video.append((frame, video.time))
        return dropped

    def take(self, frame: T) -> None:
        """The frame has left the head of the queue."""
        if frame is self._ordinary:
            self._ordinary = None
        elif self._video and self._video[0][0] is frame:
            self._video.popleft()

    def cut(self) -> list[T]:
        """Give up the current group: the video that waits, and what comes before the next keyframe."""
        dropped = [frame for frame, _ in self._video]
        self._video.clear()
        self._awaits_keyframe = True
        return dropped

    def _is_stale(self, now: float | None) -> bool:
        oldest = self._video[0][1] if self._video else None
        if now is None or oldest is None or len(self._video) >= MAX_WAITING:
            return True
        return not 0 <= now - oldest <= STALE_SECONDS
