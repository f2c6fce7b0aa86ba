"""Finds the recordings in a file that was made by joining several end to end."""

import io
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO

# How a file starts, by FFmpeg's name for its format. FFmpeg reads only the first of several of these, or
# decodes the others at the first one's rate.
_STARTS = {
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "ogg": rb"OggS\0\x02\0{8}",
    "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81\x01",
    "flv": rb"FLV\x01[\x04\x05]\0\0\0\x09\0\0\0\0",
    "aiff": rb"FORM....AIF[FC]",
    "au": rb"\.snd\0\0\0.....\0\0\0",
    "caf": rb"caff\0\x01\0\0desc",
    "w64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11\xa6\xd9",
}
_BLOCK_BYTES, _OVERLAP_BYTES = 2**18, 16
# Each stream of an Ogg file has a first page. Those of one file lie closer together than this.
_SHORTEST_BYTES = 1024


class FilePart(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, stop: int) -> None:
        self._file, self._start, self._size, self._at = file, start, stop - start, 0

    def read(self, size: int = -1) -> bytes:
        self._file.seek(self._start + self._at)
        left = max(0, self._size - self._at)
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._size}[whence]
        return self._at


def recordings(file: BinaryIO, format: str) -> list[FilePart]:
    """Empty unless there are several. It leaves the file's position as it was."""
    name, position, size = format.partition(",")[0], file.tell(), file.seek(0, os.SEEK_END)
    starts: list[int] = []
    for start in _mp4_starts(file, size) if name == "mov" else _marked_starts(file, size, name):
        if not starts or start > starts[-1] + _SHORTEST_BYTES:
            starts.append(start)
    file.seek(position)
    return [FilePart(file, *span) for span in pairwise([0, *starts[1:], size])] if starts[1:] else []


def _marked_starts(file: BinaryIO, size: int, format: str) -> Iterator[int]:
    for at in range(0, size if format in _STARTS else 0, _BLOCK_BYTES):
        file.seek(at)
        block = file.read(_BLOCK_BYTES + _OVERLAP_BYTES)
        yield from (at + found.start() for found in re.finditer(_STARTS[format], block, re.DOTALL))


def _mp4_starts(file: BinaryIO, size: int) -> Iterator[int]:
    """Only the outermost boxes count, since a cover picture inside one may start like a file."""
    at = 0
    while at < size:
        file.seek(at)
        box = file.read(16)
        if box[4:8] == b"ftyp":
            yield at
        length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        at = at + length if length >= 8 else size
