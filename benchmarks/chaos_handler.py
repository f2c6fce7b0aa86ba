"""The handler that chaos.py serves: a count and a running checksum of a stream's frames."""

import zlib
from dataclasses import dataclass

import streamproc

#: So that a state that is never freed shows in resident memory.
BALLAST_BYTES = 16_384


@dataclass
class State:
    count: int
    checksum: int
    ballast: bytes


class Tally(streamproc.Handler):
    def open(self) -> State:
        return State(0, 0, b"\x01" * BALLAST_BYTES)

    async def process(self, stream: streamproc.Stream, frame: bytes) -> list[int]:
        state = stream.state
        state.count += 1
        state.checksum = await self.step((frame, state.checksum))
        return [state.count, state.checksum]

    async def close(self, stream: streamproc.Stream) -> int:
        return int(stream.state.count)

    @streamproc.batched
    def step(self, items: list[tuple[bytes, int]]) -> list[int]:
        return [zlib.crc32(frame, checksum) for frame, checksum in items]
