"""The fields of a frame that holds packets. docs/video.md describes them for other clients."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from streamproc.errors import BadFrame
from streamproc.media._decoding.picture import DisplayTransform

#: The only decoders that are opened for a client's bytes.
CODECS = ("h264", "hevc")
#: The limits of one group of pictures. A snapshot holds the whole group, and a restore decodes it.
MAX_PACKETS, MAX_BYTES = 2000, 32 * 2**20
MAX_DELAY, MAX_LEADING, MAX_ASPECT = 16, 48, 16
#: A `max_pixels` for the user's own files.
ANY_SIZE = 2**31
_Pictures = Annotated[int, Meta(ge=0, le=MAX_PACKETS)]
_Side = Annotated[int, Meta(ge=0, le=2**31)]


class PacketFrame(msgspec.Struct, omit_defaults=True):
    codec: str
    packets: Annotated[list[bytes], Meta(max_length=MAX_PACKETS)]
    #: Decoding can start at the first packet.
    keyframe: bool
    #: One more than the frame before, unless something is missing between them.
    index: Annotated[int, Meta(ge=0)]
    #: How many pictures to decode and skip before this frame's own.
    skip: _Pictures = 0
    #: The group has no more packets.
    end: bool = False

    # The rest is read on keyframes only.
    size: tuple[_Side, _Side] = (0, 0)
    #: How many packets are sent ahead of a picture, for B-frames.
    delay: Annotated[int, Meta(ge=0, le=MAX_DELAY)] = 0
    #: Set on a keyframe whose group refers to the group before it. The first number counts the pictures that
    #: are still to be shown before the keyframe's. With intra refresh, the second counts those from the
    #: keyframe's on that are incomplete without the group before.
    open: tuple[Annotated[int, Meta(ge=0, le=MAX_DELAY + MAX_LEADING)], _Pictures] | None = None
    aspect: Annotated[float, Meta(ge=1 / MAX_ASPECT, le=MAX_ASPECT)] = 1.0
    mirror: bool = False
    turns: Annotated[int, Meta(ge=0, le=3)] = 0

    @property
    def transform(self) -> DisplayTransform:
        return DisplayTransform(self.aspect, self.mirror, self.turns)

    def as_map(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self, builtin_types=(bytes,))
        return fields


def read_frame(data: Mapping[str, Any]) -> PacketFrame:
    try:
        frame = msgspec.convert(data, PacketFrame)
    except msgspec.ValidationError as error:
        raise BadFrame(f"not a frame of video packets: {str(error)[:200]}") from None
    if frame.codec not in CODECS:
        raise BadFrame(f"the codec is {frame.codec!r:.40}; packets must be {' or '.join(CODECS)}")
    if frame.keyframe and not frame.packets:
        raise BadFrame("the keyframe has no packets")
    if not all(packet.startswith((b"\0\0\1", b"\0\0\0\1")) for packet in frame.packets):
        raise BadFrame(f"a packet is not {frame.codec} video: it does not begin with an Annex B start code")
    return frame


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise BadFrame(f"the picture is {width} x {height} pixels; the limit is {max_pixels:,} in all")
