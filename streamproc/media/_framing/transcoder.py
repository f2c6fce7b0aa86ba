"""Frames that hold a whole image each, for which the client decodes the video itself."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from streamproc.errors import BadFrame
from streamproc.media._decoding.image import Pixels, as_frame
from streamproc.media._decoding.packet_frame import ANY_SIZE
from streamproc.media._decoding.picture import DisplayTransform, Picture, Scalers
from streamproc.media._framing.timeline import VideoTimeline
from streamproc.media._input.track import InputPacket, PacketRun, VideoTrack

if TYPE_CHECKING:
    from av import VideoFrame

Frames = Iterator[dict[str, Any]]
#: Pictures in display order, each with the packet that brought it out of the decoder.
Decoded = Iterator[tuple["VideoFrame", InputPacket]]


class FrameRateCap:
    """Lets at most `max_fps` frames a second through, evenly."""

    def __init__(self, max_fps: float | None) -> None:
        self._period = 1 / max_fps if max_fps else 0.0
        self._due = -math.inf

    def admits(self, seconds: float) -> bool:
        # Containers round their timestamps, most to a millisecond.
        if self._period and seconds < self._due - min(1e-3, self._period / 10):
            return False
        on_time = seconds < self._due + self._period
        self._due = (self._due if on_time else seconds) + self._period
        return True


class JpegTranscoder:
    """Makes the frames of `video`."""

    def __init__(
        self,
        timeline: VideoTimeline,
        quality: int | None,
        max_fps: float | None = None,
        max_side: int | None = None,
    ) -> None:
        self._timeline, self._quality, self._max_side = timeline, quality, max_side
        self._rate = FrameRateCap(max_fps)
        self._scalers: Scalers = {}

    def frames(self, run: PacketRun) -> Frames:
        return self.encode(run.track, decode(run))

    def encode(self, track: VideoTrack, decoded: Decoded) -> Frames:
        for frame, arrival in decoded:
            times = self._timeline.tick(track, track.timestamp(frame), arrival)
            if not arrival.late and self._rate.admits(times["time"]):
                yield {"image": self.image(frame, track.transform(frame)), **times}

    def files(self, pictures: Iterator[tuple[bytes | Pixels, float]]) -> Frames:
        """The frames of image files. Each picture comes with the seconds for which it is shown."""
        # A fraction, so that the 30th picture at 30 a second is at 1 exactly.
        now = Fraction()
        for picture, seconds in pictures:
            if self._rate.admits(float(now)):
                if isinstance(picture, bytes):
                    image = self._shrink(picture)
                else:
                    image = self.image(as_frame(picture, ANY_SIZE), DisplayTransform())
                yield {"image": image, "time": float(now)}
            now += Fraction(seconds).limit_denominator()

    def _shrink(self, file: bytes) -> Any:
        # A file that cannot be read goes as it is, and the handler says what is wrong with it.
        with contextlib.suppress(BadFrame):
            if self._max_side is not None:
                frame = as_frame(file, ANY_SIZE)
                if max(frame.width, frame.height) > self._max_side:
                    return self.image(frame, DisplayTransform())
        return file

    def image(self, frame: VideoFrame, transform: DisplayTransform) -> Any:
        from PIL import Image

        picture = Picture(frame, transform, self._scalers)
        width, height = picture.size
        scale = min(1.0, (self._max_side or math.inf) / max(width, height))
        rgb = picture.rgb((max(1, round(width * scale)), max(1, round(height * scale))))
        if self._quality is None:
            return rgb
        jpeg = io.BytesIO()
        Image.fromarray(rgb).save(jpeg, "JPEG", quality=self._quality)
        return jpeg.getvalue()


def decode(run: PacketRun) -> Decoded:
    import av

    context, arrival = run.track.context, None
    for arrival in run.arrivals:
        try:
            yield from ((frame, arrival) for frame in context.decode(arrival.packet))
        except av.FFmpegError:  # One damaged packet costs a picture, as it does in a player.
            run.track.report_damage(arrival)
    if arrival is not None:
        with contextlib.suppress(av.FFmpegError):
            yield from ((frame, arrival) for frame in context.decode(None) if run.is_last())
        context.flush_buffers()
