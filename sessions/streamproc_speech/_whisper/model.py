"""One Whisper checkpoint on one device: its vocabulary, encoder, decoder and cache."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from streamproc import SetupError
from streamproc_speech._audio.pcm import RATE, Samples
from streamproc_speech._whisper.checkpoint import load_checkpoint
from streamproc_speech._whisper.decoder import WhisperDecoder, slots
from streamproc_speech._whisper.encoder import WhisperEncoder
from streamproc_speech._whisper.graph_check import Decoder, graphs_agree
from streamproc_speech._whisper.graphed import GraphedDecoder
from streamproc_speech._whisper.layers import WhisperWeights
from streamproc_speech._whisper.padding_cache import padding_path
from streamproc_speech._whisper.step import SAMPLES_PER_POSITION, DecoderStep, Predictions
from streamproc_speech._whisper.talker_load import load_on_accelerator, load_on_cpu
from streamproc_speech._whisper.vocabulary import Vocabulary

_log = logging.getLogger("streamproc.speech")

_CPU_CACHE_BYTES = 480 * 2**20
# Every attention kernel but cuDNN's, which takes tens of milliseconds to plan each new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Whisper:
    def __init__(self, model: str, device: str, rows: int, reuse_padding: bool, graphs: bool | None) -> None:
        checkpoint = load_checkpoint(model)
        weights = WhisperWeights(checkpoint.weights, torch.device(device))
        config = checkpoint.config | {"alignment_heads": checkpoint.generation.get("alignment_heads")}
        self.fixed_shapes = weights.device.type == "cuda" if graphs is None else graphs
        padding_file = padding_path(checkpoint.folder, weights.device) if reuse_padding else None
        try:
            self.vocabulary = Vocabulary(checkpoint)
            self.rows = rows or _rows_that_fit(config, weights)
            with torch.no_grad(), sdpa_kernel(_ATTENTION):
                self._encoder = WhisperEncoder(weights, config, padding_file)
                self._decoder = decoder = WhisperDecoder(weights, config, self.vocabulary, self.rows)
                self._step: Decoder = (
                    GraphedDecoder(decoder, weights.device) if self.fixed_shapes else decoder
                )
        except KeyError as error:
            raise SetupError(f"the config.json of {model!r} lacks {error}") from None
        self.positions, self.slots = self._decoder.positions, self._decoder.slots
        self.longest_s = self._encoder.size * SAMPLES_PER_POSITION / RATE
        if self.fixed_shapes and not self._graphs_agree():
            _log.warning("Whisper runs without graphs, which is slower: they differ from the plain model")
            self._step, self.fixed_shapes = self._decoder, False
        on_cpu = weights.device.type == "cpu"
        #: The share of the worker's time that a live talker's final text takes. Timing it is the warm-up too.
        self.talker_load = load_on_cpu(self) if on_cpu else load_on_accelerator(self, self.rows)

    @torch.no_grad()
    def encode(self, windows: Sequence[Samples], rows: Sequence[int]) -> None:
        """Make each row ready to decode its window."""
        with sdpa_kernel(_ATTENTION):
            for group in self._passes(windows):
                self._encoder([windows[i] for i in group], [rows[i] for i in group], self._decoder.memory)
        for row in rows if self.fixed_shapes else []:
            self._decoder.clear(row)

    @torch.no_grad()
    def step(self, steps: Sequence[DecoderStep]) -> list[Predictions]:
        with sdpa_kernel(_ATTENTION):
            return self._step(steps)

    def encoded_positions(self, window: Samples) -> int:
        return self._encoder.positions(window)

    def _passes(self, windows: Sequence[Samples]) -> list[list[int]]:
        """Groups windows into passes. One long window fills a CPU, so only short, equal ones share there."""
        if self.fixed_shapes:
            return [list(range(len(windows)))]
        passes: dict[int, list[list[int]]] = {}
        for index, window in enumerate(windows):
            positions = self._encoder.positions(window)
            alike = passes.setdefault(positions, [])
            if not alike or (len(alike[-1]) + 1) * positions > self._encoder.size:
                alike.append([])
            alike[-1].append(index)
        return [group for alike in passes.values() for group in alike]

    def _graphs_agree(self) -> bool:
        noise = np.random.default_rng(0).integers(-3000, 3000, (self.rows, RATE), np.int16)
        for row, window in enumerate(noise):
            self.encode([window], [row])
        with torch.no_grad(), sdpa_kernel(_ATTENTION):
            return graphs_agree(self._step, self._decoder, self.rows, self.slots, self.vocabulary.start)


def _rows_that_fit(config: dict[str, Any], weights: WhisperWeights) -> int:
    positions = config["max_source_positions"] + slots(config)
    row_bytes: int = config["decoder_layers"] * 2 * positions * config["d_model"] * weights.dtype.itemsize
    if weights.device.type != "cuda":
        return min(16, max(4, _CPU_CACHE_BYTES // row_bytes))
    weight_bytes = sum(tensor.numel() for tensor in weights.tensors.values()) * weights.dtype.itemsize
    free_bytes = torch.cuda.mem_get_info(weights.device)[0] - weight_bytes
    return min(64, max(1, free_bytes // 3 // row_bytes))
