"""The handler that the chaos run serves: a count and a running checksum of a stream's frames.

A frame that is a map, not bytes, makes trouble instead.
"""

import hashlib
import os
import signal
import time
import zlib
from dataclasses import dataclass
from typing import Any

import streamproc

#: So that a state that is never freed shows in resident memory.
BALLAST_BYTES = 16_384
MODEL_SECONDS = 0.02


@dataclass
class State:
    count: int
    checksum: int
    ballast: bytes


def _fail(frame: dict[str, Any], here: str) -> None:
    if frame.get("crash") == here:
        os.kill(os.getpid(), signal.SIGKILL)
    if frame.get("hang") == here:
        time.sleep(3600)


class Tally(streamproc.Handler):
    def open(self) -> State:
        return State(0, 0, b"\x01" * BALLAST_BYTES)

    async def process(self, stream: streamproc.Stream, frame: Any) -> list[int] | None:
        if type(frame) is dict:
            return await self._make_trouble(stream, frame)
        state = stream.state
        state.count += 1
        state.checksum = await self.step((frame, state.checksum))
        return [state.count, state.checksum]

    async def close(self, stream: streamproc.Stream) -> int:
        return int(stream.state.count)

    @streamproc.batched
    def step(self, items: list[tuple[bytes, int]]) -> list[int]:
        return [zlib.crc32(frame, checksum) for frame, checksum in items]

    @streamproc.batched(max_size=16)
    def model(self, frames: list[dict[str, Any]]) -> list[None]:
        for frame in frames:
            _fail(frame, "batch")
        time.sleep(MODEL_SECONDS)
        return [None] * len(frames)

    async def _make_trouble(self, stream: streamproc.Stream, frame: dict[str, Any]) -> None:
        _fail(frame, "process")
        until = time.perf_counter() + frame.get("spin", 0)
        while time.perf_counter() < until:
            pass
        for _ in range(frame.get("partials", 0)):
            stream.emit(bytes(100_000))
        await stream.run_in_thread(_fail, frame, "thread")
        await stream.run_in_thread(time.sleep, frame.get("thread", 0))
        await self.model.map([frame] * frame.get("items", 1))


class FullTally(Tally):
    """Its ordinary frames too go through `decode`, a thread and the model, so they meet trouble at each."""

    def decode(self, data: Any) -> Any:
        if type(data) is dict:
            _fail(data, "decode")
            until = time.thread_time() + data.get("decode", 0)
            while time.thread_time() < until:
                hashlib.sha256(bytes(2**22)).digest()  # like an image decoder, it lets go of the GIL
        return data

    async def process(self, stream: streamproc.Stream, frame: Any) -> list[int] | None:
        await stream.run_in_thread(len, frame)
        await self.model({})
        return await super().process(stream, frame)
