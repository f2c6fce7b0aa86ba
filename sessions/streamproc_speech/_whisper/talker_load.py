"""Estimates the share of a worker's time that one talker's final text takes, by timing the model briefly."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from streamproc_speech._audio.pcm import RATE, Samples
from streamproc_speech._whisper.step import DecoderStep, Predictions

# What a second of read English asks for with the default options. Windows include those that are heard again,
# and their length includes the left context. The opening, with that context's text, counts as two steps.
_WINDOWS, _WINDOW_S, _STEPS = 0.42, 6.6, 3.8
# An average step has two beams, after this many tokens.
_BEAMS, _TOKENS_BEFORE = 2, 30
# The time that the voice detector and the search take, whatever the checkpoint, and their time with the GIL.
_HOST_S, _GIL_S = 0.012, 0.005
# The share of Whisper's work that threads divide among them, going by one thread and two.
_PARALLEL = 0.73
# A shorter window is timed and scaled up, to keep start-up short.
_TIMED_S = 2
_ENCODES, _STEPS_TIMED = 2, 4


class TimedModel(Protocol):
    def encode(self, windows: Sequence[Samples], rows: Sequence[int]) -> None: ...
    def step(self, steps: Sequence[DecoderStep]) -> list[Predictions]: ...
    def encoded_positions(self, window: Samples) -> int: ...


def load_on_cpu(model: TimedModel, clock: Callable[[], float] = time.thread_time) -> float:
    """Takes the CPU time of one thread. Beside a busy process, more would spin and seem many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone_s = _model_seconds(model, 1, clock)
    finally:
        torch.set_num_threads(threads)
    return alone_s * (1 - _PARALLEL + _PARALLEL / threads) + _HOST_S


def load_on_accelerator(
    model: TimedModel, rows: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """A busy device has full batches. It works at the same time as the host, so the slower one counts."""
    return max(_model_seconds(model, rows, clock), _GIL_S)


def _model_seconds(model: TimedModel, batch: int, clock: Callable[[], float]) -> float:
    """Whisper's time for a second of speech. The fastest call of each kind counts, as the first is cold."""
    rows, window = range(batch), np.zeros(_TIMED_S * RATE, np.int16)
    steps = [DecoderStep.chain(row, _TOKENS_BEFORE, [0] * _BEAMS, _BEAMS) for row in rows]

    def seconds(encode: bool) -> float:
        started = clock()
        if encode:
            model.encode([window] * batch, rows)
        # Only a step waits for the device, so one follows each encode.
        model.step(steps)
        return (clock() - started) / batch

    both_s = min(seconds(encode=True) for _ in range(_ENCODES))
    step_s = min(seconds(encode=False) for _ in range(_STEPS_TIMED))
    usual = np.zeros(round(_WINDOW_S * RATE), np.int16)
    encode_s = max(0.0, both_s - step_s) * model.encoded_positions(usual) / model.encoded_positions(window)
    return _WINDOWS * encode_s + _STEPS * step_s
