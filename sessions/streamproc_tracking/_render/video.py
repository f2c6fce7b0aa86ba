"""A video file of a stream's images with its tracks drawn on."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from streamproc.errors import BadFrame, SetupError
from streamproc.media import Decoder
from streamproc_tracking._render.drawing import TrackPainter

_TICK = Fraction(1, 60_000)
#: This only bounds memory. The server's own limit decides what is tracked.
_MAX_PIXELS = 2**28
_FRAGMENTS = {"movflags": "delay_moov+default_base_moof", "frag_duration": "1000000", "flush_packets": "1"}
_BT601 = 6


class VideoRenderer:
    """Writes an MP4 file, at the first image's size and with each frame at its own time."""

    def __init__(
        self, path: Path, fps: float, options: Mapping[str, Any] | None = None, *, fragmented: bool = False
    ) -> None:
        """Draws the lines and zones of `options`.

        A `fragmented` file plays while it grows, and after its writer has been killed.
        """
        self._path, self._fps = path, fps
        self._decoder, self._painter = Decoder(_MAX_PIXELS), TrackPainter(options or {})
        self._container = av.open(
            f"file:{path}", "w", "mp4", container_options=_FRAGMENTS if fragmented else {}
        )
        self._stream: Any = None
        self._start = 0.0
        self._ticks = -1
        self._failed = False

    def add(self, frame: Mapping[str, Any], result: Mapping[str, Any] | None) -> None:
        """A frame without a result is not shown. It is still decoded, since later packets refer to it."""
        if result is None and "packets" not in frame:
            return
        try:
            decoded = self._decoder.decode(frame)
        except BadFrame:
            return  # The handler's decoder refuses the same frames, and that is reported.
        if result is None:
            return
        if self._stream is None:
            self._stream, self._start = self._add_stream(*decoded.size), frame["time"]
        size = self._stream.codec_context.width, self._stream.codec_context.height
        image = Image.fromarray(decoded.rgb(size))
        self._painter.draw(
            image, result, frame["time"], (size[0] / decoded.size[0], size[1] / decoded.size[1])
        )
        picture = av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
        self._ticks = max(self._ticks + 1, round((frame["time"] - self._start) / _TICK))
        picture.pts, picture.time_base = self._ticks, _TICK
        self._encode(picture)

    def close(self) -> None:
        try:
            if self._stream is not None and not self._failed:
                self._encode(None)
            self._container.close()
        except av.FFmpegError as error:
            raise SetupError(f"cannot write {self._path}: {error.strerror}") from None

    def _add_stream(self, width: int, height: int) -> Any:
        codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
        options = {"preset": "veryfast", "crf": "21"} if codec == "libx264" else {"qmax": "4"}
        rate = Fraction(min(max(self._fps, 0.01), 1000)).limit_denominator(1001)
        stream: Any = self._container.add_stream(codec, rate, options)
        # Players want 4:2:0 colour, which needs even sizes.
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        encoder.time_base, encoder.thread_count = _TICK, 1
        # The conversion from RGB uses this matrix. Unless the file says so, players assume another for HD.
        encoder.colorspace = _BT601
        return stream

    def _encode(self, picture: av.VideoFrame | None) -> None:
        try:
            self._container.mux(self._stream.encode(picture))
        except av.FFmpegError as error:
            self._failed = True  # FFmpeg crashes on a packet that follows a failed write.
            raise SetupError(f"cannot write {self._path}: {error.strerror}") from None
