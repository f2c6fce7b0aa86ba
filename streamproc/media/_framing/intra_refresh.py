"""Joining H.264 or H.265 video that has no keyframes.

With intra refresh, an encoder renews one strip of each picture and never a whole one. H.264 usually marks
where a sweep begins, and those packets count as keyframes. H.265 encoders often mark nothing, and x265's
sweep is not exact: each one only reduces the error. A `Decoder` could not start again from such a packet
without spoiling the picture. So this video is decoded here, without a break, until a keyframe comes.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamproc.media._decoding.packet_frame import CODECS
from streamproc.media._framing.transcoder import Decoded, Frames, JpegTranscoder, decode
from streamproc.media._input.track import InputPacket, PacketRun

if TYPE_CHECKING:
    from av import VideoFrame

# How much video to search for a keyframe first. A camera's search is shorter, since it takes real time.
_LIVE_SECONDS, _RECORDED_SECONDS = 3, 20
# A scene may have some middle grey of its own, so the grey counts as gone below this share of the picture.
_MAX_GREY_SHARE = 0.15
# Two decoders agree once their difference has fallen to this share of what it was at first. H.265 is
# allowed more, since x265 leaves a part of the error at each sweep.
_AGREEMENT = {"h264": 0.05, "hevc": 0.3}


def frames(
    run: PacketRun, transcoder: JpegTranscoder, from_keyframe: Callable[[PacketRun], Frames]
) -> Frames:
    """The run's frames: by `from_keyframe`, and before that as images if no keyframe comes for long."""
    track, arrivals = run.track, run.arrivals
    searched: list[InputPacket] = []
    keyframe: list[InputPacket] = []

    def before_keyframe() -> Iterator[InputPacket]:
        for arrival in arrivals:
            if arrival.packet.is_keyframe:
                keyframe.append(arrival)
                return
            yield arrival

    if track.codec in CODECS:
        unkeyed = before_keyframe()
        for arrival in unkeyed:
            searched.append(arrival)
            if len(searched) >= track.fps * (_RECORDED_SECONDS if arrival.at is None else _LIVE_SECONDS):
                break
        if searched and not keyframe:
            for arrival in searched[:-1]:
                arrival.late = arrival.at is not None
            head = PacketRun(
                track, itertools.chain(searched, unkeyed), lambda: bool(keyframe) or run.is_last()
            )
            yield from transcoder.encode(track, _whole_pictures(head))
            searched.clear()
    yield from from_keyframe(PacketRun(track, itertools.chain(searched, keyframe, arrivals), run.is_last))


def _whole_pictures(run: PacketRun) -> Decoded:
    """The pictures from when they no longer depend on the video before the run.

    FFmpeg puts middle grey in place of the missing past. With intra refresh the grey goes, but in ordinary
    video it can go too, as when the light changes. So once it has gone, a second decoder starts again from
    grey. Only if pictures are being renewed do the two decoders come to agree.
    """
    import av

    second: Any = av.CodecContext.create(run.track.codec, "r")
    second.extradata, second.thread_count = run.track.extradata, 1
    second.options = {"flags2": "+showall"}
    second_pictures: list[VideoFrame] = []

    def to_both() -> Iterator[InputPacket]:
        for arrival in run.arrivals:
            if second is not None:
                with contextlib.suppress(av.FFmpegError):
                    second_pictures[:] = second.decode(arrival.packet)[-1:]
            yield arrival

    first_difference = None
    with run.track.showing_incomplete_pictures():
        decoded = decode(PacketRun(run.track, to_both(), run.is_last))
        for picture, arrival in decoded:
            run.track.report_damage(arrival)
            if first_difference is None:
                from_grey = np.abs(_thumbnail(picture) - 128)
                if (from_grey <= 1).all(axis=0).mean() < _MAX_GREY_SHARE:
                    first_difference = from_grey.mean()
                    second.flush_buffers()
            elif second_pictures:
                difference = np.abs(_thumbnail(picture) - _thumbnail(second_pictures[0])).mean()
                if difference < _AGREEMENT[run.track.codec] * first_difference:
                    break
        second = None
        yield from decoded


def _thumbnail(picture: VideoFrame) -> NDArray[np.int16]:
    return picture.reformat(48, 32, "yuv444p", interpolation="AREA").to_ndarray().astype(np.int16)
