"""Whisper's encoder, at a cost that follows the length of the speech.

Whisper was trained on windows padded to 30 s, and stutters when the padding is cut off. But what each layer
makes of the padding hardly depends on the words before it. So the padding is encoded once, at start-up, and a
window computes only its own positions, which attend to themselves and to those stored keys and values.
Neighbours in the padding are nearly alike, so each run of them is stored as one, weighted by its length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streamproc.tensors import Uploader
from streamproc_speech._audio.pcm import RATE, Samples
from streamproc_speech._whisper.layers import SelfAttention, WhisperWeights
from streamproc_speech._whisper.log_mel import LogMel
from streamproc_speech._whisper.padding_cache import cached_padding
from streamproc_speech._whisper.step import SAMPLES_PER_POSITION

# The padding just after the speech depends on that speech, so each window computes this many of its
# positions.
_OWN_PADDING = 40
# Positions in one run of padding. The positions that a window computes are a multiple of this too.
_RUN = 20
# A window computes at least enough positions to cover the hum with which the stored padding was made.
_FEWEST_POSITIONS = 120


@dataclass
class CrossAttentionCache:
    """What the decoder attends to, for each row of its cache."""

    #: [layers, key or value, rows, heads, positions, width]
    pairs: Tensor
    #: [rows, positions], added to the attention scores: a run's log length, or -inf past a row's length.
    bias: Tensor
    lengths: list[int]


class WhisperEncoder:
    def __init__(self, weights: WhisperWeights, config: dict[str, Any], padding_file: Path | None) -> None:
        """Without a `padding_file` to keep the padding in, every window is encoded as a full one."""
        self._heads: int = config["encoder_attention_heads"]
        self._decoder_heads: int = config["decoder_attention_heads"]
        self._uploader = Uploader(weights.device)
        self._features = LogMel(config["num_mel_bins"], weights.device)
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
        # The stored keys and values, [2, 1, heads, runs, width]: each block's, then each decoder layer's.
        self._padding: list[Tensor] = []
        # For each stored key, the position that it starts at and its bias.
        self._starts = np.zeros(0, int)
        self._weights = np.zeros(0, np.float32)
        if padding_file and self.size % _RUN == 0 and self.size > _FEWEST_POSITIONS:
            # Whisper attends strongly to the very last positions, so those are not averaged.
            last = self.size - _RUN
            stored = cached_padding(padding_file, weights.device, lambda: self._encode_padding(last))
            heads = [self._heads] * len(self._blocks) + [self._decoder_heads] * len(self._cross)
            self._padding = [
                pair.unflatten(-1, (count, -1)).transpose(2, 3).contiguous()
                for pair, count in zip(stored, heads, strict=True)
            ]
            self._starts = np.append(np.arange(0, last, _RUN), np.arange(last, self.size))
            self._weights = np.log(np.diff(self._starts, append=self.size), dtype=np.float32)
            self._fewest = _FEWEST_POSITIONS

    def positions(self, samples: Samples) -> int:
        """How many positions a window computes. It depends on nothing else in the batch."""
        wanted = math.ceil((len(samples) / SAMPLES_PER_POSITION + _OWN_PADDING) / _RUN) * _RUN
        return min(self.size, max(self._fewest, wanted))

    def __call__(self, windows: Sequence[Samples], rows: Sequence[int], memory: CrossAttentionCache) -> None:
        """Fill each window's row: its own positions, then the padding that follows them."""
        pairs = self._run(windows)
        bias = np.full((len(windows), self.size), -np.inf, np.float32)
        for index, (row, window) in enumerate(zip(rows, windows, strict=True)):
            own = self.positions(window)
            first = self._first_run(own)
            memory.lengths[row] = length = own + len(self._starts) - first
            bias[index, :own], bias[index, own:length] = 0, self._weights[first:]
            for layer, pair in enumerate(pairs):
                memory.pairs[layer, :, row, :, :own] = pair[:, index, :, :own]
            for layer, padding in enumerate(self._padding[len(self._blocks) :]):
                memory.pairs[layer, :, row, :, own:length] = padding[:, 0, :, first:]
        for row, line in zip(rows, self._uploader.upload(bias).tensor(), strict=True):
            memory.bias[row] = line

    def _encode_padding(self, last: int) -> Tensor:
        """[layers, key or value, 1, runs, width of all heads]. Positions from `last` on are kept apart."""
        pairs = [pair.transpose(2, 3).flatten(3) for pair in self._run([_hum()], keep_blocks=True)]
        runs = [[pair[:, :, :last].unfold(2, _RUN, _RUN).mean(-1), pair[:, :, last:]] for pair in pairs]
        return torch.stack([torch.cat(parts, dim=2) for parts in runs])

    def _first_run(self, own: int) -> int:
        return int(self._starts.searchsorted(own))

    def _run(self, windows: Sequence[Samples], keep_blocks: bool = False) -> list[Tensor]:
        lengths = np.array([self.positions(window) for window in windows])[:, None]
        count, longest, first = len(windows), int(lengths.max()), self._first_run(lengths.min())
        # One position over, so that the last one has padding to its right as it would in a full window.
        x = self._embed(windows, min(longest + 1, self.size))[:, :longest] + self._places[:longest]
        bias = None
        if self._padding:
            # A window sees its own positions and the stored ones after them, whatever the batch is padded to.
            own = np.where(np.arange(longest) < lengths, 0, -np.inf)
            stored = np.where(self._starts[first:] >= lengths, self._weights[first:], -np.inf)
            bias = self._uploader.upload(np.hstack([own, stored])).tensor().to(x.dtype)[:, None, None]

        kept = []
        for index, (attention, feed_forward) in enumerate(self._blocks):
            projected = attention.project(attention.norm(x)).view(count, longest, 3, self._heads, -1)
            projected = projected.permute(2, 0, 3, 1, 4)
            pair = projected[1:]
            if keep_blocks:
                kept.append(pair)
            if self._padding:
                pair = torch.cat(
                    [pair, self._padding[index][..., first:, :].expand(-1, count, -1, -1, -1)], 3
                )
            mixed = functional.scaled_dot_product_attention(projected[0], pair[0], pair[1], bias)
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
