"""Whisper's log-mel spectrogram, computed on the model's device."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from streamproc_speech._audio.pcm import RATE

_FFT = 400
_HOP = 160
_RANGE_DECADES = 8.0


class LogMel:
    def __init__(self, bands: int, device: torch.device) -> None:
        self._taper = torch.hann_window(_FFT, device=device)
        self._filters = torch.from_numpy(_mel_filters(bands)).to(device, torch.float32)

    def __call__(self, samples: Tensor) -> Tensor:
        """[windows, samples] of int16, each ending in zeros, to [windows, bands, frames]."""
        spectrum = torch.stft(samples.float() / 32768, _FFT, _HOP, window=self._taper, return_complex=True)
        spectrum = spectrum[..., :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        decades = (self._filters @ power).clamp_(min=1e-10).log10_()
        # The floor is each window's own, so a loud neighbour in the batch changes nothing.
        floor = decades.amax(dim=(1, 2), keepdim=True) - _RANGE_DECADES
        return (torch.maximum(decades, floor) + 4) / 4


def _mel_filters(bands: int) -> npt.NDArray[np.float64]:
    """Triangles of equal area on Slaney's scale, which is linear to 1 kHz (15 mel) and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, RATE / 2, _FFT // 2 + 1)
    triangles = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clip(min=0)
    filters: npt.NDArray[np.float64] = triangles * 2 / (high - low)
    return filters
