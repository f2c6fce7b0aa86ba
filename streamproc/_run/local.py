"""`local` and `local_async`: a client with an engine of its own, and the handler on a thread."""

import asyncio
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from streamproc._client.client import AsyncClient
from streamproc._client.endpoint import Target
from streamproc._client.sync import Client
from streamproc._engine.devices import parse_devices
from streamproc._engine.engine import Engine
from streamproc._engine.fleet import Service
from streamproc._engine.storage import SqliteStorage
from streamproc._engine.stores.sqlite.table import TEMPORARY, SqliteTable
from streamproc._links import Placement
from streamproc._links.thread import ThreadLink
from streamproc._router.limits import Limits
from streamproc._router.record import Caller
from streamproc._run.embedded import Embedded, Pipe
from streamproc._worker.loading import split_target
from streamproc.errors import SetupError
from streamproc.handler import Handler

_ELSEWHERE = "a local client does not survive a fork, or its event loop: make another here"


class _Local:
    """A client's `Endpoint`. The engine starts on the loop that first needs it, and stops with the client."""

    def __init__(self, handler: type[Handler] | str, settings: Mapping[str, Any] | None, device: str) -> None:
        if not isinstance(handler, str | type):
            raise SetupError(
                f"local() takes a handler's class or name, not a {type(handler).__name__} object"
            )
        name, target = (
            split_target(handler) if isinstance(handler, str) else (handler.__name__.lower(), handler)
        )
        self._service = Service(name, target, settings=dict(settings or {}))
        self._placement = Placement(ThreadLink, parse_devices(device))
        self._only_name = None if isinstance(handler, str) else name
        self._engine: Engine | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def _started(self) -> Embedded:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise SetupError(_ELSEWHERE)
        if self._engine is None:
            # A notebook may sit for hours between two frames, and has no other clients to protect.
            self._engine = Engine(
                [self._service],
                self._placement,
                Limits(idle_seconds=math.inf, max_load=math.inf),
                SqliteStorage(SqliteTable(TEMPORARY)),
            )
        await asyncio.shield(self._engine.fleet.started)
        return Embedded(self._engine, Caller())

    async def start(self) -> None:
        try:
            await self._started()
        except BaseException:
            await self.close()
            raise

    async def dial(self, target: Target, share: bool) -> Pipe:
        target = dataclasses.replace(target, handler=self._only_name or target.handler)
        return await (await self._started()).dial(target, share)

    async def status(self, seconds: float | None = None) -> dict[str, Any]:
        return await (await self._started()).status()

    async def streams(self, query: dict[str, str], seconds: float | None) -> dict[str, Any]:
        query = query | {"handler": ""} if self._only_name else query
        return await (await self._started()).streams(query, seconds)

    async def drain(self, worker: str, stop_first: bool) -> dict[str, Any]:
        return await (await self._started()).drain(worker, stop_first)

    async def scale(self, handler: str, workers: int) -> dict[str, Any]:
        return await (await self._started()).scale(self._only_name or handler, workers)

    async def close(self) -> None:
        if self._engine is not None and self._loop is asyncio.get_running_loop():
            await self._engine.stop()


def local(
    handler: type[Handler] | str, *, settings: Mapping[str, Any] | None = None, device: str = "auto"
) -> Client:
    """A client with the handler running inside this process. A handler given as a class answers to any name.

    `settings` are what `--set` would give it.
    """
    client = Client(local_async(handler, settings=settings, device=device), _refuse_fork)
    try:
        client._ask(AsyncClient.__aenter__)
    except BaseException:
        client.close()
        raise
    return client


def _refuse_fork() -> AsyncClient:
    raise SetupError(_ELSEWHERE)


def local_async(
    handler: type[Handler] | str, *, settings: Mapping[str, Any] | None = None, device: str = "auto"
) -> AsyncClient:
    """`local`, for asyncio. `async with` or `await` loads the handler, without blocking the event loop."""
    return AsyncClient(_Local(handler, settings, device), reconnect_for=60)
