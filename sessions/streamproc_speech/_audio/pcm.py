"""Samples of any rate and number of channels to 16 kHz. The output is the same however they were chunked."""

import functools
import math
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import numpy.typing as npt

from streamproc.media.sound import Mixer

RATE = 16000

Samples = npt.NDArray[np.int16]
Floats = npt.NDArray[np.float32]

_ZERO_CROSSINGS = 16
_PASSBAND = 0.95
_OUTPUTS_AT_ONCE = 4096


@dataclass(slots=True)
class Resampler:
    """A windowed-sinc resampler. FFmpeg's is not used, because a snapshot cannot hold its state."""

    sample_rate: int
    #: The float32 input that the filter has not finished with.
    held: bytes = b""
    produced: int = 0

    def resample(self, fresh: Floats) -> Floats:
        """Output n is a dot product of the inputs around position n * down / up."""
        if self.sample_rate == RATE:
            return fresh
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


@dataclass(slots=True)
class SampleConverter:
    sample_rate: int
    channels: int
    #: None keeps the channels apart.
    mixer: Mixer | None
    resamplers: list[Resampler]

    @classmethod
    def new(cls, sample_rate: int, channels: int, split: bool) -> Self:
        resamplers = [Resampler(sample_rate) for _ in range(channels if split else 1)]
        return cls(sample_rate, channels, None if split else Mixer(sample_rate), resamplers)

    def convert(self, samples: Floats | Samples) -> list[Samples]:
        """[samples, channels], on the scale of int16, to the mix or to each channel."""
        if samples.dtype == np.int16 and self.channels == 1 and self.sample_rate == RATE:
            return [cast(Samples, samples[:, 0])]
        floats = samples.astype(np.float32, copy=False)
        tracks = [self.mixer.mix(floats)] if self.mixer else list(floats.T)
        return [
            np.rint(resampler.resample(track)).clip(-32768, 32767).astype("<i2")
            for resampler, track in zip(self.resamplers, tracks, strict=True)
        ]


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
