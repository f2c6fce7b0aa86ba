"""Runs the decoder's steps in a few fixed shapes, each of which is one CUDA graph on a GPU."""

import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from streamproc.tensors import Graphed, Uploader
from streamproc_speech._whisper.decoder import RowGroup, WhisperDecoder, positions, unpack
from streamproc_speech._whisper.step import CHOICES, DecoderStep, Predictions

# An opening, a draft or a probe is run in pieces of this many tokens, for up to this many rows at once.
_WIDE, _WIDE_ROWS = 32, (1, 2, 4, 8)
# These many audio positions and slots suffice for a live window with its left context. Reading only them
# takes under half the memory traffic of a whole row.
_NEAR = (800, 256)

Arrays = list[npt.NDArray[np.generic]]


class GraphedDecoder:
    def __init__(self, decoder: WhisperDecoder, device: torch.device) -> None:
        self._decoder, rows = decoder, len(decoder.memory.lengths)
        self._uploader = Uploader(device, buffers=16)
        self._all_rows = torch.arange(rows, device=device)
        whole = decoder.audio_positions, decoder.slots
        self._reaches = sorted({(min(_NEAR[0], whole[0]), min(_NEAR[1], whole[1])), whole})
        sizes = {
            CHOICES: [min(2**power, rows) for power in range(rows.bit_length() + 1)],
            _WIDE: [min(size, rows) for size in _WIDE_ROWS],
        }
        self._graphs = {
            (width, reach): Graphed(
                functools.partial(self._forward, reach[0]),
                *(torch.from_numpy(array)[0].to(device) for array in self._padded([], [], 1, width, reach)),
                sizes=sizes[width],
            )
            for width in sizes
            for reach in self._reaches
        }

    def __call__(self, steps: Sequence[DecoderStep]) -> list[Predictions]:
        narrow = [step for step in steps if _is_narrow(step)]
        wide = [step for step in steps if not _is_narrow(step)]
        passes = [(CHOICES, narrow)] if narrow else []
        for first in range(0, max((len(step.tokens) for step in wide), default=0), _WIDE):
            passes.append((_WIDE, [_piece(step, first) for step in wide if len(step.tokens) > first]))
        outputs = [self._replay(width, pieces) for width, pieces in passes]
        return unpack(torch.cat(outputs), [piece for _, pieces in passes for piece in pieces], steps)

    def _replay(self, width: int, steps: Sequence[DecoderStep]) -> Tensor:
        """Most steps are narrow. They run every row up to the highest, so that no cache has to be copied."""
        places = [step.row for step in steps] if width == CHOICES else range(len(steps))
        length = max(self._decoder.memory.lengths[step.row] for step in steps)
        slots = max(step.sees.shape[1] for step in steps)
        reach = next(each for each in self._reaches if each[0] >= length and each[1] >= slots)
        inputs = self._padded(steps, places, max(places) + 1, width, reach)
        outputs = self._graphs[width, reach](*map(self._upload, inputs))
        stops = [place * width + len(step.tokens) for place, step in zip(places, steps, strict=True)]
        wanted = [
            at for stop, step in zip(stops, steps, strict=True) for at in range(stop - step.wanted, stop)
        ]
        return outputs.flatten(0, 1)[self._upload(np.array(wanted, int))]

    def _forward(
        self,
        length: int,
        numbers: Tensor,
        sees: Tensor,
        rows: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """A graph's body. It must not wait for the device, or copy from the host."""
        count, width = numbers.shape[:2]
        span = RowGroup(slice(count) if rows is None else rows, slice(None), sees[:, None], length, hidden)
        of_tokens = (self._all_rows[:count] if rows is None else rows)[:, None].expand(-1, width).flatten()
        x, attention = self._decoder.forward(*numbers.flatten(0, 1).unbind(1), of_tokens, spans=[span])
        return self._decoder.predict(x, attention).view(count, width, -1)

    def _padded(
        self,
        steps: Sequence[DecoderStep],
        places: Sequence[int],
        count: int,
        width: int,
        reach: tuple[int, int],
    ) -> Arrays:
        """The arguments of `_forward`. Padding writes to the spare slot, which nothing reads."""
        numbers = np.tile(np.array([0, self._decoder.slots, 0]), (count, width, 1))
        sees = np.zeros((count, width, reach[1]), bool)
        # A token that saw nothing would give NaN.
        sees[..., 0] = True
        cells: list[int] = []
        tokens: list[int] = []
        slots: list[int] = []
        for place, step in zip(places, steps, strict=True):
            size, stop = step.sees.shape
            sees[place, :size, :stop] = step.sees
            cells += range(place * width, place * width + size)
            tokens += step.tokens
            slots += range(step.slot, stop)
        numbers.reshape(-1, 3)[cells, :2] = np.transpose([tokens, slots])
        numbers[..., 2] = positions(sees)
        if width == CHOICES:
            return [numbers, sees]
        rows, hidden = np.zeros(count, int), np.zeros((count, 1, width, reach[0]), bool)
        for place, step in zip(places, steps, strict=True):
            rows[place] = step.row
            if step.hidden is not None:
                hidden[place, 0, : step.hidden.shape[0], : step.hidden.shape[1]] = step.hidden
        return [numbers, sees, rows, hidden]

    def _upload(self, array: npt.NDArray[np.generic]) -> Tensor:
        return self._uploader.upload(array).tensor()


def _is_narrow(step: DecoderStep) -> bool:
    return len(step.tokens) <= CHOICES and step.hidden is None


def _piece(step: DecoderStep, first: int) -> DecoderStep:
    stop = min(first + _WIDE, len(step.tokens))
    wanted = max(0, stop - max(first, len(step.tokens) - step.wanted))
    sees = step.sees[first:stop, : step.slot + stop]
    hidden = None if step.hidden is None else step.hidden[first:stop]
    return DecoderStep(step.row, step.slot + first, step.tokens[first:stop], sees, wanted, hidden)
