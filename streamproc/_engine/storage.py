"""A store on the event loop: its threads, its ticks and its end. This one is a single server's."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Protocol

from streamproc._engine.directory import Directory, LocalDirectory
from streamproc._engine.stores.call_queue import ThreadCallQueue
from streamproc._engine.stores.sqlite.folder import Folder
from streamproc._engine.stores.sqlite.table import SqliteTable
from streamproc._engine.stores.writer import StoreWriter
from streamproc._router.router import Router

TICK_SECONDS = 0.1


class Storage(Protocol):
    writer: StoreWriter

    def attach(self, router: Router, summarise: Callable[[], dict[str, Any]]) -> Directory:
        """`summarise` is what other gateways are told of this one."""

    def tick(self) -> None: ...

    async def close(self) -> None:
        """Write what is waiting, if that can be done."""


class SqliteStorage:
    def __init__(self, table: SqliteTable) -> None:
        self._calls = ThreadCallQueue(table)
        self.writer = StoreWriter(self._calls, time.monotonic, durable=isinstance(table, Folder))

    def attach(self, router: Router, summarise: Callable[[], dict[str, Any]]) -> Directory:
        self._directory = LocalDirectory(router, self._calls, self.writer, time.monotonic)
        return self._directory

    def tick(self) -> None:
        self._directory.tick()

    async def close(self) -> None:
        while not self.writer.settled:
            await asyncio.sleep(0.005)
        await self._calls.finish(lambda table: table.close())
