"""Parses as much of H.264 and H.265 as is needed to send their packets on without decoding them."""

from collections.abc import Iterator
from dataclasses import dataclass

from streamproc.media._decoding.packet_frame import MAX_PACKETS

_START = b"\0\0\0\1"
_MAX_PARAMETER_SETS = 64
# The types of NAL unit that matter here.
_SLICES = {"h264": range(1, 6), "hevc": range(32)}
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_SEQUENCE_SET = {"h264": 7, "hevc": 33}
_IDR = {"h264": (5,), "hevc": (19, 20)}
_H264_SEI, _RECOVERY_POINT = 6, 6
_HEVC_LEADING, _HEVC_BROKEN_LINK, _HEVC_RANDOM_ACCESS = range(6, 10), range(16, 19), range(16, 22)


@dataclass(slots=True)
class CodedPicture:
    """One picture's packet in Annex B form. For a keyframe, it includes the parameter sets."""

    data: bytes
    keyframe: bool
    #: A keyframe whose group refers to nothing before it.
    closed: bool
    #: A keyframe at which a decoder has to start again, because the format changes or the video is spliced.
    restarts: bool
    #: Whether the picture is shown before an open keyframe that it directly follows. H.265 marks such
    #: leading pictures. In H.264, this is true of any B-frame.
    leading: bool
    #: With intra refresh: how many pictures it takes from this keyframe to a whole one.
    recovery: int


class BitstreamParser:
    """Reads one track's packets, in order."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self._codec = codec
        #: The size of the length before each unit, as in MP4; 0 where there are start codes instead.
        self._length_bytes = 0
        self._parameter_sets: list[bytes] = []
        #: Whether a new sequence parameter set has come since the last keyframe.
        self._changed = False
        #: Whether parameter sets have arrived without a picture, and must be sent with the next one.
        self._unsent = False
        self.configure(extradata or b"")

    def configure(self, extradata: bytes) -> None:
        units: list[bytes] = []
        if extradata.startswith((_START, _START[1:])):
            units += _nal_units(extradata)
        elif len(extradata) > (6 if self._codec == "h264" else 22):
            self._length_bytes, units = _read_record(self._codec, extradata)
        self._keep_parameter_sets(
            [unit for unit in units if unit and self._type(unit) in _PARAMETER_SETS[self._codec]]
        )
        self._unsent = True

    def read(self, data: bytes, flagged_key: bool) -> CodedPicture | None:
        """None for a packet that holds no picture."""
        codec, sets, recovery = self._codec, [], 0
        # FFmpeg's tools can write start codes into a file whose header announces length prefixes.
        if self._length_bytes and (converted := _with_start_codes(data, self._length_bytes)):
            data = converted
        for unit in _nal_units(data):
            if (kind := self._type(unit)) in _SLICES[codec]:
                break
            if kind in _PARAMETER_SETS[codec]:
                sets.append(unit)
            elif codec == "h264" and kind == _H264_SEI:
                recovery = recovery or _recovery(unit)
        else:
            self._keep_parameter_sets(sets)
            self._unsent |= bool(sets)
            return None
        self._keep_parameter_sets(sets)
        data = data if data.startswith((_START, _START[1:])) else data[data.find(_START[1:]) :]
        closed = kind in _IDR[codec]
        if codec == "hevc":
            keyframe, leading = kind in _HEVC_RANDOM_ACCESS, kind in _HEVC_LEADING
        else:
            # The second number in a slice header is the slice's type, and 1 or 6 means B.
            keyframe, leading = closed or flagged_key, _golomb(unit[1:9], 2) % 5 == 1
        if (keyframe or self._unsent) and len(sets) < len(self._parameter_sets):
            data = b"".join(_START + each for each in self._parameter_sets) + data
        self._unsent = False
        restarts = keyframe and (self._changed or (codec == "hevc" and kind in _HEVC_BROKEN_LINK))
        self._changed &= not keyframe
        return CodedPicture(data, keyframe, closed, restarts, leading, recovery)

    def _type(self, unit: bytes) -> int:
        return unit[0] & 31 if self._codec == "h264" else unit[0] >> 1 & 63

    def _keep_parameter_sets(self, sets: list[bytes]) -> None:
        if not sets:
            return
        kept = self._parameter_sets
        if any(self._type(each) == _SEQUENCE_SET[self._codec] and each not in kept for each in sets):
            self._changed, replaced = True, {self._type(each) for each in sets}
            kept = [each for each in kept if self._type(each) not in replaced]
        # A decoder keeps the last set that it reads of each ID, so the newest go last. They are also sorted
        # by type, because a picture set refers to a sequence set, and that to a video set.
        kept = [each for each in kept if each not in sets] + sets
        pictures = [each for each in kept if self._type(each) == _PARAMETER_SETS[self._codec][-1]]
        others = sorted((each for each in kept if each not in pictures), key=self._type)
        self._parameter_sets = others[-_MAX_PARAMETER_SETS:] + pictures[-_MAX_PARAMETER_SETS:]


def _nal_units(data: bytes) -> Iterator[bytes]:
    at = data.find(_START[1:])
    while at >= 0:
        start, at = at + 3, data.find(_START[1:], at + 3)
        if unit := data[start : at if at >= 0 else None].rstrip(b"\0"):
            yield unit


def _with_start_codes(data: bytes, length_bytes: int) -> bytes | None:
    """The packet with start codes in place of its length prefixes, or None if the lengths overrun it."""
    parts, at = [], 0
    while at + length_bytes <= len(data):
        start = at + length_bytes
        at = start + int.from_bytes(data[at:start])
        parts += [_START, data[start:at]]
    return b"".join(parts) if at <= len(data) else None


def _read_record(codec: str, record: bytes) -> tuple[int, list[bytes]]:
    """The size of the length prefixes, and the NAL units, in an avcC or hvcC record (ISO/IEC 14496-15)."""
    at = 0
    units: list[bytes] = []

    def take(count: int) -> bytes:
        nonlocal at
        at += count
        return record[at - count : at]

    def take_units(count: int) -> None:
        units.extend(take(int.from_bytes(take(2))) for _ in range(count))

    length_bytes = (take(5 if codec == "h264" else 22)[-1] & 3) + 1
    if codec == "h264":
        take_units(int.from_bytes(take(1)) & 31)
        take_units(int.from_bytes(take(1)))
    else:
        for _ in range(int.from_bytes(take(1))):
            take_units(int.from_bytes(take(3)[1:]))
    return length_bytes, units


def _golomb(data: bytes, nth: int) -> int:
    """The nth Exp-Golomb number in the data, from 1."""
    bits, value = f"{int.from_bytes(data):0{8 * len(data)}b}", 0
    for _ in range(nth):
        if (zeros := bits.find("1")) < 0:
            return 0
        value, bits = int(bits[: 2 * zeros + 1], 2) - 1, bits[2 * zeros + 1 :]
    return value


def _recovery(sei: bytes) -> int:
    """The count of a recovery point among an H.264 unit's messages, or 0."""
    sei, at = sei.replace(b"\0\0\3", b"\0\0"), 1
    # Each message is a type, a size and a body. A longer form, which starts with 255, is not followed.
    while at + 2 < len(sei) and 255 not in sei[at : at + 2]:
        if sei[at] == _RECOVERY_POINT:
            return min(_golomb(sei[at + 2 : at + 8], 1), MAX_PACKETS)
        at += 2 + sei[at + 1]
    return 0
