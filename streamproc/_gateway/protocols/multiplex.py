"""`/v1/shared`: many streams of the native protocol on one websocket."""

import asyncio

from aiohttp import web

from streamproc import errors
from streamproc._engine.coalesced import Coalesced
from streamproc._engine.multiplex import ServerMultiplexer
from streamproc._gateway.protocols.native import BuiltInProtocol
from streamproc._gateway.routes import ENGINE, Route
from streamproc._gateway.websocket import ClientSocket
from streamproc._protocol import multiplex
from streamproc._router.record import Caller


class MultiplexSocket(BuiltInProtocol):
    @classmethod
    def route(cls, name: str) -> Route:
        # A wrong key gets an HTTP error, since there is no stream yet to send an error on.
        return Route("*", f"/v1/{name}", cls.answer)

    def __init__(self, request: web.Request, caller: Caller, socket: ClientSocket) -> None:
        port = request.app[ENGINE].port
        self._loop, self._sweep_seconds = asyncio.get_running_loop(), port.limits.open_seconds
        self._multiplexer = ServerMultiplexer(port, caller, socket, Coalesced(self.on_writable))
        self._sweep()
        # The size limit is for one stream's message, and a list may hold others in front of that one.
        socket.core.max_message_size = port.limits.max_message_bytes + 4 * multiplex.BATCH_BYTES

    def _sweep(self) -> None:
        self._sweeper = self._loop.call_later(self._sweep_seconds, self._sweep)
        self._multiplexer.sweep()

    @property
    def has_stream(self) -> bool:
        return self._multiplexer.has_stream

    def start(self) -> None:
        self._multiplexer.greet()

    def fail(self, error: errors.Error) -> None:
        self._multiplexer.fail(error)

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        if text:
            self.fail(errors.BadMessage("messages here are binary msgpack, not text"))
        else:
            self._multiplexer.receive(data)

    def on_writable(self) -> None:
        self._multiplexer.flush()

    def on_closed(self, clean: bool) -> None:
        self._sweeper.cancel()
        self._multiplexer.detach()
