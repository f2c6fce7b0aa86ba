"""A client's bytes to 16 kHz mono samples. The output is the same however the bytes were chunked."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from streamproc import BadFrame

RATE = 16000
#: Bytes in one sample of one channel.
ENCODINGS = {"s16le": 2, "f32le": 4, "mulaw": 1}

Samples = npt.NDArray[np.int16]
Floats = npt.NDArray[np.float32]

_ZERO_CROSSINGS = 16
_PASSBAND = 0.95
_OUTPUTS_AT_ONCE = 4096


@dataclass(slots=True)
class Converter:
    sample_rate: int
    channels: int
    encoding: str
    #: The bytes of a sample that a chunk's end cut in two.
    partial: bytes = b""
    #: The float32 input that the resampling filter has not finished with.
    held: bytes = b""
    produced: int = 0

    @property
    def stride(self) -> int:
        return ENCODINGS[self.encoding] * self.channels

    def check(self, data: bytes) -> None:
        """Refuse what `convert` could not take, while nothing has been changed."""
        if self.encoding == "f32le":
            data = self.partial + data
            if not np.isfinite(np.frombuffer(data, "<f4", len(data) // 4)).all():
                raise BadFrame("the audio has NaN or infinite samples; is its encoding really f32le?")

    def convert(self, data: bytes) -> Samples:
        data = self.partial + data
        whole = len(data) - len(data) % self.stride
        data, self.partial = data[:whole], data[whole:]
        if (self.encoding, self.channels, self.sample_rate) == ("s16le", 1, RATE):
            return np.frombuffer(data, "<i2")
        mono = _decode(data, self.encoding).reshape(-1, self.channels).mean(axis=1)
        if self.sample_rate != RATE:
            mono = self._resample(mono)
        samples: Samples = np.rint(mono).clip(-32768, 32767).astype("<i2")
        return samples

    def _resample(self, fresh: Floats) -> Floats:
        """Output n is a dot product of the inputs around position n * down / up."""
        up, down, filters = _filters(self.sample_rate)
        taps = filters.shape[1]
        held = np.frombuffer(self.held, "<f4") if self.held else np.zeros(taps // 2 - 1, np.float32)
        inputs = np.concatenate([held, fresh])
        origin = self.produced * down // up
        stop = max(self.produced, -(-(origin + len(inputs) - taps + 1) * up // down))
        outputs = [np.zeros(0, np.float32)]
        for first in range(self.produced, stop, _OUTPUTS_AT_ONCE):
            whole, phase = np.divmod(np.arange(first, min(stop, first + _OUTPUTS_AT_ONCE)) * down, up)
            around = np.lib.stride_tricks.sliding_window_view(inputs, taps)[whole - origin]
            around *= filters[phase]
            outputs.append(around.sum(axis=1))
        self.held = inputs[stop * down // up - origin :].astype("<f4").tobytes()
        self.produced = stop
        return np.concatenate(outputs)


def _decode(data: bytes, encoding: str) -> Floats:
    """Samples on the scale of int16."""
    if encoding == "s16le":
        return np.frombuffer(data, "<i2").astype(np.float32)
    if encoding == "f32le":
        return np.array(np.frombuffer(data, "<f4").clip(-1, 1) * 32768, np.float32)
    code = 255 - np.frombuffer(data, np.uint8).astype(np.int32)
    magnitude = (((code & 15) * 8 + 132) << (code >> 4 & 7)) - 132
    return np.array(np.where(code & 128, -magnitude, magnitude), np.float32)


@functools.lru_cache(maxsize=8)
def _filters(sample_rate: int) -> tuple[int, int, Floats]:
    """A windowed sinc for each of the `up` fractions at which an output can fall between two inputs."""
    common = math.gcd(RATE, sample_rate)
    up, down = RATE // common, sample_rate // common
    cutoff = _PASSBAND * min(1.0, up / down)
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    distance = (np.arange(1 - reach, reach + 1) - np.arange(up)[:, None] / up).astype(np.float32)
    filters = np.sinc(cutoff * distance) * np.cos(np.pi / 2 * distance / reach) ** 2
    return up, down, filters / filters.sum(axis=1, keepdims=True)
