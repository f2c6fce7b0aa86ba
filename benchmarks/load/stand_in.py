"""A handler with a set cost in Python, on a stand-in device that all its workers share."""

import fcntl
import time

import streamproc


class StandIn(streamproc.Handler):
    """The device is a file lock. A batch holds it, asleep, for `fixed_ms` and `item_ms` for each item."""

    def __init__(self, lock: str, python_ms: float = 0, fixed_ms: float = 0, item_ms: float = 0) -> None:
        self._lock, self._python, self._fixed, self._item = lock, python_ms, fixed_ms, item_ms

    def open(self) -> int:
        return 0

    async def process(self, stream: streamproc.Stream, frame: None) -> int:
        await self.model(frame)
        done = time.thread_time() + self._python / 1000
        while time.thread_time() < done:
            sum(range(500))
        stream.state += 1
        return stream.state

    @streamproc.batched(max_size=16, background=True)
    def model(self, items: list[None]) -> list[None]:
        with open(self._lock, "w") as device:
            fcntl.flock(device, fcntl.LOCK_EX)
            time.sleep((self._fixed + self._item * len(items)) / 1000)
        return items
