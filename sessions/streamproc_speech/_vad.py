"""Silero's voice activity model, over any number of blocks of any number of streams in one pass."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional

from streamproc_speech._pcm import Floats, Samples

#: Samples that get one probability: 32 ms.
BLOCK = 512
#: The model hears nothing unless it is also given this many samples from before the block.
CONTEXT = 64
MEMORY_SHAPE = (2, 128)

_FFT = 256
_STRIDES = (1, 2, 2, 1)


class Listen(NamedTuple):
    #: CONTEXT samples, then whole blocks.
    samples: Samples
    memory: Floats


class Heard(NamedTuple):
    probabilities: Floats
    memory: Floats


def model_folder() -> Path:
    # Importing the package would set torch to one thread.
    spec = importlib.util.find_spec("silero_vad")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'silero_vad'", name="silero_vad")
    return Path(spec.origin).parent / "data"


class Vad:
    """Runs on the CPU beside any device: the model is too small to repay a copy."""

    def __init__(self) -> None:
        weights = safetensors.torch.load_file(model_folder() / "silero_vad_16k.safetensors")
        self._fourier = weights["stft_conv.weight"][:, 0]
        # The convolutions see at most four steps, so each is faster unrolled into one matrix.
        self._layers = []
        steps = (CONTEXT + BLOCK + CONTEXT - _FFT) // (_FFT // 2) + 1
        for number, stride in enumerate(_STRIDES, 1):
            weight, bias = weights[f"conv{number}.weight"], weights[f"conv{number}.bias"]
            impulses = torch.eye(steps * weight.shape[1]).view(-1, steps, weight.shape[1]).mT
            responses = functional.conv1d(impulses, weight, None, stride, padding=1).mT
            steps = responses.shape[1]
            self._layers.append((responses.flatten(1).T.contiguous(), bias.repeat(steps)))
        self._gates = (
            weights["lstm_cell.weight_ih"],
            weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"],
        )
        self._recurrent = weights["lstm_cell.weight_hh"].T.contiguous().numpy()
        self._output = weights["final_conv.weight"].flatten().numpy()
        self._output_bias = weights["final_conv.bias"].numpy()

    def __call__(self, items: Sequence[Listen]) -> list[Heard]:
        # Longest first, so that the streams still running at any step are the leading ones.
        order = sorted(range(len(items)), key=lambda index: -len(items[index].samples))
        counts = np.array([len(items[index].samples) // BLOCK for index in order])
        firsts = np.cumsum(counts) - counts
        inputs = self._gate_inputs([items[index].samples for index in order])
        memory = np.stack([items[index].memory for index in order], axis=1)
        outputs = np.empty((len(inputs), MEMORY_SHAPE[1]), np.float32)
        for step, running in enumerate((counts > np.arange(counts[0])[:, None]).sum(axis=1).tolist()):
            hidden, cell = memory[:, :running]
            blocks = firsts[:running] + step
            # einsum, unlike a BLAS product, rounds alike for any batch and starts no threads.
            gates = inputs[blocks] + np.einsum("sh,hg->sg", hidden, self._recurrent)
            gates = gates.reshape(running, 4, -1).swapaxes(0, 1)
            keep_new, keep_old, _, reveal = _sigmoid(gates)
            cell[:] = keep_old * cell + keep_new * np.tanh(gates[2])
            hidden[:] = outputs[blocks] = reveal * np.tanh(cell)
        probabilities = _sigmoid((outputs.clip(min=0) * self._output).sum(axis=1) + self._output_bias)
        heard = {
            index: Heard(probabilities[first : first + count], memory[:, place].copy())
            for place, (index, first, count) in enumerate(zip(order, firsts, counts, strict=True))
        }
        return [heard[index] for index in range(len(items))]

    @torch.no_grad()
    def _gate_inputs(self, streams: Sequence[Samples]) -> Floats:
        views = [np.lib.stride_tricks.sliding_window_view(s, CONTEXT + BLOCK)[::BLOCK] for s in streams]
        blocks = np.concatenate(views)
        mirrored = np.concatenate([blocks, blocks[:, -2 : -2 - CONTEXT : -1]], axis=1)
        x = torch.from_numpy(mirrored / np.float32(32768)).unfold(1, _FFT, _FFT // 2)
        real, imaginary = functional.linear(x.contiguous(), self._fourier).chunk(2, dim=-1)
        x = torch.hypot(real, imaginary).flatten(1)
        for weight, bias in self._layers:
            x = functional.linear(x, weight, bias).relu_()
        return functional.linear(x, *self._gates).numpy()


def _sigmoid(x: Floats) -> Floats:
    squashed: Floats = 0.5 + 0.5 * np.tanh(0.5 * x)
    return squashed
