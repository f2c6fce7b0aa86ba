"""One opening of a video file, URL or webcam: its track, and the packets that come from it."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from streamproc.errors import SetupError
from streamproc.media._containers import choose_track
from streamproc.media._decoding.packet_frame import MAX_ASPECT
from streamproc.media._decoding.picture import DisplayTransform
from streamproc.media._input import start_time
from streamproc.media._input.address import DEFAULT_FPS, SourceAddress, reason_for

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

_log = logging.getLogger("streamproc.media")

# These carry no timestamps. FFmpeg makes some up, at 25 frames a second unless the video states a rate.
_UNTIMED_FORMATS = {"mpjpeg", "image2", "image2pipe"}
# A raw stream that states a higher rate has given the rate of its clock, not its frame rate.
_MAX_STATED_FPS = 240
# A camera's encoder can hang while its sound or metadata go on, and then no read times out.
_NO_PICTURE_SECONDS = 30.0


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

    def timestamp(self, item: Packet[Any] | VideoFrame) -> float | None:
        ticks = item.dts if self._by_decode_time else item.pts
        return None if self.untimed or ticks is None or not self._unit else float(ticks * self._unit)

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
    #: When a live source delivered it, by the monotonic clock and in Unix seconds.
    at: float | None = None
    wall_time: float | None = None
    #: The reader is catching up: the packet has to be decoded, but its picture is not wanted.
    late: bool = False


@dataclass
class PacketRun:
    """Packets of one track with nothing missing between them."""

    track: VideoTrack
    arrivals: Iterator[InputPacket]


class VideoDemuxer:
    def __init__(self, address: SourceAddress) -> None:
        self._address = address
        self._container = container = address.open()
        try:
            # FFmpeg would play a text file, as a terminal's screen.
            if container.format.name == "tty":
                raise LookupError("it has no video")
            self._stream = stream = cast("VideoStream", choose_track(container, "video", address.track))
            if stream.codec_context is None:
                raise LookupError("FFmpeg has no decoder for its video")
        except LookupError as error:
            container.close()
            raise SetupError(f"cannot read {address.name}: {error}") from None
        self.track = VideoTrack(container, stream, address)
        seconds = (container.duration or 0) / 1e6
        # A URL that states a duration is a recording.
        self.live = address.is_webcam or ("://" in address.source and not seconds)
        self.length = None if self.live else stream.frames or round(seconds * self.track.fps) or None
        self.start_time = None if self.live else start_time.of_video(container, stream)
        #: Set at the end of a recording that is shorter than it says: the seconds read and stated.
        self.truncated: tuple[float, float] | None = None

    def packets(self) -> Iterator[Packet[Any]]:
        """The video track's packets. Raises `SetupError` if the source breaks."""
        import av

        with self._container:
            truncation = _TruncationCheck(self._container, self._stream, self._address.source)
            seen_at = time.monotonic()
            while True:
                try:
                    for packet in self._container.demux():
                        if not self.live:
                            truncation.add(packet)
                        if packet.size and packet.stream is self._stream:
                            yield packet
                            seen_at = time.monotonic()
                        elif self.live and time.monotonic() - seen_at > _NO_PICTURE_SECONDS:
                            raise SetupError(f"{self._address.name} has stopped sending pictures")
                    break
                except BlockingIOError:
                    time.sleep(0.005)  # A Mac's camera raises this between frames.
                except av.FFmpegError as error:
                    whole = "" if self.live else " to its end"
                    raise SetupError(
                        f"cannot read {self._address.name}{whole}: {reason_for(error)}"
                    ) from None
            self.truncated = truncation.shortfall()


class _TruncationCheck:
    """Compares how far a recording's packets reach with the length that its header states."""

    def __init__(self, container: InputContainer, stream: VideoStream, source: str) -> None:
        names = container.format.name.split(",")
        self._stated = 0.0  # It stays 0 for formats whose length FFmpeg only estimates.
        if "avi" in names and not _is_whole_avi(source):
            self._stated = float(stream.frames * (stream.time_base or 0))
        elif {"mp4", "matroska", "flv", "asf"} & set(names):
            self._stated = (container.duration or 0) / 1e6
        self._stream, self._stated_packets = stream, stream.frames
        self._packets = 0
        self._reached = self._longest_step = 0.0

    def add(self, packet: Packet[Any]) -> None:
        # Sound counts too, since it may go on after the last picture. A timecode track does not, since its
        # one packet spans the whole file.
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is None or not packet.size or packet.stream.type == "data":
            return
        unit = packet.time_base
        end = (ticks + (packet.duration or 0)) * unit.numerator / unit.denominator
        if self._packets:
            self._longest_step = max(self._longest_step, end - self._reached)
        self._packets += packet.stream is self._stream
        self._reached = max(self._reached, end)

    def shortfall(self) -> tuple[float, float] | None:
        all_there = 0 < self._stated_packets <= self._packets
        if all_there or self._reached + self._longest_step + 1 >= self._stated:
            return None
        return self._reached, self._stated


def _is_whole_avi(source: str) -> bool:
    """Whether the file is as large as its RIFF headers say.

    The count of packets cannot tell, because an AVI's frame count includes repeats that have no packet.
    """
    if not os.path.isfile(source):
        return False
    size, at = os.path.getsize(source), 0
    with open(source, "rb") as file:
        while (header := file.read(8)).startswith(b"RIFF"):
            at = file.seek(at + 8 + int.from_bytes(header[4:], "little"))
    return at <= size
