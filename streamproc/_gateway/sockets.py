"""The open sockets, HTTP and websockets alike, and the timer that cuts those that have gone quiet."""

import asyncio
import resource
import sys
import time
from collections.abc import Callable
from typing import Protocol

from streamproc._router.limits import Limits

#: This many connections beyond the limit are accepted, so that they can be told why they are refused.
_SPARE_CONNECTIONS = 64
#: File descriptors kept for the store, the log and a starting worker, so that clients cannot use them up.
_RESERVED_DESCRIPTORS = 64
_DESCRIPTORS_PER_WORKER = 3


class Socket(Protocol):
    @property
    def evictable(self) -> bool:
        """Whether cutting it interrupts neither a stream nor a request."""

    def check_timeouts(self, seconds: float) -> None:
        """Called every `seconds`, to close the socket if a time limit has passed."""

    def go_away(self) -> None:
        """Close gracefully, because the server is stopping."""

    def abort(self) -> None: ...


class Sockets:
    def __init__(self, limits: Limits, count_workers: Callable[[], int]) -> None:
        self.limits = limits
        #: Each socket with its API key's space, or with None if it has shown no valid key.
        self._open: dict[Socket, str | None] = {}
        #: Each space's sockets, oldest first.
        self._by_space: dict[str | None, dict[Socket, None]] = {}
        self._count_workers = count_workers
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._descriptors = descriptors if descriptors >= 0 else sys.maxsize
        self._sweep()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def _limit(self) -> int:
        kept = _SPARE_CONNECTIONS + _RESERVED_DESCRIPTORS + _DESCRIPTORS_PER_WORKER * self._count_workers()
        return max(1, min(self.limits.max_connections, self._descriptors - kept))

    def add(self, socket: Socket, space: str | None = None) -> None:
        self._put(socket, space)
        if len(self._open) > self._limit + _SPARE_CONNECTIONS and not self._evict(
            more_than=0, except_for=socket
        ):
            self._cut(socket)

    def assign(self, socket: Socket, space: str) -> None:
        if self._open.get(socket, space) != space:
            self.discard(socket)
            self._put(socket, space)

    def space_of(self, socket: Socket) -> str | None:
        return self._open.get(socket)

    def discard(self, socket: Socket) -> None:
        if socket in self._open:
            del self._by_space[self._open.pop(socket)][socket]

    def refusal(self, socket: Socket) -> str | None:
        """Why the socket must be refused, or None. A space with more sockets than its own loses one first."""
        if len(self._open) <= self._limit or socket not in self._open:
            return None
        if self._evict(more_than=len(self._by_space[self._open[socket]]), except_for=socket):
            return None
        by_flag = self._limit == self.limits.max_connections
        cause = "--max-connections" if by_flag else f"ulimit -n is {self._descriptors}"
        return f"the server is at its limit of {self._limit} connections ({cause})"

    def _put(self, socket: Socket, space: str | None) -> None:
        self._open[socket] = space
        self._by_space.setdefault(space, {})[socket] = None

    def _evict(self, more_than: int, except_for: Socket) -> bool:
        """Cut an evictable socket of the space with the most sockets, if it has `more_than` this many."""
        for held in sorted(self._by_space.values(), key=len, reverse=True):
            victim = next((each for each in held if each is not except_for and each.evictable), None)
            if victim is not None and len(held) > more_than:
                self._cut(victim)
                return True
        return False

    def _cut(self, socket: Socket) -> None:
        self.discard(socket)
        socket.abort()

    def _sweep(self) -> None:
        limits = self.limits
        seconds = min(1.0, limits.keepalive_seconds / 4, limits.open_seconds / 4, limits.body_seconds / 4)
        self._sweeper = asyncio.get_running_loop().call_later(seconds, self._sweep)
        # Time is counted in sweeps and not by the clock, so that a stall here is not blamed on clients.
        for socket in list(self._open):
            socket.check_timeouts(seconds)

    async def close(self) -> None:
        """Give the last messages a moment to leave."""
        self._sweeper.cancel()
        for socket in list(self._open):
            socket.go_away()
        deadline = time.monotonic() + 1
        while self._open and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for socket in list(self._open):
            socket.abort()
