"""The handlers whose sessions are in the recorded stores. A change here must still read them."""

import dataclasses
import zlib

import numpy as np
import torch

import streamproc
from streamproc.tensors import Row, StateTable


@dataclasses.dataclass
class Memory:
    """One of each thing that the default snapshot treats in its own way."""

    layer: torch.nn.Module
    row: Row
    hidden: torch.Tensor
    half: torch.Tensor
    ballast: np.ndarray


class Recurrent(streamproc.Handler):
    """Whole numbers throughout, so that results are equal on any machine."""

    def __init__(self, device):
        self.layer = torch.nn.Linear(3, 3, bias=False).requires_grad_(False)
        self.layer.weight.copy_(torch.tensor([[1.0, 1, 0], [0, 1, 1], [1, 0, 0]]))
        self.table = StateTable((3,))

    def open(self, ballast_bytes=1):
        half = torch.zeros((), dtype=torch.bfloat16)
        return Memory(self.layer, self.table.add(), torch.zeros(3), half, np.ones(ballast_bytes, np.uint8))

    async def process(self, stream, frame):
        state = stream.state
        state.hidden = state.layer(state.hidden) + frame
        state.half += frame
        self.table.scatter([state.row], (state.row.read() + state.hidden)[None])
        stream.checkpoint()
        return {
            "hidden": state.hidden.tolist(),
            "row": state.row.read().tolist(),
            "half": float(state.half),
            "ballast": int(state.ballast.sum()),
            "own layer": state.layer is self.layer,
        }

    def release(self, state):
        self.table.remove(state.row)


class Ordered(Recurrent):
    """Its ballast differs from place to place, so that pieces of a snapshot cannot be swapped unnoticed."""

    def open(self, ballast_bytes=1):
        state = super().open()
        state.ballast = (np.arange(ballast_bytes) // 50_000).astype(np.uint8)
        return state

    async def process(self, stream, frame):
        return await super().process(stream, frame) | {"checksum": zlib.crc32(stream.state.ballast)}

    async def close(self, stream):
        return stream.state.hidden.tolist()
