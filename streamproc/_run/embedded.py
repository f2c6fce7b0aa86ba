"""A client's way into an engine on the same event loop, with a pipe in place of the socket."""

import asyncio
from typing import Any

from streamproc._client.endpoint import Target
from streamproc._engine.engine import Engine
from streamproc._engine.listing import MAX_PAGE, StreamQuery
from streamproc._engine.port import Port, StreamConnection
from streamproc._engine.viewer import ViewerConnection
from streamproc._protocol import wire
from streamproc._router.record import Caller
from streamproc._websocket import Listener
from streamproc.errors import Error, Unauthorized


class Embedded:
    """A client's `Endpoint`, on an engine that somebody else runs."""

    def __init__(self, engine: Engine, caller: Caller) -> None:
        self._engine, self._caller = engine, caller

    async def start(self) -> None:
        pass

    async def dial(self, target: Target, share: bool) -> "Pipe":
        return Pipe(self._engine.port, self._caller, target)

    async def status(self, seconds: float | None = None) -> dict[str, Any]:
        return self._engine.status(None if self._caller.admin else self._caller.space)

    async def streams(self, query: dict[str, str], seconds: float | None) -> dict[str, Any]:
        asked = StreamQuery(
            self._caller, query["handler"], query["q"], MAX_PAGE, query["after"], query["errors"] == "1"
        )
        return await self._engine.inspector.streams(asked)

    async def drain(self, worker: str, stop_first: bool) -> dict[str, Any]:
        self._check_admin()
        await self._engine.drain(worker, stop_first)
        return await self.status()

    async def scale(self, handler: str, workers: int) -> dict[str, Any]:
        self._check_admin()
        self._engine.fleet.scale(handler, workers)
        return await self.status()

    async def close(self) -> None:
        pass

    def _check_admin(self) -> None:
        if not self._caller.admin:
            raise Unauthorized("this needs an admin key")


class Pipe:
    """The client's `Channel`. Each direction goes by way of the loop, so that neither end is re-entered."""

    shared = False

    def __init__(self, port: Port, caller: Caller, target: Target) -> None:
        self.listener: Listener | None = None
        self._port, self._caller, self._target = port, caller, target
        self._loop = asyncio.get_running_loop()
        self._connection: StreamConnection | None = None
        self._view: ViewerConnection | None = None
        self._pings = 0

    def start(self, listener: Listener) -> None:
        self.listener, target, end = listener, self._target, _EngineEnd(self)
        if not target.watch:
            self._connection = self._port.connect(end, self._caller, target.handler, target.stream_id)
            return
        try:
            self._view = self._port.watch(
                end, self._caller, target.handler, target.stream_id, frames=target.frames, options=True
            )
        except Error as error:
            end.send(wire.failure(error))

    def signs_of_life(self) -> int:
        return self._pings

    def send(self, data: bytes) -> None:
        if self._connection is not None:
            self._loop.call_soon(self._connection.receive, data)

    def send_split(self, head: bytes, rest: memoryview) -> None:
        self.send(head + rest)

    def ping(self) -> None:
        self._pings += 1

    def close(self) -> None:
        self._loop.call_soon(self._closed)

    abort = close

    def arrive(self, data: bytes) -> None:
        self._loop.call_soon(self._arrived, data)

    def _arrived(self, data: bytes) -> None:
        if self.listener is not None:
            self.listener.on_message(data, False)

    def _closed(self) -> None:
        view, self._view = self._view, None
        if view is not None:
            view.detach()
        if self._connection is not None:
            self._connection.detach(clean=True)
        listener, self.listener = self.listener, None
        if listener is not None:
            listener.on_closed(True)


class _EngineEnd:
    """The port's `Peer`, or its `ViewerPeer`."""

    writable = True

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    def send(self, message: wire.ServerMessage | wire.ViewerMessage) -> None:
        self._pipe.arrive(wire.encode(message))

    def set_reading(self, reading: bool) -> None:
        """The SDK keeps to its window."""

    def close(self) -> None:
        self._pipe.close()
