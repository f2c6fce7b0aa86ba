"""MP3, MP2 and AAC in ADTS: frames that each state their length."""

import re
from typing import NamedTuple

from streamproc.media._audio.reader import AudioFormat, ContainerReader, Piece

SYNC = re.compile(rb"\xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]")
ID3 = re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", re.DOTALL)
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


class MpegReader(ContainerReader, tag="Mpeg"):
    codec: str = ""
    sample_rate: int = 0

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        if len(data) < at + HEADER_BYTES:
            return None
        if ID3.match(data, at):
            return at + 10 + sum(byte << 7 * place for place, byte in enumerate(data[at + 6 : at + 10][::-1]))
        if (frame := header(data, at)) is None:
            return self.search(SYNC, data, at)
        end, changed = at + frame.size, frame[:2] != (self.codec, self.sample_rate)
        if self.lost or changed:
            # Two bytes of anything can look like a header, so the next one has to agree.
            if len(data) < end + HEADER_BYTES:
                return None
            if (following := header(data, end)) is None or following[:2] != frame[:2]:
                return self.search(SYNC, data, at)
        if len(data) < end:
            return None
        # An encoder's first frame may hold its statistics in place of sound.
        silent = changed and re.search(rb"Xing|Info", data[at : at + 42]) is not None
        if changed:
            self.codec, self.sample_rate = frame[:2]
            # The decoder finds the channels in each frame.
            pieces.append(AudioFormat(frame.codec, frame.sample_rate, 1, delay=_MP3_DELAY if silent else 0))
        pieces += [] if silent else [data[at:end]]
        return end


def header(data: bytes, at: int) -> MpegHeader | None:
    """The frame that starts at `at`, if one does. HEADER_BYTES must follow."""
    if not SYNC.match(data, at):
        return None
    version, layer, third = data[at + 1] >> 3 & 3, 4 - (data[at + 1] >> 1 & 3), data[at + 2]
    if layer == 4:
        rate, size = third >> 2 & 15, int.from_bytes(data[at + 3 : at + 6]) >> 5 & 0x1FFF
        return MpegHeader("aac", _AAC_RATES[rate], size) if rate < len(_AAC_RATES) and size > 7 else None
    speed, rate, padding = third >> 4, third >> 2 & 3, third >> 1 & 1
    if speed in (0, 15) or rate == 3:
        return None
    sample_rate = _RATES[rate] // {3: 1, 2: 2, 0: 4}[version]
    table = _LOW_RATE_KBPS if version < 3 else _LAYER_3_KBPS if layer == 3 else _LAYER_2_KBPS
    samples = 576 if version < 3 and layer == 3 else 1152
    size = samples * 125 * table[speed - 1] // sample_rate + padding
    return MpegHeader(f"mp{layer}float", sample_rate, size)
