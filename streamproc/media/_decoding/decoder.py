"""The decoder that a handler keeps in a stream's state, for frames from `packets` or `video`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from streamproc.errors import BadFrame
from streamproc.media._decoding.gop import TOO_LONG, GopDecoder, GroupOfPictures
from streamproc.media._decoding.image import as_frame
from streamproc.media._decoding.packet_frame import PacketFrame, check_size, read_frame
from streamproc.media._decoding.picture import DisplayTransform, Picture, Scalers

if TYPE_CHECKING:
    from av import VideoFrame

_VERSION = 1
#: Without the deblocking filter, each picture adds to the error of those that it is predicted from. After
#: two seconds' worth, a shrunken picture is off by a few grey levels. After ten, it is visibly smeared.
_MAX_PACKETS_UNFILTERED = 64


class Decoder:
    """One stream's decoder. It pickles as the packets since the last keyframe, and decodes those again.

    A picture of more than `max_pixels` is refused before it is allocated. `deblock=False` decodes faster
    and leaves blocky edges, which suits pictures that are only looked at much smaller. It holds only while
    keyframes are close together: at the first long group of pictures, the decoder turns the filter on.
    """

    __module__ = "streamproc.media"  # Stored pickles name the class by this module.

    def __init__(self, max_pixels: int = 40_000_000, *, deblock: bool = True) -> None:
        self._max_pixels, self._deblock = max_pixels, deblock
        self._group: GroupOfPictures | None = None
        self._transform = DisplayTransform()
        #: The `index` of the frame that continues the group.
        self._next = 0
        self._gop_decoder: GopDecoder | None = None
        self._scalers: Scalers = {}

    def check(self, frame: Any) -> None:
        """Raise `BadFrame` for whatever can be seen without decoding. Quick, and changes nothing.

        Call it before a handler's first `await`, where a refusal costs no roll-back.
        """
        if _has_packets(frame):
            self._read(frame)

    def decode(self, frame: Any) -> Picture:
        """The frame's picture. This blocks, so a handler gives it to `stream.run_in_thread`.

        Frames must come in order. After a missing or refused one, it raises `BadFrame` up to the next
        keyframe.
        """
        if not _has_packets(frame):
            return Picture(as_frame(frame["image"], self._max_pixels), DisplayTransform(), self._scalers)
        read, group = self._read(frame)
        if group is not self._group:
            self._group, self._transform, self._gop_decoder = group, read.transform, None
        group.add(read)
        self._next = read.index + 1
        if not self._deblock and len(group.packets) > _MAX_PACKETS_UNFILTERED:
            # The group is decoded again from its keyframe, so that the errors so far go too.
            self._deblock, self._gop_decoder = True, None
        try:
            picture = Picture(self._current_picture(group), self._transform, self._scalers)
            check_size(*picture.size, self._max_pixels)
        except BadFrame:
            self._group = self._gop_decoder = None
            raise
        if group.forget_old_packets():
            # Decode from the new first keyframe, as a restored decoder would. Otherwise the two could give
            # different pixels for damaged video.
            self._gop_decoder = None
        return picture

    def _continued(self, frame: PacketFrame) -> GroupOfPictures | None:
        """The current group if the frame continues it, else None."""
        group = self._group
        if group is None or frame.index != self._next or frame.codec != group.codec:
            return None
        return None if (frame.keyframe and frame.open is None) or (group.ended and frame.packets) else group

    def _read(self, data: Mapping[str, Any]) -> tuple[PacketFrame, GroupOfPictures]:
        """The frame, and the group that it is to be added to."""
        frame = read_frame(data)
        group = self._continued(frame)
        if frame.keyframe:
            check_size(*frame.transform.size(*frame.size), self._max_pixels)
            group = group or GroupOfPictures.starting_at(frame)
        elif group is None:
            raise BadFrame("waiting for a keyframe: the frame needs one before it that is missing or failed")
        if not group.has_room(frame):
            raise BadFrame(TOO_LONG)
        return frame, group

    def _current_picture(self, group: GroupOfPictures) -> VideoFrame:
        if group.taken <= 0:
            # Decoding began at an open keyframe, and this picture refers to the group before it. Refusing
            # the frame would lose the keyframe's packet too, so the keyframe's picture is given instead.
            alone = dataclasses.replace(group, packets=group.packets[:1], ended=True)
            return GopDecoder(alone, self._max_pixels).picture(0)
        self._gop_decoder = self._gop_decoder or GopDecoder(group, self._max_pixels, self._deblock)
        return self._gop_decoder.picture(group.taken - 1)

    def snapshot(self) -> dict[str, Any]:
        """The state as plain values, for a handler with a snapshot format of its own."""
        return {
            "version": _VERSION,
            "max_pixels": self._max_pixels,
            "deblock": self._deblock,
            "group": self._group and _copy(vars(self._group)),
            "view": _copy(vars(self._transform)),
            "next": self._next,
        }

    @classmethod
    def restore(cls, snapshot: Mapping[str, Any]) -> Self:
        """The decoder that `snapshot` saved. Nothing is decoded until its next frame."""
        if snapshot["version"] != _VERSION:
            raise ValueError(f"the video decoder's state has version {snapshot['version']}, not {_VERSION}")
        decoder = cls(snapshot["max_pixels"], deblock=snapshot["deblock"])
        decoder._group = snapshot["group"] and GroupOfPictures(**_copy(snapshot["group"]))
        decoder._transform, decoder._next = DisplayTransform(**snapshot["view"]), snapshot["next"]
        return decoder

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).restore, (self.snapshot(),)


def _copy(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(value) for name, value in fields.items()}


def _has_packets(frame: Any) -> bool:
    if not isinstance(frame, Mapping) or not ("packets" in frame or "image" in frame):
        raise BadFrame("a frame of video is a map with packets or an image")
    return "packets" in frame
