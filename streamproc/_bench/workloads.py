"""The built-in workloads' handlers. Serve one as `gru=streamproc._bench.workloads:Gru`."""

import time
from typing import Any

from streamproc._bench.models import GRU_WIDTH, IMAGE_SHAPE, Array, FramesModel, GruModel
from streamproc.errors import BadFrame, SetupError
from streamproc.handler import Handler, Stream, batched


class _Recurrent(Handler):
    """A model whose reply is its next state."""

    model: GruModel | FramesModel
    shape: tuple[int, ...]
    dtype: str

    def open(self) -> Array:
        return self.model.first_state()

    async def process(self, stream: Stream, frame: Any) -> Any:
        if getattr(frame, "shape", None) != self.shape or frame.dtype.char != self.dtype:
            raise BadFrame(f"a frame must be an array of shape {self.shape} and type '{self.dtype}'")
        stream.state = await self.step((frame, stream.state))
        return stream.state

    @batched(max_size=64)
    def step(self, items: list[tuple[Array, Array]]) -> list[Array]:
        return self.model.step(items)


class Gru(_Recurrent):
    """256 floats in, one GRUCell step, the new state out."""

    shape, dtype = (GRU_WIDTH,), "f"

    def __init__(self, device: str = "cpu") -> None:
        self.model = GruModel(device)


class Frames(_Recurrent):
    """A raw 640x480 RGB image in, two numbers out."""

    shape, dtype = IMAGE_SHAPE, "B"

    def __init__(self, device: str = "cpu") -> None:
        self.model = FramesModel()


class Sleeper(Handler):
    """A stand-in for a model on an accelerator: a batch sleeps for a fixed time plus a time per item."""

    def __init__(self, device: str = "cpu", batch_ms: float = 10.0, item_ms: float = 0.25) -> None:
        if batch_ms < 0 or item_ms < 0:
            raise SetupError(f"batch_ms and item_ms cannot be negative, as in {batch_ms} and {item_ms}")
        self.batch_ms = batch_ms
        self.item_ms = item_ms

    def open(self) -> int:
        return 0

    async def process(self, stream: Stream, frame: Any) -> int:
        if not isinstance(frame, int):
            raise BadFrame("a frame must be an integer")
        total: int = await self.step(stream.state + frame)
        stream.state = total
        return total

    @batched(max_size=64)
    def step(self, totals: list[int]) -> list[int]:
        time.sleep((self.batch_ms + self.item_ms * len(totals)) / 1000)
        return totals
