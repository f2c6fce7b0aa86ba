from typing import Any

import streamproc


class Sink(streamproc.Handler):
    """Does as little as a batched handler can, so that what is left is the cost of moving frames."""

    async def process(self, stream: streamproc.Stream, frame: Any) -> int:
        return await self.measure(frame)

    @streamproc.batched(max_size=256)
    def measure(self, frames: list[bytes]) -> list[int]:
        return [len(frame) for frame in frames]
