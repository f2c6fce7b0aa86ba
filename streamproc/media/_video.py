"""Frames from video files, folders of images, webcams and network cameras."""

from __future__ import annotations

import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from streamproc.errors import SetupError
from streamproc.media._framing.packetizer import Packetizer
from streamproc.media._framing.timeline import VideoTimeline
from streamproc.media._framing.transcoder import JpegTranscoder
from streamproc.media._input import start_time
from streamproc.media._input.address import DEFAULT_FPS, SourceAddress, SourceUnreachable
from streamproc.media._input.demuxer import InputPacket, PacketRun, VideoDemuxer
from streamproc.media._input.image_files import SUFFIXES, images_in
from streamproc.media._input.live_reader import LiveReader

_log = logging.getLogger("streamproc.media")

Frames = Iterator[dict[str, Any]]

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
    Image files are sent as they are. `fps` is the rate of a source that has no timestamps, and `track` a
    number from 0 or a language. `max_fps` leaves frames out, and `max_side` shrinks larger pictures.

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
        transcoder.files,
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
        transcoder.files,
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
        from_run: Callable[[PacketRun], Frames],
        from_files: Callable[[list[Path], float], Frames],
        max_fps: float = math.inf,
    ) -> None:
        #: The source without its password and query, for messages.
        self.name = address.name
        #: The session mode that suits the source: "live" for a camera, "lossless" for a recording.
        self.mode: Literal["live", "lossless"] = "lossless"
        #: When a recording began, in Unix seconds, if its metadata says. None for a live source.
        self.start_time: float | None = None
        self._closed = threading.Event()
        self._live_reader: LiveReader | None = None
        self._max_fps = max_fps
        fps, length = address.fps or DEFAULT_FPS, None
        if paths := _image_files(address.source):
            length, self._frames = len(paths), from_files(paths, fps)
            self.start_time = start_time.of_image(paths[0])
        else:
            opened = _open(address, wait)
            if isinstance(opened, VideoDemuxer):
                fps, length = opened.track.fps, opened.length
                self.start_time = opened.start_time
            if isinstance(opened, VideoDemuxer) and not opened.live:
                self._frames = _read_recording(opened, from_run)
            else:
                self.mode, self._live_reader = "live", LiveReader(address, opened, reconnect_for)
                self._frames = _read_live(self._live_reader, from_run)
                weakref.finalize(self, self._live_reader.close)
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
        if self._live_reader is not None and self._live_reader.fps:
            self.fps = min(self._live_reader.fps, self._max_fps)
        return frame

    def close(self) -> None:
        """End the frames after the one being read. Safe to call from any thread."""
        self._closed.set()
        if self._live_reader is not None:
            self._live_reader.close()


def _image_files(source: str) -> list[Path]:
    path = Path(source)
    if source and os.path.isdir(path):
        return images_in(path)
    # An AVIF file by itself may be a film, so it is left to FFmpeg.
    return [path] if path.suffix.lower() in SUFFIXES - {".avif"} and os.path.isfile(path) else []


def _open(address: SourceAddress, wait: bool) -> VideoDemuxer | SourceUnreachable:
    try:
        return VideoDemuxer(address)
    except SourceUnreachable as error:
        if not wait:
            raise
        return error


def _read_live(reader: LiveReader, from_run: Callable[[PacketRun], Frames]) -> Frames:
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

    for run in reader.runs():
        for frame in from_run(PacketRun(run.track, watched(run))):
            settled = True
            yield frame


def _read_recording(demuxer: VideoDemuxer, from_run: Callable[[PacketRun], Frames]) -> Frames:
    name, frame = demuxer.track.name, None
    for frame in from_run(PacketRun(demuxer.track, map(InputPacket, demuxer.packets()))):
        yield frame
    if frame is None:
        raise SetupError(f"cannot read {name}: none of its frames can be decoded")
    if demuxer.truncated:
        _log.warning("%s is cut off: it ends after %.1f of its %.1f seconds", name, *demuxer.truncated)
