"""FLAC (RFC 9639). A frame does not state its length: it ends where the next one's header is found."""

import functools
import re

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioFormat, ContainerReader, Piece

START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_SYNC_OR_START = re.compile(rb"\xff[\xf8\xf9]|fLaC")
_START_BYTES, _LONGEST_HEADER = 42, 16
_LARGEST_FRAME = 2**20


class FlacReader(ContainerReader, tag="Flac"):
    in_metadata: bool = False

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
            rate, channels = int.from_bytes(info[10:13]) >> 4, (info[12] >> 1 & 7) + 1
            pieces.append(AudioFormat("flac", rate, channels, info))
            self.in_metadata = data[at + 4] < 0x80
            return at + _START_BYTES
        if (number := _frame_number(data, at)) is None:
            return self.search(_SYNC_OR_START, data, at)
        # A header holds the number of its frame or of its first sample. This reach allows for a few lost
        # frames.
        reach = 2**18 if data[at + 1] & 1 else 16
        for found in _SYNC_OR_START.finditer(data, at + 2, at + _LARGEST_FRAME):
            if len(data) < (end := found.start()) + _LONGEST_HEADER:
                break
            following = _frame_number(data, end) if _shape(data, end) == _shape(data, at) else None
            if START.match(data, end) or (following is not None and 0 < following - number <= reach):
                pieces.append(data[at:end])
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


def _frame_number(data: bytes, at: int) -> int | None:
    """The number in the header at `at`, if there is one with a right checksum."""
    if data[at] != 0xFF or data[at + 1] >> 1 != 0x7C:
        return None
    # The number is coded like a character in UTF-8.
    ones = 8 - (data[at + 4] ^ 0xFF).bit_length()
    number, end = data[at + 4] & 0x7F >> ones, at + 4 + max(1, ones)
    for byte in data[at + 5 : end]:
        number = number << 6 | byte & 0x3F
    end += {6: 1, 7: 2}.get(data[at + 2] >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(data[at + 2] & 15, 0)
    return None if _crc(data[at : end + 1], 8, 0x07) else number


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
