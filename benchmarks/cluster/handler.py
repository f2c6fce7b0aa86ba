"""A count and a checksum of the frames. Like a tracker, it sometimes reveals what no replay would repeat."""

import random
import zlib

import streamproc

CHECKPOINT_EVERY = 101


class Lottery(streamproc.Handler):
    def open(self) -> dict:
        return {"count": 0, "checksum": 0, "ballast": b"\x01" * 16_384}

    async def process(self, stream: streamproc.Stream, frame: bytes) -> list[int]:
        state, draw = stream.state, 0
        if stream.seq % CHECKPOINT_EVERY == 0:
            draw = random.getrandbits(32)
            stream.checkpoint()
        state["count"] += 1
        state["checksum"] = await self.step((frame, state["checksum"] ^ draw))
        return [state["count"], state["checksum"], draw]

    async def close(self, stream: streamproc.Stream) -> int:
        return int(stream.state["count"])

    @streamproc.batched
    def step(self, items: list[tuple[bytes, int]]) -> list[int]:
        if any(not frame for frame, _ in items):
            raise streamproc.BadFrame("the frame is empty")
        return [zlib.crc32(frame, checksum) for frame, checksum in items]
