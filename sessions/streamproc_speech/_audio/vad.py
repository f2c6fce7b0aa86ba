"""Silero's voice activity model, over any number of blocks of any number of streams in one pass."""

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
        self._fourier = weights["stft_conv.weight"][:, 0]
        hertz = torch.fft.rfftfreq(_FFT, 1 / RATE)
        comb = (1 + torch.cos(2 * torch.pi * hertz / _PITCH_HZ)).square()
        comb = comb / comb.square().mean().sqrt() * (hertz > _RUMBLE_HZ)
        self._gains = torch.stack([torch.ones_like(comb), comb])[:, None]
        # The convolutions see at most four steps, so each is faster unrolled into one matrix.
        self._layers = []
        steps = (CONTEXT + BLOCK + CONTEXT - _FFT) // (_FFT // 2) + 1
        for number, stride in enumerate(_STRIDES, 1):
            weight, bias = weights[f"conv{number}.weight"], weights[f"conv{number}.bias"]
            impulses = torch.eye(steps * weight.shape[1]).view(-1, steps, weight.shape[1]).mT
            responses = functional.conv1d(impulses, weight, None, stride, padding=1).mT
            steps = responses.shape[1]
            self._layers.append((responses.flatten(1).T.contiguous(), bias.repeat(steps)))
        self._lstm = torch.nn.LSTM(MEMORY_SHAPE[-1], MEMORY_SHAPE[-1], batch_first=True)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        self._lstm.load_state_dict({f"{name}_l0": weights[f"lstm_cell.{name}"] for name in names})
        self._output = weights["final_conv.weight"][..., 0], weights["final_conv.bias"]

    @torch.no_grad()
    def __call__(self, items: Sequence[VadInput]) -> list[VadOutput]:
        counts = [len(item.samples) // BLOCK for item in items]
        features = torch.split(self._features([item.samples for item in items]), counts)
        heard = {}
        # Padding would change a stream's LSTM state, so only streams of equal length share a call.
        for count in set(counts):
            alike = [index for index in range(len(items)) if counts[index] == count]
            before = torch.from_numpy(np.concatenate([items[index].memory for index in alike], axis=1))
            inputs = torch.cat([features[index].transpose(0, 1) for index in alike])
            outputs, after = self._lstm(inputs, (before[:1], before[1:]))
            probabilities = functional.linear(outputs.relu(), *self._output).sigmoid()[..., 0].numpy()
            memories = torch.cat(after).numpy()
            for place, index in enumerate(alike):
                pair = slice(2 * place, 2 * place + 2)
                heard[index] = VadOutput(probabilities[pair].T, memories[:, pair].copy())
        return [heard[index] for index in range(len(items))]

    def _features(self, streams: Sequence[Samples]) -> torch.Tensor:
        """[blocks of all the streams, 2, width]"""
        views = [np.lib.stride_tricks.sliding_window_view(s, CONTEXT + BLOCK)[::BLOCK] for s in streams]
        blocks = np.concatenate(views)
        mirrored = np.concatenate([blocks, blocks[:, -2 : -2 - CONTEXT : -1]], axis=1)
        x = torch.from_numpy(mirrored / np.float32(32768)).unfold(1, _FFT, _FFT // 2)
        real, imaginary = functional.linear(x.contiguous(), self._fourier).chunk(2, dim=-1)
        x = (torch.hypot(real, imaginary)[:, None] * self._gains).flatten(2)
        for weight, bias in self._layers:
            x = functional.linear(x, weight, bias).relu_()
        return x
