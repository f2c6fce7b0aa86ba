"""A group of pictures (GOP): the packets since a keyframe, and an FFmpeg decoder that reads them."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, cast

from streamproc._extras import needs_extra
from streamproc.errors import BadFrame
from streamproc.media._decoding.packet_frame import MAX_BYTES, MAX_PACKETS, PacketFrame, check_size
from streamproc.media._decoding.picture import plane_rows

if TYPE_CHECKING:
    from av import VideoFrame

TOO_LONG = (
    f"a group of pictures is past the limit of {MAX_PACKETS} packets or {MAX_BYTES // 2**20} MiB; "
    "it needs keyframes more often"
)
_H264_END_OF_SEQUENCE = b"\0\0\0\1\x0a"


@dataclass
class GroupOfPictures:
    """All that is needed to decode the next picture. These fields are a stored format."""

    codec: str
    #: How many packets the client sends ahead of a picture, for B-frames.
    delay: int
    #: Whether the first packets may hold pictures that belong to the group before.
    open: bool
    #: How many pictures have been output or skipped, counted from the keyframe's own picture. It is
    #: negative while pictures that are shown before the keyframe's are still to be output.
    taken: int
    packets: list[bytes] = field(default_factory=list)
    #: Later keyframes of open groups: the packet's position, the picture's number, and the number of
    #: the first picture that needs nothing from before it.
    keyframes: list[tuple[int, int, int]] = field(default_factory=list)
    #: No more packets follow, so the decoder may be flushed.
    ended: bool = False

    @classmethod
    def starting_at(cls, keyframe: PacketFrame) -> Self:
        """An empty group, to which `keyframe` can be added."""
        lead, _ = keyframe.open or (0, 0)
        return cls(keyframe.codec, keyframe.delay, open=keyframe.open is not None, taken=-lead)

    def has_room(self, frame: PacketFrame) -> bool:
        packets = self.packets + frame.packets
        return len(packets) <= MAX_PACKETS and sum(map(len, packets)) <= MAX_BYTES

    def add(self, frame: PacketFrame) -> None:
        if frame.keyframe and frame.open and self.packets:
            lead, recovery = frame.open
            self.keyframes.append((len(self.packets), self.taken + lead, self.taken + lead + recovery))
        self.packets += frame.packets
        self.taken += frame.skip + 1
        self.ended |= frame.end

    def forget_old_packets(self) -> bool:
        """Start at a later keyframe, if the pictures that need earlier packets have all been taken."""
        if not self.keyframes or self.taken <= self.keyframes[0][2]:
            return False
        (position, number, _), *later = self.keyframes
        self.packets, self.taken, self.open = self.packets[position:], self.taken - number, True
        self.keyframes = [(at - position, shown - number, whole - number) for at, shown, whole in later]
        return True


class GopDecoder:
    """Decodes a group from its start, only as far as it is asked to."""

    def __init__(self, group: GroupOfPictures, max_pixels: int, deblock: bool = True) -> None:
        with needs_extra("media"):
            import av

        self._group, self._max_pixels = group, max_pixels
        self._context = cast(Any, av.CodecContext.create(group.codec, "r"))
        self._context.thread_count, self._context.reorder_depth = 1, group.delay
        self._context.options = {
            # FFmpeg counts its own padding against the limit, so this is only a rough first check.
            "max_pixels": str(min(max_pixels + max_pixels // 4 + 2**16, 2**31 - 1)),
            # Every packet has to give a picture, even one whose references were lost.
            "flags2": "+showall",
            "skip_loop_filter": "default" if deblock else "all",
        }
        self._ready: deque[VideoFrame] = deque()
        self._fed = self._taken = 0
        self._before_keyframe = group.open
        self._flushed = False

    def picture(self, number: int) -> VideoFrame:
        """Numbers count in display order from the keyframe, and must rise from call to call."""
        while True:
            while not self._ready:
                self._advance()
            frame = self._ready.popleft()
            self._taken += 1
            if self._taken > number:
                return frame

    def forget_decoded_packets(self) -> None:
        """Free the packets decoded so far. The group can no longer be decoded from its start."""
        del self._group.packets[: self._fed], self._group.keyframes[:]
        self._fed = 0

    def _advance(self) -> None:
        group, context = self._group, self._context
        if self._fed < len(group.packets):
            self._fed += 1
            return self._decode(group.packets[self._fed - 1])
        if group.ended and not self._flushed:
            self._flushed = True
            return self._decode(None)
        if group.codec == "h264" and context.reorder_depth > group.delay and not self._flushed:
            # After a lost packet FFmpeg may guess that there are B-frames, and hold pictures back.
            # An end-of-sequence unit makes it output one. A flush would lose the reference pictures.
            self._decode(_H264_END_OF_SEQUENCE)
        if not self._ready:
            raise BadFrame(f"the packets gave no {group.codec} picture: they are damaged, or not video")

    def _decode(self, data: bytes | None) -> None:
        import av

        packet = None
        if data is not None:
            packet = av.Packet(len(data))  # FFmpeg reads past the end, into padding that only this adds.
            packet.update(data)
            packet.pts = self._fed - 1
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError as error:
            check_size(self._context.width, self._context.height, self._max_pixels)
            if self._before_keyframe and self._fed > 1:
                return
            raise BadFrame(f"a packet cannot be decoded as {self._group.codec}: {error.strerror}") from None
        for frame in frames:
            self._before_keyframe &= frame.pts != 0
            if not self._before_keyframe:
                self._ready.append(_copy(frame) if self._group.codec == "hevc" else frame)


def _copy(frame: VideoFrame) -> VideoFrame:
    """A copy of an H.265 picture, so that its buffer returns to FFmpeg's pool at once.

    FFmpeg conceals no damage to H.265: a damaged area shows whatever the buffer held before. If callers kept
    buffers, that would depend on how long they kept them, and a restored decoder would give other pixels.
    """
    import av

    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    for source, target in zip(frame.planes, copy.planes, strict=True):
        length = min(source.line_size, target.line_size)
        plane_rows(target)[:, :length] = plane_rows(source)[:, :length]
    return copy
