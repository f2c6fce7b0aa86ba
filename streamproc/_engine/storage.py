"""A store on the event loop: its threads, its ticks and its end. This one is the state folder."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from streamproc._engine.cluster.cluster import Cluster
from streamproc._engine.stores.call_queue import ThreadCallQueue
from streamproc._engine.stores.folder import Folder
from streamproc._engine.stores.health import StoreHealth
from streamproc._engine.stores.writer import StoreWriter
from streamproc._router.router import Router

TICK_SECONDS = 0.1


class Storage(Protocol):
    writer: StoreWriter
    health: StoreHealth

    def attach(self, router: Router, summarise: Callable[[], dict[str, Any]]) -> Cluster | None:
        """Returns the other gateways, if there can be any. `summarise` is what they are told of this one."""

    def tick(self) -> None: ...

    async def close(self) -> None:
        """Write what is waiting, if that can be done."""


class FolderStorage:
    def __init__(self, path: Path) -> None:
        self._folder = Folder(path)
        self._calls = ThreadCallQueue(self._folder)
        self.writer = StoreWriter(self._calls, time.monotonic, shared=False)

    def attach(self, router: Router, summarise: Callable[[], dict[str, Any]]) -> None:
        self.health = StoreHealth(router, time.monotonic, shared=False)
        self.writer.attach(router, self.health)
        for record in self._folder.records:
            router.restore(record)
        self._folder.records.clear()

    def tick(self) -> None:
        self.writer.tick()
        self.health.tick()

    async def close(self) -> None:
        while not self.writer.settled:
            await asyncio.sleep(0.005)
        await self._calls.finish(Folder.close)
