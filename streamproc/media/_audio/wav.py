"""Reads WAV files and streams. It needs no PyAV, so the gateway can use it too."""

import re
import struct

from streamproc.errors import BadFrame
from streamproc.media._audio.reader import AudioFormat, ContainerReader, Piece

#: By WAV's format tag and the bytes in one sample.
_WAV_ENCODINGS = {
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
_CHUNK_NAME = re.compile(rb"RIFF|RF64|LIST|JUNK|fmt |data|id3 |ID3 |cue |bext|iXML|smpl|PAD |FLLR|_PMX")
_PACKET_SAMPLES = 16000


class WavReader(ContainerReader, tag="Wav"):
    """Also takes one WAV file after another, and a header whose length is missing or too short."""

    stride: int = 0
    #: What is left of the data chunk, with None for no end.
    left: int | None = 0
    padding: int = 0
    after_data: bool = False

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        if self.left != 0:
            return self._read_samples(data, at, pieces)
        if len(data) < at + 8:
            return None
        name, size = struct.unpack_from("<4sI", data, at)
        if self.after_data and not _CHUNK_NAME.match(name):
            self.left = None
            return self._read_samples(data, at, pieces)
        if name in (b"RIFF", b"RF64"):
            self.after_data = False
            return at + 12
        if name == b"data":
            if not self.stride:
                raise BadFrame("the WAV header has no format chunk before its data")
            # A writer that cannot seek back leaves 0 or a huge size.
            self.left = size - size % self.stride if self.stride <= size < 2**31 - 2**16 else None
            self.padding, self.after_data = size % self.stride + size % 2, True
            return at + 8
        if name == b"fmt ":
            if not 16 <= size <= 1024:
                raise BadFrame("the WAV header is damaged")
            if len(data) < at + 8 + size:
                return None
            pieces.append(self._format(data[at + 8 : at + 8 + size]))
        elif not name.isascii() or not name.decode().isprintable():
            raise BadFrame("the WAV header is damaged")
        return int(at + 8 + size + size % 2)

    def _read_samples(self, data: bytes, at: int, pieces: list[Piece]) -> int:
        packet = whole_samples(data, at, at + self.left if self.left else len(data), self.stride)
        pieces += [packet] if packet else []
        if self.left:
            self.left -= len(packet)
        return at + len(packet) + (self.padding if self.left == 0 else 0)

    def _format(self, chunk: bytes) -> AudioFormat:
        tag, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", chunk)
        if tag == _EXTENSIBLE:
            tag = int.from_bytes(chunk[24:26], "little")
        width = (bits + 7) // 8
        if (tag, width) not in _WAV_ENCODINGS:
            raise BadFrame(f"a live WAV stream must hold PCM, A-law or mu-law, not format {tag:#x}")
        self.stride = width * channels
        return AudioFormat(f"pcm_{_WAV_ENCODINGS[tag, width]}", rate, channels)


def whole_samples(data: bytes, at: int, stop: int, stride: int) -> bytes:
    return data[at : at + stride * min(_PACKET_SAMPLES, (min(stop, len(data)) - at) // stride)]
