"""FLAC (RFC 9639). A frame does not state its length: it ends where the next one's header is found."""

import functools
import re
from typing import NamedTuple

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioFormat, AudioGap, ContainerReader, Piece

START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_SYNC_OR_START = re.compile(rb"\xff[\xf8\xf9]|fLaC")
_START_BYTES, _LONGEST_HEADER = 42, 16
_LARGEST_FRAME = 2**20
# A header that lies further ahead than this is taken for a chance pattern in the sound.
_MOST_MISSING_SAMPLES = 2**22


class FlacHeader(NamedTuple):
    number: int
    samples: int


class FlacReader(ContainerReader, tag="Flac"):
    in_metadata: bool = False
    sample_rate: int = 0

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        if len(data) < at + _LONGEST_HEADER:
            return None
        if self.in_metadata:
            self.in_metadata = data[at] < 0x80
            return at + 4 + int.from_bytes(data[at + 1 : at + 4])
        if START.match(data, at):
            if len(data) < at + _START_BYTES:
                return None
            info = data[at + 8 : at + _START_BYTES]
            self.sample_rate, channels = int.from_bytes(info[10:13]) >> 4, (info[12] >> 1 & 7) + 1
            pieces.append(AudioFormat("flac", self.sample_rate, channels, info))
            self.in_metadata = data[at + 4] < 0x80
            return at + _START_BYTES
        if (frame := _frame(data, at)) is None:
            return self.search(_SYNC_OR_START, data, at)
        # A header holds the number of its first sample, or else of its frame.
        unit = 1 if data[at + 1] & 1 else frame.samples
        for found in _SYNC_OR_START.finditer(data, at + 2, at + _LARGEST_FRAME):
            if len(data) < (end := found.start()) + _LONGEST_HEADER:
                break
            following = _frame(data, end) if _shape(data, end) == _shape(data, at) else None
            missing = (following.number - frame.number) * unit - frame.samples if following else -1
            if START.match(data, end) or 0 <= missing <= _MOST_MISSING_SAMPLES:
                pieces.append(data[at:end])
                pieces += [AudioGap(missing / self.sample_rate)] if missing > 0 and self.sample_rate else []
                return end
        if len(data) > at + _LARGEST_FRAME + _LONGEST_HEADER:
            raise BadFrame(f"a FLAC frame is damaged, or over {_LARGEST_FRAME} bytes")
        return None

    def flush(self) -> list[Piece]:
        if self.in_metadata or not self.held.startswith(b"\xff") or _crc(self.held, 16, 0x8005):
            return []
        frame, self.held = self.held, b""
        return [frame]


def _shape(data: bytes, at: int) -> tuple[int, ...]:
    """What all frames of a stream have in common: the way of counting, the rate and the depth."""
    return data[at + 1], data[at + 2] & 15, data[at + 3] & 15


def _frame(data: bytes, at: int) -> FlacHeader | None:
    """The header at `at`, if there is one with a right checksum."""
    if data[at] != 0xFF or data[at + 1] >> 1 != 0x7C:
        return None
    # The number is coded like a character in UTF-8.
    ones = 8 - (data[at + 4] ^ 0xFF).bit_length()
    number, end = data[at + 4] & 0x7F >> ones, at + 4 + max(1, ones)
    for byte in data[at + 5 : end]:
        number = number << 6 | byte & 0x3F
    code = data[at + 2] >> 4
    stated = data[end : end + {6: 1, 7: 2}.get(code, 0)]
    samples = int.from_bytes(stated) + 1 if stated else 192 if code == 1 else (144 if code < 6 else 1) << code
    end += len(stated) + {12: 1, 13: 2, 14: 2}.get(data[at + 2] & 15, 0)
    return None if _crc(data[at : end + 1], 8, 0x07) else FlacHeader(number, samples)


def _crc(data: bytes, bits: int, polynomial: int) -> int:
    """0 for data that ends in its own checksum."""
    table, value, mask = _crc_table(bits, polynomial), 0, (1 << bits) - 1
    for byte in data:
        value = (value << 8 & mask) ^ table[value >> bits - 8 ^ byte]
    return value


@functools.cache
def _crc_table(bits: int, polynomial: int) -> list[int]:
    table = [byte << bits - 8 for byte in range(256)]
    for _ in range(8):
        table = [value << 1 ^ (polynomial | 1 << bits) * (value >> bits - 1) for value in table]
    return table
