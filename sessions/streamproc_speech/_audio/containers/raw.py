"""Bare samples, without a container."""

import numpy as np

from streamproc import BadFrame
from streamproc.media._audio.reader import ContainerReader, Piece
from streamproc.media._audio.wav import whole_samples

#: The bytes in one sample, for the encodings that bare samples may have.
ENCODINGS = {"s16le": 2, "f32le": 4, "mulaw": 1, "alaw": 1}


class RawReader(ContainerReader, tag="Raw"):
    stride: int
    floats: bool

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        packet = whole_samples(data, at, len(data), self.stride)
        if self.floats:
            check_floats(packet)
        pieces += [packet] if packet else []
        return at + len(packet)


def check_floats(data: bytes) -> None:
    if not np.isfinite(np.frombuffer(data, "<f4", len(data) // 4)).all():
        raise BadFrame("the audio has NaN or infinite samples; is its encoding really f32le?")
