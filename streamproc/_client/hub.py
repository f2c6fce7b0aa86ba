"""What a client does on its event loop: it keeps every open stream connected, and ends them all."""

import asyncio
import contextlib
import os

from streamproc import errors
from streamproc._client.connector import Connector, Core
from streamproc._client.failover import Endpoints, Failover
from streamproc._client.waiting import TaskWaiting

_WATCH_SECONDS = 0.1


class Hub:
    """It refers to nothing that the user holds, so a client or a session that is dropped can be noticed."""

    def __init__(self, servers: Endpoints, reconnect_for: float, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.closed = asyncio.Event()
        self._servers, self._reconnect_for = servers, reconnect_for
        self._pid = os.getpid()
        self._connectors: dict[Connector, None] = {}
        self._watcher: asyncio.TimerHandle | None = None
        self._emptied = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None

    def connector(self, core: Core, waiting: TaskWaiting, route: Failover) -> Connector:
        return Connector(core, waiting, route, self._reconnect_for, self._crowded, self._finished)

    def connect(self, connector: Connector) -> None:
        if self._closing is not None:
            connector.end(errors.Error("the client is closed"))
        elif not connector.finished and connector not in self._connectors:
            self._connectors[connector] = None
            if self._watcher is None:
                self._watch()
            connector.connect()

    def _crowded(self) -> bool:
        return len(self._connectors) > 1

    def _finished(self, connector: Connector) -> None:
        self._connectors.pop(connector, None)
        if self._closing is not None and not self._connectors:
            self._emptied.set()

    def _watch(self) -> None:
        self._watcher = self.loop.call_later(_WATCH_SECONDS, self._watch) if self._connectors else None
        for connector in list(self._connectors):
            connector.watch(_WATCH_SECONDS)

    def close(self, abort: bool = False) -> asyncio.Task[None]:
        self._closing = self._closing or self.loop.create_task(self._close())
        for connector in list(self._connectors):
            connector.end(errors.Cancelled("the session was aborted") if abort else None)
        return self._closing

    async def _close(self) -> None:
        try:
            if self._connectors:
                await self._emptied.wait()
            for server in self._servers.all:
                await server.close()
        finally:
            self.closed.set()

    def close_soon(self) -> None:
        """From any thread, at any time, as the collector calls it."""
        if os.getpid() == self._pid and self._closing is None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self.close)
