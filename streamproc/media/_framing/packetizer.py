"""Frames that hold the source's own packets, with JPEGs for whatever a `Decoder` would refuse."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator

from streamproc.errors import BadFrame
from streamproc.media._decoding.gop import TOO_LONG, GopDecoder, GroupOfPictures
from streamproc.media._decoding.packet_frame import ANY_SIZE, CODECS
from streamproc.media._framing.access_units import AccessUnitReader
from streamproc.media._framing.reordering import OutputPicture, sequences
from streamproc.media._framing.timeline import VideoTimeline
from streamproc.media._framing.transcoder import Frames, JpegTranscoder
from streamproc.media._input.track import PacketRun, VideoTrack

_log = logging.getLogger("streamproc.media")


class Packetizer:
    """Makes the frames of `packets`."""

    def __init__(self, timeline: VideoTimeline, transcoder: JpegTranscoder) -> None:
        self._timeline, self._transcoder = timeline, transcoder
        self._index = itertools.count()
        self._reader: AccessUnitReader | None = None
        self._warned = False

    def frames(self, run: PacketRun) -> Frames:
        track, arrivals = run.track, run.arrivals
        if track.codec in CODECS:
            if self._reader is None or self._reader.track is not track:
                self._reader = AccessUnitReader(track)
            reader = self._reader
            if not reader.interlaced:
                for pictures in sequences(reader.units(arrivals), run.is_last):
                    yield from self._send(track, pictures)
                if not reader.interlaced:
                    return
                self._warn(track, "it is interlaced")
                arrivals = itertools.chain([reader.interlaced], arrivals)
        yield from self._transcoder.frames(PacketRun(track, arrivals, run.is_last))

    def _send(self, track: VideoTrack, pictures: Iterator[OutputPicture]) -> Frames:
        """One sequence's frames. Once a group passes a `Decoder`'s limits, the rest of it goes as JPEGs."""
        group, gop_decoder = None, None
        for timestamp, arrival, frame in pictures:
            times = self._timeline.tick(track, timestamp, arrival)
            if frame is None:
                continue
            if group is None:
                group, transform = GroupOfPictures.starting_at(frame), frame.transform
                if frame.open is not None:
                    next(self._index)  # A gap in the index makes a `Decoder` start a new group.
            if gop_decoder is None and not group.has_room(frame):
                self._warn(track, TOO_LONG)
                gop_decoder = GopDecoder(group, ANY_SIZE)
            group.add(frame)
            if gop_decoder is None:
                group.forget_old_packets()
                frame.index = next(self._index)
                yield frame.as_map() | times
                continue
            try:
                yield {
                    "image": self._transcoder.image(gop_decoder.picture(group.taken - 1), transform),
                    **times,
                }
            except BadFrame:
                group.taken -= 1  # One damaged packet costs a picture, as it does in a player.
                track.report_damage(arrival)
            gop_decoder.forget_decoded_packets()

    def _warn(self, track: VideoTrack, reason: str) -> None:
        if not self._warned:
            _log.warning("%s is sent as JPEGs, which costs more: %s", track.name, reason)
        self._warned = True
