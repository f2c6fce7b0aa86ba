"""Joining H.264 or H.265 video that has no keyframes.

With intra refresh, an encoder renews one strip of each picture and never a whole one. H.264 usually marks
where a sweep begins, and those packets count as keyframes. H.265 encoders often mark nothing, and x265's
sweep is not exact: each one only reduces the error. A `Decoder` could not start again from such a packet
without spoiling the picture. So this video is decoded here, without a break, until a keyframe comes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from streamproc.media._decoding.packet_frame import CODECS
from streamproc.media._framing.transcoder import Decoded, Frames, JpegTranscoder, decode
from streamproc.media._input.track import InputPacket, PacketRun

if TYPE_CHECKING:
    from av import VideoFrame

# How much video to search for a keyframe first. A camera's search is shorter, since it takes real time.
_LIVE_SECONDS, _RECORDED_SECONDS = 3, 20
# A scene has some middle grey of its own, so the end of a sweep cannot be seen. It is estimated from the
# time that the sweep has taken to leave this share of the picture.
_NEARLY_WHOLE, _WAIT_FACTOR = 0.15, 1.8
_MIN_WAIT_PICTURES = 12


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
    """The pictures from when the first sweep is over."""
    first_whole = math.inf
    with run.track.showing_incomplete_pictures():
        for count, (picture, arrival) in enumerate(decode(run), 1):
            if first_whole == math.inf and _share_missing(picture) < _NEARLY_WHOLE:
                first_whole = max(_WAIT_FACTOR * count, _MIN_WAIT_PICTURES)
            if count >= first_whole:
                yield picture, arrival
            else:
                run.track.report_damage(arrival)


def _share_missing(picture: VideoFrame) -> float:
    """How much of the picture still has the middle grey that FFmpeg puts in place of missing references."""
    size = max(picture.width // 8, 1), max(picture.height // 8, 1)
    planes = picture.reformat(*size, "yuv444p", interpolation="AREA").to_ndarray().astype(np.int16)
    return float((np.abs(planes - 128) <= 1).all(axis=0).mean())
