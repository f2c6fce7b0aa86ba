"""The way of a frame from a user's thread or task into a session's core."""

from collections import deque

from streamproc._client.core import SessionCore
from streamproc._client.failover import Failover
from streamproc._client.handle import Handle
from streamproc._client.hub import Hub
from streamproc._client.reply import Reply
from streamproc._client.waiting import TaskWaiting


class Sender(Handle[SessionCore]):
    def __init__(
        self, client: object, hub: Hub, core: SessionCore, waiting: TaskWaiting, route: Failover
    ) -> None:
        super().__init__(client, hub, core, waiting, route)
        #: Frames that the event loop has yet to take.
        self._handed: deque[tuple[bytes, float | None, bool, Reply, deque[Reply] | None]] = deque()

    def try_submit(
        self, data: bytes, timeout: float | None, keep: bool, reply: Reply, queue: deque[Reply] | None = None
    ) -> bool:
        """False if there is no room. The reply joins `queue` as it is numbered, so that is in order."""
        core = self.core
        if core.error is not None:
            raise self.reporting(core.error)
        if timeout is not None and not (timeout := float(timeout)) >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
        if not core.has_room(len(data), len(self._handed)):
            return False
        core.check(len(data))
        self._handed.append((data, timeout, bool(keep), reply, queue))
        self.waiting.on_loop(self._take)
        return True

    def _take(self) -> None:
        handed = self._handed
        while handed:
            # It leaves only once the core has it, so that a thread that looks never finds too much room.
            data, timeout, keep, reply, queue = handed[0]
            self.core.submit(data, timeout, keep, reply)
            if queue is not None:
                queue.append(reply)
            handed.popleft()
        self._connector.flush()

    def catch_up(self) -> None:
        """Return once the event loop has taken every frame."""
        self.waiting.call(self._take)

    async def wait_for_room(self, size: int) -> None:
        await self.open()
        if self._handed:  # an interrupt may have come before the loop was told
            self.waiting.on_loop(self._take)
        await self.waiting.until(lambda: self.core.has_room(size, len(self._handed)))
