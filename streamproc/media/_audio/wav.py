"""Reads WAV files and streams. It needs no PyAV, so the gateway can use it too."""

import re
import struct

from streamproc.errors import BadFrame
from streamproc.media._audio.reader import ID3, AudioFormat, ContainerReader, Piece, id3_end

#: By WAV's format tag and the bytes in one sample.
_ENCODINGS = {
    (1, 1): "u8",
    (1, 2): "s16le",
    (1, 3): "s24le",
    (1, 4): "s32le",
    (3, 4): "f32le",
    (3, 8): "f64le",
    (6, 1): "alaw",
    (7, 1): "mulaw",
}
_EXTENSIBLE = 0xFFFE
#: The bytes that show what kind of part comes next.
_HEADER_BYTES = 12
START = re.compile(rb"(RIFF|RF64|BW64)....WAVE", re.DOTALL)
# A chunk that follows the stated samples: one that can be large, any other of under 1 MiB, or a tag.
_CHUNK = re.compile(rb"LIST|JUNK|data|id3 |ID3 |PAD |FLLR|[\w ]{4}..[\0-\x0f]\0|TAG[ -~\0]{9}", re.DOTALL)
# What ends samples of an unknown length. These patterns are too long to be in the samples by chance.
_END = re.compile(
    b"|".join([START.pattern, rb"LIST....(INFO|adtl)|(id3|ID3) ....ID3", ID3.pattern]), re.DOTALL
)
_PACKET_SAMPLES = 16000


class WavReader(ContainerReader, tag="Wav"):
    """Also takes one WAV file after another, and a header whose length is missing or too short."""

    #: The bytes in one sample of all channels, or in one block of a compressed format.
    stride: int = 0
    #: What is left of the data chunk, with None for no known end.
    left: int | None = 0
    #: Bytes between the last whole sample and the next chunk, if the stated length is right.
    padding: int = 0
    after_data: bool = False
    bytes_per_second: int = 0
    #: A compressed format's blocks are decoded one at a time, so that damage costs only one.
    compressed: bool = False

    @property
    def missing_s(self) -> float:
        return self.left / self.bytes_per_second if self.left and self.bytes_per_second else 0.0

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        if self.left != 0:
            return self._read_samples(data, at, pieces)
        if len(data) < at + self.padding + _HEADER_BYTES:
            return None
        if self.after_data:
            padding, self.padding = self.padding, 0
            if not _CHUNK.match(data, at + padding) and not _END.match(data, at):
                self.left = None
                return self._read_samples(data, at, pieces)
            at += 0 if _END.match(data, at) else padding
        return self._read_chunk(data, at, pieces)

    def flush(self) -> list[Piece]:
        if self.left == 0:
            return []
        packet = whole_samples(self.held, 0, self.left or len(self.held), self.stride)
        self.held, self.left = self.held[len(packet) :], self.left and self.left - len(packet)
        return [packet] if packet else []

    def _read_chunk(self, data: bytes, at: int, pieces: list[Piece]) -> int:
        name, size = struct.unpack_from("<4sI", data, at)
        if START.match(data, at):
            self.after_data = False
            return at + 12
        if ID3.match(data, at):
            return id3_end(data, at)
        if name.startswith(b"TAG"):
            return at + 128
        if name == b"data":
            if not self.stride:
                raise BadFrame("the WAV header has no format chunk before its data")
            # A writer that cannot seek back leaves 0 or a huge size.
            self.left = size - size % self.stride if self.stride <= size < 2**31 - 2**16 else None
            self.padding, self.after_data = size % self.stride + size % 2 if self.left else 0, True
            return at + 8
        if name == b"fmt ":
            if not 16 <= size <= 1024:
                raise BadFrame("the WAV header is damaged")
            if len(data) < at + 8 + size:
                return at
            pieces.append(self._format(data[at + 8 : at + 8 + size]))
        elif not name.isascii() or not name.decode().isprintable():
            raise BadFrame("the WAV header is damaged")
        if self.after_data:
            # Some writers leave out the byte that pads a last chunk to an even size.
            self.padding = size % 2
            return int(at + 8 + size)
        return int(at + 8 + size + size % 2)

    def _read_samples(self, data: bytes, at: int, pieces: list[Piece]) -> int:
        most = self.stride * (1 if self.compressed else _PACKET_SAMPLES)
        stop = min(at + most, at + self.left if self.left else len(data))
        # Another file may also start before the stated end, if this one was cut off.
        found = (START if self.left else _END).search(data, at, stop + _HEADER_BYTES - 1)
        if found and len(data) >= found.start() + _HEADER_BYTES:
            pieces += filter(None, [whole_samples(data, at, found.start(), self.stride)])
            self.left, self.padding = 0, 0
            return self._read_chunk(data, found.start(), pieces)
        if not self.left or at + self.left > len(data):
            # The last bytes wait, since a header may start in them.
            stop = min(stop, len(data) - _HEADER_BYTES)
        packet = whole_samples(data, at, stop, self.stride)
        pieces += [packet] if packet else []
        if self.left:
            self.left -= len(packet)
        return at + len(packet)

    def _format(self, chunk: bytes) -> AudioFormat:
        tag, channels, rate, _, block, bits = struct.unpack_from("<HHIIHH", chunk)
        if tag == _EXTENSIBLE:
            tag = int.from_bytes(chunk[24:26], "little")
        width = (bits + 7) // 8
        self.compressed = (tag, width) not in _ENCODINGS
        if self.compressed:
            self.stride, self.bytes_per_second = block, 0
            return AudioFormat(f"WAV format {tag:#x}", rate, channels, extradata=chunk)
        self.stride = width * channels
        self.bytes_per_second = self.stride * rate
        return AudioFormat(f"pcm_{_ENCODINGS[tag, width]}", rate, channels)


def whole_samples(data: bytes, at: int, stop: int, stride: int) -> bytes:
    return data[at : at + stride * max(0, min(_PACKET_SAMPLES, (min(stop, len(data)) - at) // stride))]
