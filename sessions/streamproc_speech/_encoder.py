"""Whisper's encoder, at a cost that follows the length of the speech.

Whisper was trained on windows padded to 30 s, and stutters when the padding is cut off. But what each layer
makes of the padding hardly depends on the words before it. So the padding is encoded once, at start-up, and a
window computes only its own positions, which attend to themselves and to those stored keys and values.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streamproc.tensors import Uploader
from streamproc_speech._features import Features
from streamproc_speech._layers import SelfAttention, Weights
from streamproc_speech._pcm import RATE, Samples

SAMPLES_PER_POSITION = 320
# Padding just after the speech does depend on it, so about a second is the window's own.
_OWN_PADDING = 40
_GRANULE = 20
# Enough to cover the sound in the stored window, and the padding that follows it closely.
_FEWEST_POSITIONS = 120


class Encoder:
    def __init__(self, weights: Weights, config: dict[str, Any], reuse_padding: bool) -> None:
        self._heads: int = config["encoder_attention_heads"]
        self._decoder_heads: int = config["decoder_attention_heads"]
        self._uploader = Uploader(weights.device)
        self._features = Features(config["num_mel_bins"], weights.device)
        self._convolutions = [
            (weights.tensor(f"encoder.{name}.weight"), weights.tensor(f"encoder.{name}.bias"), stride)
            for name, stride in (("conv1", 1), ("conv2", 2))
        ]
        self._places = weights.tensor("encoder.embed_positions.weight")
        blocks = [f"encoder.layers.{index}" for index in range(config["encoder_layers"])]
        self._blocks = [(SelfAttention(weights, block), weights.feed_forward(block)) for block in blocks]
        self._norm = weights.norm("encoder.layer_norm")
        self._cross = [
            weights.linear(*(f"decoder.layers.{index}.encoder_attn.{part}_proj" for part in "kv"))
            for index in range(config["decoder_layers"])
        ]
        self.size = len(self._places)
        self._fewest = self.size
        # Keys and values of the stored window, [2, 1, heads, size, width]: each block's, then the decoder's.
        self._padding: list[Tensor] = []
        if reuse_padding:
            self._padding = [pair.contiguous() for pair in self._run([_hum()], keep_blocks=True)]
            self._fewest = _FEWEST_POSITIONS

    def positions(self, samples: Samples) -> int:
        """How many positions a window computes. It depends on nothing else in the batch."""
        wanted = math.ceil((len(samples) / SAMPLES_PER_POSITION + _OWN_PADDING) / _GRANULE) * _GRANULE
        return min(self.size, max(self._fewest, wanted))

    def __call__(self, windows: Sequence[Samples], rows: Sequence[int], table: Tensor) -> None:
        """Write what the decoder attends to into `table[layer, :, row]`, for each window's row."""
        for layer, pair in enumerate(self._run(windows)):
            for index, (row, window) in enumerate(zip(rows, windows, strict=True)):
                own = self.positions(window)
                table[layer, :, row, :, :own] = pair[:, index, :, :own]
                if own < self.size:
                    table[layer, :, row, :, own:] = self._padding[len(self._blocks) + layer][:, 0, :, own:]

    def _run(self, windows: Sequence[Samples], keep_blocks: bool = False) -> list[Tensor]:
        lengths = [self.positions(window) for window in windows]
        count, longest = len(windows), max(lengths)
        # One position over, so that the last one has padding to its right as it would in a full window.
        x = self._embed(windows, min(longest + 1, self.size))[:, :longest] + self._places[:longest]
        own = None
        if min(lengths) < longest:
            limits = self._uploader.upload(np.array(lengths)).tensor()
            own = torch.arange(longest, device=x.device)[:, None] < limits[:, None, None, None]

        kept = []
        for index, (attention, feed_forward) in enumerate(self._blocks):
            projected = attention.project(attention.norm(x)).view(count, longest, 3, self._heads, -1)
            projected = projected.permute(2, 0, 3, 1, 4)
            pair = projected[1:]
            if keep_blocks:
                kept.append(pair)
            if self._padding:
                padding = self._padding[index].expand(-1, count, -1, -1, -1)
                if own is not None:
                    pair = torch.where(own, pair, padding[..., :longest, :])
                pair = torch.cat([pair, padding[..., longest:, :]], dim=3)
            mixed = functional.scaled_dot_product_attention(projected[0], pair[0], pair[1])
            x = feed_forward(attention.merge(mixed.transpose(1, 2).flatten(2)).add_(x))

        x = self._norm(x)
        shape = (count, longest, 2, self._decoder_heads, -1)
        return kept + [project(x).view(shape).permute(2, 0, 3, 1, 4) for project in self._cross]

    def _embed(self, windows: Sequence[Samples], positions: int) -> Tensor:
        batch = np.zeros((len(windows), positions * SAMPLES_PER_POSITION), np.int16)
        for padded, window in zip(batch, windows, strict=True):
            padded[: len(window)] = window[: len(padded)]
        x = self._features(self._uploader.upload(batch).tensor()).to(self._places.dtype)
        for weight, bias, stride in self._convolutions:
            x = functional.gelu(functional.conv1d(x, weight, bias, stride, padding=1))
        return x.mT.contiguous()


def _hum() -> Samples:
    """A voice-like sound without words. Padding that follows a voice differs from an empty window's."""
    time = np.arange(int(1.5 * RATE)) / RATE
    phase = 2 * np.pi * np.cumsum(140 + 30 * np.sin(2 * np.pi * 1.3 * time)) / RATE
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 30))
    breath = np.random.RandomState(0).normal(scale=0.01, size=len(time))
    samples: Samples = (3000 * (voice * np.sin(4 * np.pi * time) ** 2 + breath)).astype(np.int16)
    return samples
