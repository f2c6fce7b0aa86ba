"""A video track, and its packets on their way from the demuxer."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from streamproc.media._decoding.packet_frame import MAX_ASPECT
from streamproc.media._decoding.picture import DisplayTransform
from streamproc.media._input.address import DEFAULT_FPS, SourceAddress

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

_log = logging.getLogger("streamproc.media")

# These carry no timestamps. FFmpeg makes some up, at 25 frames a second unless the video states a rate.
_UNTIMED_FORMATS = {"mpjpeg", "image2", "image2pipe"}
# A raw stream or a camera that states a higher rate has given the rate of its clock, not its frame rate.
_MAX_STATED_FPS = 240


class VideoTrack:
    """What is known of an open video track. It can be used after its container is closed."""

    def __init__(self, container: InputContainer, stream: VideoStream, address: SourceAddress) -> None:
        import av

        self.name = address.name
        self._damaged = False
        self.context: Any = stream.codec_context
        self.context.thread_count = 2
        self.codec: str = self.context.codec.canonical_name
        self.extradata: bytes | None = self.context.extradata
        form = container.format
        self.untimed = (
            bool(form.flags & cast(int, av.format.Flags.no_timestamps.value))
            or form.name in _UNTIMED_FORMATS
            or form.name.endswith("_pipe")
        )
        rates = [stream.guessed_rate, stream.average_rate, address.fps]
        if self.untimed:
            stated = [self.context.framerate, *rates]
            rates = [address.fps, *(rate for rate in stated if rate and rate <= _MAX_STATED_FPS)]
        elif form.name == "rtsp":
            rates = [rate for rate in rates if rate and rate <= _MAX_STATED_FPS]
        self.fps = float(next(filter(None, rates), DEFAULT_FPS))
        #: AVI stores only when a picture is decoded. FFmpeg's guess at when it is shown jumps about.
        self._by_decode_time = form.name == "avi"
        self._unit = stream.time_base
        # A pixel aspect that the container states wins. The codec's is read later, since it may change.
        differs = stream.sample_aspect_ratio != self.context.sample_aspect_ratio
        self._aspect = stream.sample_aspect_ratio if differs else None

    def report_damage(self, arrival: InputPacket) -> None:
        """Warn once for a recording. A camera gets no warning, since it is usually joined in mid-group."""
        if arrival.at is None and not self._damaged:
            _log.warning("%s has pictures that cannot be decoded, which are left out", self.name)
            self._damaged = True

    @contextlib.contextmanager
    def showing_incomplete_pictures(self) -> Iterator[None]:
        """Makes the context output pictures whose references are missing, and resets it afterwards."""
        from av.codec.context import Flags2

        flags = self.context.flags2
        self.context.flags2 = flags | Flags2.show_all
        try:
            yield
        finally:
            self.context.flags2 = flags
            self.context.flush_buffers()

    def timestamp(self, item: Packet[Any] | VideoFrame) -> float | None:
        ticks = item.dts if self._by_decode_time else item.pts
        return None if self.untimed or ticks is None or not self._unit else float(ticks * self._unit)

    def set_timestamp(self, packet: Packet[Any], seconds: float) -> None:
        assert self._unit
        ticks = round(seconds / self._unit)
        packet.pts, packet.dts = ticks, ticks if self._by_decode_time else None

    def transform(self, frame: VideoFrame) -> DisplayTransform:
        """How a player shows a picture that this track's context has just decoded."""
        from av.sidedata.sidedata import SideDataContainer

        aspect = float(self._aspect or self.context.sample_aspect_ratio or 1)
        aspect = aspect if 1 / MAX_ASPECT <= aspect <= MAX_ASPECT else 1.0
        # `frame.side_data` makes a reference cycle, which keeps the pixels until the garbage collector runs.
        matrix = cast(Any, SideDataContainer)(frame).get("DISPLAYMATRIX")
        if matrix is None:
            return DisplayTransform(aspect)
        # The matrix shows the stored point (x, y) at (a x + c y, b x + d y), with y pointing down.
        a, b, _, c, d = memoryview(matrix).cast("i")[:5]
        turns = (0 if d >= 0 else 2) if abs(d) >= abs(c) else (1 if c > 0 else 3)
        return DisplayTransform(aspect, mirror=a * d < b * c, turns=turns)


@dataclass(slots=True)
class InputPacket:
    packet: Packet[Any]
    #: When a live source's packet is due, by the monotonic clock and in Unix seconds.
    at: float | None = None
    wall_time: float | None = None
    #: The reader is catching up: the packet has to be decoded, but its picture is not wanted.
    late: bool = False


@dataclass
class PacketRun:
    """Packets of one track with nothing missing between them."""

    track: VideoTrack
    arrivals: Iterator[InputPacket]
    #: Once the packets have run out, tells whether the source has ended. If a camera was only interrupted,
    #: the pictures that a decoder still holds back are too old to be worth sending.
    is_last: Callable[[], bool] = lambda: True
