"""One opening of a video file, URL or webcam, and the packets that come from it."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from streamproc.errors import SetupError
from streamproc.media._containers import choose_track
from streamproc.media._input import liveness, start_time
from streamproc.media._input.address import NO_PICTURE_SECONDS, SourceAddress, is_end_of_response, reason_for
from streamproc.media._input.track import VideoTrack
from streamproc.media._input.truncation import TruncationCheck

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer


class VideoDemuxer:
    """Reads the video track's packets, and finds out whether the source is live.

    That may take a few seconds of reading ahead, unless an earlier connection found that it `was_live`.
    """

    def __init__(self, address: SourceAddress, container: InputContainer, was_live: bool = False) -> None:
        self._address, self._container = address, container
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
        self.format: str = container.format.name
        #: Whether the source is a playlist of segments, as in HLS.
        self.segmented = self.format in liveness.SEGMENTED_FORMATS
        self.start_time = start_time.of_video(container, stream)
        #: Set at the end of a recording that is cut off: where it ends, in words.
        self.truncated: str | None = None
        #: Seconds of video that were read ahead to judge the source's pace.
        self.head_start = 0.0
        self._unsized = address.is_http and not liveness.states_size(container)
        self._read_ahead: deque[Packet[Any]] = deque()
        self._error: Exception | None = None
        self._unread = self._demux()

        seconds = liveness.stated_seconds(container)
        self.length = (stream.frames or round(seconds * self.track.fps)) if seconds else None
        stated = liveness.is_live_by_header(address, container)
        self.live = stated is not False
        #: Set where only its pace tells whether the source is live.
        self.pace = liveness.PaceMeter(self.track, seconds) if stated is None else None
        if self.pace and not was_live:
            self._judge(self.pace)

    def _judge(self, pace: liveness.PaceMeter) -> None:
        for packet in self._unread:
            self._read_ahead.append(packet)
            if (live := pace.is_live()) is not None:
                self.live, self.length = live, None
                break
        else:
            # A camera may hang at any time. A download that stalls so soon is much rarer.
            self.live = isinstance(self._error, TimeoutError) or bool(pace.is_live(ended=True))
            self.length = len(self._read_ahead)
        self.head_start = pace.seconds
        if self.live and self.track.untimed:
            # Such video is timed by its arrival, and these packets would all seem to arrive at once.
            while any(each.is_keyframe for each in itertools.islice(self._read_ahead, 1, None)):
                self._read_ahead.popleft()

    def peek(self, position: int = 0) -> Packet[Any] | None:
        """The packet at that position, if there is one. It is read ahead, and `packets` still gives it."""
        self._read_ahead += itertools.islice(self._unread, max(position + 1 - len(self._read_ahead), 0))
        return self._read_ahead[position] if position < len(self._read_ahead) else None

    def packets(self) -> Iterator[Packet[Any]]:
        """The video track's packets. Raises `SetupError` if the source breaks."""
        while self._read_ahead:
            yield self._read_ahead.popleft()
        yield from self._unread
        if self._error is not None:
            whole = "" if self.live else " to its end"
            raise SetupError(f"cannot read {self._address.name}{whole}: {reason_for(self._error)}")

    def _demux(self) -> Iterator[Packet[Any]]:
        """Ends at an error too, which is kept until the packets before it have been given out."""
        import av

        with self._container:
            truncation = TruncationCheck(self._container, self._stream, self._address.source)
            seen_at = time.monotonic()
            while True:
                try:
                    for packet in self._container.demux():
                        truncation.add(packet)
                        if packet.size and packet.stream is self._stream:
                            if self.pace:
                                self.pace.add(packet)
                            yield packet
                            seen_at = time.monotonic()
                        elif self.live and time.monotonic() - seen_at > NO_PICTURE_SECONDS:
                            raise TimeoutError("it has stopped sending pictures")
                except BlockingIOError:
                    time.sleep(0.005)  # A Mac's camera raises this between frames.
                    continue
                except (av.FFmpegError, TimeoutError) as error:
                    if not (self._unsized and is_end_of_response(error)):
                        self._error = error
                break
            self.truncated = truncation.shortfall()
