"""Frames from video files, folders of images, webcams and network cameras."""

from __future__ import annotations

import functools
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

from streamproc.errors import SetupError
from streamproc.media._framing import intra_refresh
from streamproc.media._framing.packetizer import Packetizer
from streamproc.media._framing.timeline import VideoTimeline
from streamproc.media._framing.transcoder import Frames, JpegTranscoder
from streamproc.media._input import image_files, start_time
from streamproc.media._input.address import DEFAULT_FPS, SourceAddress, SourceUnreachable
from streamproc.media._input.demuxer import VideoDemuxer
from streamproc.media._input.image_files import ImageFile
from streamproc.media._input.live_reader import LiveReader
from streamproc.media._input.opening import Connection, open_source
from streamproc.media._input.packet_queue import PacketQueue
from streamproc.media._input.track import InputPacket, PacketRun

_log = logging.getLogger("streamproc.media")

#: Longer than nearly every camera's wait for a keyframe.
_FIRST_PICTURE_SECONDS = 15.0
_NO_PICTURE = "%s has sent %g s of video without a picture that can be decoded; does it send keyframes?"


def video(
    source: str | int | os.PathLike[str],
    *,
    quality: int | None = 90,
    fps: float | None = None,
    reconnect_for: float = 60.0,
    wait: bool = False,
    track: int | str | None = None,
    max_fps: float | None = None,
    max_side: int | None = None,
) -> VideoSource:
    """Open a source of `{"image", "time"}` frames. A live source's also have `wall_time`.

    `source` is a video file, an image, a folder of images, a URL (RTSP, HTTP...) or a webcam's number.
    Video is shown as a player would, and sent as JPEG of the given `quality`, or as RGB arrays with None.
    Image files of one picture are sent as they are. `fps` is the rate of a source that has no timestamps, or
    at which a snapshot URL is polled. `track` is a number from 0 or a language. `max_fps` leaves frames out,
    and `max_side` shrinks larger pictures.

    A live source that breaks is tried again for `reconnect_for` seconds, which may be `math.inf`. With
    `wait`, so is one that is down at the start. A source that cannot be read raises `SetupError`.
    """
    _check_positive(fps=fps, max_fps=max_fps, max_side=max_side)
    transcoder = JpegTranscoder(VideoTimeline(), quality, max_fps, max_side)
    return VideoSource(
        SourceAddress.of(source, fps, track),
        reconnect_for,
        wait,
        transcoder.frames,
        transcoder,
        max_fps or math.inf,
    )


def packets(
    source: str | int | os.PathLike[str],
    *,
    quality: int | None = 90,
    fps: float | None = None,
    reconnect_for: float = 60.0,
    wait: bool = False,
    track: int | str | None = None,
) -> VideoSource:
    """Like `video`, but H.264 and H.265 are sent as they are, for a handler's `Decoder`.

    There is still one frame for each picture, in display order. Other sources give `video`'s frames.
    """
    _check_positive(fps=fps)
    transcoder = JpegTranscoder(timeline := VideoTimeline(), quality)
    return VideoSource(
        SourceAddress.of(source, fps, track),
        reconnect_for,
        wait,
        Packetizer(timeline, transcoder).frames,
        transcoder,
    )


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise SetupError(f"{name} must be above 0, not {value}")


class VideoSource:
    """An iterator of frames, and what is known of their source."""

    def __init__(
        self,
        address: SourceAddress,
        reconnect_for: float,
        wait: bool,
        from_keyframe: Callable[[PacketRun], Frames],
        transcoder: JpegTranscoder,
        max_fps: float = math.inf,
    ) -> None:
        #: The source without a URL's secrets, for messages.
        self.name = address.name
        #: The session mode that suits the source: "live" for a camera, "lossless" for a recording.
        self.mode: Literal["live", "lossless"] = "lossless"
        #: When a recording began, in Unix seconds, if its metadata says. None for a live source.
        self.start_time: float | None = None
        self._closed = threading.Event()
        self._queue: PacketQueue | None = None
        self._max_fps = max_fps
        from_run = functools.partial(intra_refresh.frames, transcoder=transcoder, from_keyframe=from_keyframe)
        fps, length = address.fps or DEFAULT_FPS, None
        opened = image_files.image_files(address.source) or _open(address, wait)
        if isinstance(opened, list | bytes):
            files: Sequence[ImageFile] = opened if isinstance(opened, list) else [opened]
            length, self.start_time = image_files.expected_length(files), start_time.of_image(files[0])
            fps = image_files.nominal_fps(files, self.name, address.fps)
            self._frames = transcoder.files(image_files.pictures(files, self.name, address.fps))
        elif isinstance(opened, VideoDemuxer) and not opened.live:
            fps, length, self.start_time = opened.track.fps, opened.length, opened.start_time
            self._frames = _read_recording(opened, from_run)
        else:
            fps = fps if isinstance(opened, SourceUnreachable) else opened.track.fps
            self.mode, self._queue = "live", LiveReader(address, opened, reconnect_for).queue
            self._frames = _read_live(self._queue, from_run)
            weakref.finalize(self, self._queue.close)
        #: The nominal rate. Each frame has its own time.
        self.fps = min(fps, max_fps)
        #: How many frames to expect, where the source says.
        self.length = length and math.ceil(length * (self.fps / fps))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if self._closed.is_set():
            self._frames = iter(())
        frame = next(self._frames)
        if self._queue is not None and self._queue.fps:
            self.fps = min(self._queue.fps, self._max_fps)
        return frame

    def close(self) -> None:
        """End the frames after the one being read. Safe to call from any thread."""
        self._closed.set()
        if self._queue is not None:
            self._queue.close()


def _open(address: SourceAddress, wait: bool) -> Connection | bytes | SourceUnreachable:
    try:
        return open_source(address)
    except SourceUnreachable as error:
        if not wait:
            raise
        return error


def _read_live(queue: PacketQueue, from_run: Callable[[PacketRun], Frames]) -> Frames:
    """The frames of each run in turn, with a warning if the first packets give no picture."""
    began: float | None = None
    settled = False

    def watched(run: PacketRun) -> Iterator[InputPacket]:
        nonlocal began, settled
        for arrival in run.arrivals:
            if not settled and arrival.at is not None:
                began = began or arrival.at
                if settled := arrival.at - began >= _FIRST_PICTURE_SECONDS:
                    _log.warning(_NO_PICTURE, run.track.name, _FIRST_PICTURE_SECONDS)
            yield arrival

    for run in queue.runs():
        for frame in from_run(PacketRun(run.track, watched(run), run.is_last)):
            settled = True
            yield frame


def _read_recording(demuxer: VideoDemuxer, from_run: Callable[[PacketRun], Frames]) -> Frames:
    name, frame = demuxer.track.name, None
    for frame in from_run(PacketRun(demuxer.track, map(InputPacket, demuxer.packets()))):
        yield frame
    if frame is None:
        raise SetupError(f"cannot read {name}: none of its frames can be decoded")
    if demuxer.truncated:
        _log.warning("%s is cut off: it ends %s", name, demuxer.truncated)
