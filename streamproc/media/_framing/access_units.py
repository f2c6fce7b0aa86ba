"""A track's H.264 or H.265 packets as access units: one coded picture each, with its place in the order."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from streamproc.media._decoding.packet_frame import MAX_DELAY, MAX_LEADING, PacketFrame
from streamproc.media._framing.bitstream import BitstreamParser, CodedPicture
from streamproc.media._input.track import InputPacket, VideoTrack


@dataclass(slots=True)
class AccessUnit:
    """One picture's packet, and what is needed to put it in display order."""

    coded: CodedPicture
    arrival: InputPacket
    timestamp: float | None
    #: For a keyframe: a frame without packets that describes the video from here on.
    format: PacketFrame | None
    #: For an open keyframe: how many of the packets behind it are shown before it.
    leading: int = 0
    #: A later picture has been shown already, because the video has more B-frames than it announced.
    out_of_order: bool = False


class AccessUnitReader:
    """Follows one track's format through its packets."""

    def __init__(self, track: VideoTrack) -> None:
        self.track = track
        #: The keyframe at which the track turned out to be interlaced. Reading stops there, because a packet
        #: of interlaced video may hold half a picture.
        self.interlaced: InputPacket | None = None
        self._bitstream = BitstreamParser(track.codec, track.extradata)
        self._format: PacketFrame | None = None
        #: The latest timestamps, in decoding order, and the longest delay that they have called for.
        self._timestamps: deque[float] = deque(maxlen=MAX_DELAY)
        self._delay = 0

    def units(self, arrivals: Iterator[InputPacket]) -> Iterator[AccessUnit]:
        """The access units from the first keyframe that can be decoded."""
        return _with_leading(self._read(arrivals))

    def _read(self, arrivals: Iterator[InputPacket]) -> Iterator[AccessUnit]:
        started = False
        for arrival in arrivals:
            packet = arrival.packet
            if packet.has_sidedata("new_extradata"):
                self._bitstream.configure(bytes(packet.get_sidedata("new_extradata")))
            if (coded := self._bitstream.read(bytes(packet), packet.is_keyframe)) is None:
                continue
            if coded.keyframe:
                self._start_group(coded, arrival)
                if self.interlaced:
                    return
                started = True
            if not started or self._format is None:
                self.track.report_damage(arrival)
                continue
            unit = AccessUnit(
                coded, arrival, self.track.timestamp(packet), self._format if coded.keyframe else None
            )
            unit.out_of_order = self._note_order(unit) > self._format.delay
            if unit.out_of_order:
                self.track.report_damage(arrival)
            yield unit

    def _start_group(self, keyframe: CodedPicture, arrival: InputPacket) -> None:
        if keyframe.restarts or self._format is None:
            self._format, keyframe.restarts = self._probe(arrival), True
        if self._format is not None and self._format.delay < self._delay:
            self._format, keyframe.restarts = msgspec.structs.replace(self._format, delay=self._delay), True
        self._timestamps.clear()

    def _note_order(self, unit: AccessUnit) -> int:
        """How many earlier packets hold later pictures. H.264 need not announce how many there can be."""
        if unit.timestamp is None:
            return 0
        # Only a B-frame can be reordered. For another picture, an earlier timestamp means a clock was set.
        ahead = sum(timestamp > unit.timestamp for timestamp in self._timestamps) if unit.coded.leading else 0
        self._delay = max(self._delay, ahead)
        self._timestamps.append(unit.timestamp)
        return ahead

    def _probe(self, arrival: InputPacket) -> PacketFrame | None:
        """Decode one keyframe, to learn the size, the reorder delay and the display transform."""
        import av

        track, packet = self.track, arrival.packet
        if packet.is_discard:  # FFmpeg outputs no picture for such a packet, so a copy is decoded.
            packet = av.Packet(packet.size)
            packet.update(bytes(arrival.packet))
        try:
            # With intra refresh, a keyframe's picture is incomplete by itself.
            with track.showing_incomplete_pictures():
                picture = [*track.context.decode(packet), *track.context.decode(None)][0]
        except (av.FFmpegError, IndexError):
            return None
        if picture.interlaced_frame and track.codec == "h264":
            self.interlaced = arrival
        transform = track.transform(picture)
        return PacketFrame(
            track.codec,
            [],
            keyframe=True,
            index=0,
            size=(picture.width, picture.height),
            delay=min(track.context.reorder_depth, MAX_DELAY),
            aspect=transform.aspect,
            mirror=transform.mirror,
            turns=transform.turns,
        )


def _with_leading(units: Iterator[AccessUnit]) -> Iterator[AccessUnit]:
    """Holds each open keyframe back until the pictures that are shown before it have been counted."""
    held: list[AccessUnit] = []
    for unit in units:
        if held and unit.coded.leading and len(held) <= MAX_LEADING:
            held[0].leading += 1
            held.append(unit)
            continue
        yield from held
        held = [unit] if unit.format and unit.format.delay and not unit.coded.closed else []
        if not held:
            yield unit
    yield from held
