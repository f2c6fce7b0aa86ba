"""The embedded client: the real engine in this process, with a pipe in place of the socket."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from streamproc._client.connector import Server
from streamproc._client.sync import Client
from streamproc._links import Placement
from streamproc._links.thread import ThreadLink
from streamproc._protocol import wire
from streamproc._router.connection import Connection
from streamproc._router.limits import Limits
from streamproc._router.record import StreamName
from streamproc._server.devices import parse_devices
from streamproc._server.engine import Engine, Service
from streamproc._websocket import Listener
from streamproc._worker.loading import split_target
from streamproc.errors import SetupError
from streamproc.handler import Handler


class _Pipe:
    """The client's end."""

    def __init__(self, engine: Engine, name: StreamName) -> None:
        self.listener: Listener | None = None
        self.heard = False
        self._loop = asyncio.get_running_loop()
        self._connection = Connection(engine.router, _ServerEnd(self), name)

    def send(self, data: bytes) -> None:
        self._loop.call_soon(self._connection.receive_bytes, data)

    def send_split(self, head: bytes, rest: memoryview) -> None:
        self.send(head + rest)

    def ping(self) -> None:
        self.heard = True

    def close(self) -> None:
        self._loop.call_soon(self._closed)

    abort = close

    def arrive(self, data: bytes) -> None:
        self._loop.call_soon(self._arrived, data)

    def _arrived(self, data: bytes) -> None:
        if self.listener is not None:
            self.listener.on_message(data, False)

    def _closed(self) -> None:
        self._connection.lost(clean=True)
        listener, self.listener = self.listener, None
        if listener is not None:
            listener.on_closed(True)


class _ServerEnd:
    writable = True

    def __init__(self, pipe: _Pipe) -> None:
        self._pipe = pipe

    def send(self, message: wire.ServerMessage) -> None:
        self._pipe.arrive(wire.encode(message))

    def set_reading(self, reading: bool) -> None:
        """The SDK keeps to its window."""

    def close(self) -> None:
        self._pipe.close()


class _Embedded:
    def __init__(self, engine: Engine, only_name: str | None) -> None:
        self._engine = engine
        self._only_name = only_name

    async def dial(self, handler: str, stream_id: str) -> _Pipe:
        return _Pipe(self._engine, StreamName("", self._only_name or handler, stream_id))

    async def status(self) -> dict[str, Any]:
        return self._engine.status()

    async def close(self) -> None:
        await self._engine.stop()


def local(
    handler: type[Handler] | str, *, settings: Mapping[str, Any] | None = None, device: str = "auto"
) -> Client:
    """A client with the handler running inside this process. A handler given as a class answers to any name.

    `settings` are what `--set` would give it.
    """
    if not isinstance(handler, str | type):
        raise SetupError(f"local() takes a handler's class or name, not a {type(handler).__name__} object")
    name, target = split_target(handler) if isinstance(handler, str) else (handler.__name__.lower(), handler)
    service = Service(name, target, settings=dict(settings or {}))
    devices = parse_devices(device)

    async def start() -> Server:
        # A notebook may sit for hours between two frames.
        engine = Engine([service], Placement(ThreadLink, devices), Limits(idle_seconds=math.inf))
        try:
            await engine.started
        except SetupError:
            await engine.stop()
            raise
        return _Embedded(engine, None if isinstance(handler, str) else name)

    return Client(start, reconnect_for=60)
