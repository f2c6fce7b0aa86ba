"""Silero's voice activity model, over any number of blocks of any number of streams in one call."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional

from streamproc_speech._audio.pcm import RATE, Floats, Samples

#: Samples that get one probability: 32 ms.
BLOCK = 512
#: The model finds no speech unless it is also given this many samples from before the block.
CONTEXT = 64
#: The two halves of the LSTM's state, for the sound as it is and for the sound given a pitch.
MEMORY_SHAPE = (2, 2, 128)

_FFT = 256
# The samples in each of a block's spectra, [1, spectra, _FFT]. The model mirrors the block's end.
_FRAMES = np.lib.stride_tricks.sliding_window_view(
    np.pad(np.arange(CONTEXT + BLOCK), (0, CONTEXT), "reflect"), _FFT
)[None, :: _FFT // 2].copy()
_STRIDES = (1, 2, 2, 1)
# The model relies on a voice's harmonics, which a whisper lacks. So it listens a second time, through a comb
# filter that gives the sound this pitch and removes the rumble below. Small changes to the pitch matter.
_PITCH_HZ, _RUMBLE_HZ = 191, 280


class VadInput(NamedTuple):
    #: CONTEXT samples, then whole blocks.
    samples: Samples
    memory: Floats


class VadOutput(NamedTuple):
    #: [blocks, 2]: from the sound as it is, and from the sound given a pitch.
    probabilities: Floats
    memory: Floats


def model_folder() -> Path:
    # Importing the package would set torch to one thread.
    spec = importlib.util.find_spec("silero_vad")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'silero_vad'", name="silero_vad")
    return Path(spec.origin).parent / "data"


class SileroVad:
    """Always runs on the CPU, since the model is too small to repay a copy to a GPU."""

    def __init__(self) -> None:
        weights = safetensors.torch.load_file(model_folder() / "silero_vad_16k.safetensors")
        # The model spells out a Fourier transform, whose first row is the bare taper.
        self._taper = weights["stft_conv.weight"][0, 0] / 32768
        hertz = torch.fft.rfftfreq(_FFT, 1 / RATE)
        comb = (1 + torch.cos(2 * torch.pi * hertz / _PITCH_HZ)).square()
        comb = comb / comb.square().mean().sqrt() * (hertz > _RUMBLE_HZ)
        self._gains = torch.stack([torch.ones_like(comb), comb])[:, None]
        # The convolutions see at most four steps, so each is faster unrolled into one matrix.
        self._layers = []
        steps = _FRAMES.shape[1]
        for number, stride in enumerate(_STRIDES, 1):
            weight, bias = weights[f"conv{number}.weight"], weights[f"conv{number}.bias"]
            impulses = torch.eye(steps * weight.shape[1]).view(-1, steps, weight.shape[1]).mT
            responses = functional.conv1d(impulses, weight, None, stride, padding=1).mT
            steps = responses.shape[1]
            self._layers.append((responses.flatten(1).T.contiguous(), bias.repeat(steps)))
        self._lstm = [
            weights[f"lstm_cell.{name}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        ]
        self._output = weights["final_conv.weight"][..., 0], weights["final_conv.bias"]

    def __call__(self, items: Sequence[VadInput]) -> list[VadOutput]:
        # Padding would change a stream's LSTM state, so only streams of equal length share a pass.
        by_length: dict[int, list[int]] = {}
        for index, item in enumerate(items):
            by_length.setdefault(len(item.samples), []).append(index)
        heard: dict[int, VadOutput] = {}
        for alike in by_length.values():
            heard.update(zip(alike, self._pass([items[index] for index in alike]), strict=True))
        return [heard[index] for index in range(len(items))]

    def _pass(self, items: Sequence[VadInput]) -> list[VadOutput]:
        samples = np.array([item.samples for item in items], np.float32)
        count, size = samples.shape
        shape, strides = (size // BLOCK, count, CONTEXT + BLOCK), (4 * BLOCK, 4 * size, 4)
        blocks = np.ndarray(shape, np.float32, samples, strides=strides)
        spectra = torch.fft.rfft(torch.from_numpy(blocks.take(_FRAMES, axis=2)).mul_(self._taper))
        # From here on: [blocks, each stream as it is and then with a pitch, width].
        x = (spectra.abs() * self._gains).view(shape[0], 2 * count, -1)
        for weight, bias in self._layers:
            x = functional.linear(x, weight, bias).relu_()
        before = torch.from_numpy(np.concatenate([item.memory for item in items], axis=1)).chunk(2)
        # What `torch.nn.LSTM` calls, after checks that take longer than the arithmetic.
        x, *after = torch.lstm(x, before, self._lstm, True, 1, 0.0, False, False, False)
        probabilities = functional.linear(x.relu_(), *self._output).sigmoid_().numpy()[..., 0]
        memories = torch.cat(after).numpy()
        return [
            VadOutput(probabilities[:, first : first + 2], memories[:, first : first + 2])
            for first in range(0, 2 * count, 2)
        ]
