"""MP3, MP2 and AAC in ADTS: frames that each state their length."""

import re
from typing import NamedTuple

from streamproc.media._audio.reader import ID3, AudioFormat, AudioGap, ContainerReader, Piece, id3_end

SYNC = re.compile(rb"\xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]")
_SYNC_OR_TAG = re.compile(SYNC.pattern + b"|ID3")
# Tags that do not state their length at their start, and end where the next frame is found.
_OTHER_TAG = re.compile(rb"TAG|APETAGEX|LYRICSBEGI|3DI")
# An encoder's first frame may hold its statistics in place of sound: flags, and then the number of frames.
_XING = re.compile(rb"(?:Xing|Info)\0\0\0(.)(....)", re.DOTALL)
# What encoders, memory cards and scripts fill the space between files with.
_PADDING = b"\0\x55\xaa\xff \r\n"
HEADER_BYTES = 10

_RATES = (44100, 48000, 32000)
_AAC_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000)
_LAYER_3_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_LAYER_2_KBPS = (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
_LOW_RATE_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# LAME's delay and the decoder's, in samples.
_MP3_DELAY = 576 + 529


class MpegHeader(NamedTuple):
    codec: str
    sample_rate: int
    size: int
    samples: int


class MpegReader(ContainerReader, tag="Mpeg"):
    """Also takes one file after another, with their tags and padding."""

    codec: str = ""
    sample_rate: int = 0
    #: The frames of this file so far, and their bytes. Their mean size gives the length of a damaged part.
    frames: int = 0
    frame_bytes: int = 0
    #: The length that the file's first frame states, less what has been read.
    left_s: float = 0.0
    #: Whether the bytes since the last frame began with a tag, and whether they hold anything but padding.
    in_tag: bool = False
    damaged: bool = False

    @property
    def missing_s(self) -> float:
        return self.left_s

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        if len(data) < at + HEADER_BYTES:
            return None
        if ID3.match(data, at):
            self.in_tag = True
            return id3_end(data, at)
        if (frame := header(data, at)) is None:
            return self._skip(data, at)
        end, changed = at + frame.size, frame[:2] != (self.codec, self.sample_rate)
        if self.lost or changed:
            # Two bytes of anything can look like a header, so the next one has to agree.
            if len(data) < end + HEADER_BYTES:
                return None
            if (following := header(data, end)) is None or following[:2] != frame[:2]:
                return self._skip(data, at)
        if len(data) < end:
            return None
        if tag := ID3.search(data, at, end):
            # The frame was cut short, and another file follows.
            return tag.start()
        self._take(frame, data[at:end], changed, pieces)
        return end

    def _take(self, frame: MpegHeader, packet: bytes, changed: bool, pieces: list[Piece]) -> None:
        frame_s, xing = frame.samples / frame.sample_rate, _XING.search(packet, 0, 50)
        if xing or changed:
            self.codec, self.sample_rate, self.frames, self.frame_bytes = *frame[:2], 0, 0
            self.left_s = int.from_bytes(xing[2]) * frame_s if xing and xing[1][0] & 1 else 0.0
            # The decoder finds the channels in each frame.
            pieces.append(AudioFormat(frame.codec, frame.sample_rate, 1, delay=_MP3_DELAY if xing else 0))
        elif self.damaged and not self.in_tag and self.frames:
            pieces.append(gap := AudioGap(round(self.lost * self.frames / self.frame_bytes) * frame_s))
            self.left_s -= gap.seconds
        self.in_tag = self.damaged = False
        if not xing:
            self.frames, self.frame_bytes = self.frames + 1, self.frame_bytes + frame.size
            self.left_s -= frame_s
            pieces.append(packet)

    def _skip(self, data: bytes, at: int) -> int:
        self.in_tag |= not self.lost and _OTHER_TAG.match(data, at) is not None
        after = self.search(_SYNC_OR_TAG, data, at)
        self.damaged |= bool(data[at:after].strip(_PADDING))
        return after


def header(data: bytes, at: int) -> MpegHeader | None:
    """The frame that starts at `at`, if one does. HEADER_BYTES must follow."""
    if not SYNC.match(data, at):
        return None
    version, layer, third = data[at + 1] >> 3 & 3, 4 - (data[at + 1] >> 1 & 3), data[at + 2]
    if layer == 4:
        rate, size = third >> 2 & 15, int.from_bytes(data[at + 3 : at + 6]) >> 5 & 0x1FFF
        valid = rate < len(_AAC_RATES) and size > 7
        return MpegHeader("aac", _AAC_RATES[rate], size, 1024 * (1 + (data[at + 6] & 3))) if valid else None
    speed, rate, padding = third >> 4, third >> 2 & 3, third >> 1 & 1
    if speed in (0, 15) or rate == 3:
        return None
    sample_rate = _RATES[rate] // {3: 1, 2: 2, 0: 4}[version]
    table = _LOW_RATE_KBPS if version < 3 else _LAYER_3_KBPS if layer == 3 else _LAYER_2_KBPS
    samples = 576 if version < 3 and layer == 3 else 1152
    size = samples * 125 * table[speed - 1] // sample_rate + padding
    return MpegHeader(f"mp{layer}float", sample_rate, size, samples)
