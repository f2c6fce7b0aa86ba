"""A websocket that speaks somebody else's protocol, and has a stream behind it."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web
from msgspec import Raw

from streamproc import errors
from streamproc._engine.port import StreamConnection
from streamproc._gateway import websocket
from streamproc._gateway.routes import CALLER, ENGINE
from streamproc._protocol import codec, json_text, wire

logger = logging.getLogger("streamproc")


class Conversation:
    """Override the `on_` methods, and give `answer` to a route. They run on the gateway's loop: never block.

    The stream ends with the socket. A client that does not read is paused at the handler's window.
    """

    #: Added to the response to the handshake.
    headers: Mapping[str, str] = {}
    __driver: "_Driver"

    def __init__(self, request: web.Request) -> None:
        """Read the request here. Raising `Refused` answers it over HTTP."""

    @classmethod
    async def answer(cls, request: web.Request) -> web.StreamResponse:
        websocket.check_upgrade(request)
        self = cls(request)

        def make_protocol(socket: websocket.ClientSocket) -> _Driver:
            self.__driver = _Driver(self, request, socket)
            return self.__driver

        return websocket.upgrade(request, make_protocol, self.headers)

    def on_start(self) -> None:
        """The socket is open."""

    def on_message(self, data: bytes, text: bool) -> None:
        """The client has sent this."""

    def on_result(self, result: Any) -> None:
        """The result of the oldest frame that had no outcome."""

    def on_final(self, final: Any) -> None:
        """The stream has closed, and this is what the handler's `close` returned."""
        self.hang_up()

    def on_error(self, error: errors.Error) -> None:
        """One frame has failed, if `error.seq` is set. Otherwise the stream or the socket is at its end."""
        self.hang_up(1011, f"{error.code}: {error}")

    def open(self, handler: str, options: Mapping[str, Any], stream_id: str | None = None) -> None:
        """Start a stream. One that is still open is given up."""
        self.__driver.open(handler, options, stream_id or uuid.uuid4().hex)

    def submit(self, frame: Any) -> None:
        self.__driver.stream.connection.submit_next(codec.encode(frame))

    def end(self) -> None:
        """No more frames will come. `on_final` follows the last result."""
        self.__driver.stream.connection.close()

    def keep_alive(self) -> None:
        """Count as activity, so that a stream without frames is not ended as idle."""
        self.__driver.stream.connection.keep_alive()

    def pause(self) -> None:
        """Get no `on_message` until `resume`, as while one stream makes way for the next."""
        self.__driver.pause(True)

    def resume(self) -> None:
        self.__driver.pause(False)

    @property
    def writable(self) -> bool:
        """False while the client is behind with its reading. Send only answers to frames then."""
        return self.__driver.socket.writable

    def send(self, message: Any) -> None:
        """Bytes go as a binary message, and anything else as JSON text."""
        binary = isinstance(message, bytes)
        self.__driver.socket.send(message if binary else json_text.encode(message), text=not binary)

    def hang_up(self, code: int = 1000, reason: str = "") -> None:
        self.__driver.hang_up(code, reason)


class _Driver(websocket.WebSocketProtocol):
    """Connects a socket to a conversation. An exception in the conversation ends only this socket."""

    def __init__(self, conversation: Conversation, request: web.Request, socket: websocket.ClientSocket):
        self.socket = socket
        self._conversation = conversation
        self._port, self._caller = request.app[ENGINE].port, request[CALLER]
        self._traceparent = request.headers.get("traceparent", "")
        self._stream: _ConversationPeer | None = None
        self._ended = self._paused = False

    @property
    def stream(self) -> "_ConversationPeer":
        if self._stream is None:
            raise RuntimeError("the conversation has not called open")
        return self._stream

    def open(self, handler: str, options: Mapping[str, Any], stream_id: str) -> None:
        self._detach_stream()
        self._stream = stream = _ConversationPeer(self.socket, self._on_server_message, self._update_reading)
        self._update_reading()
        stream.connection = self._port.connect(
            stream,
            self._caller,
            handler,
            stream_id,
            options_are_text=True,
            resumable=False,
            traceparent=self._traceparent,
        )
        stream.connection.open(wire.Open(Raw(codec.encode(dict(options))), "lossless"))

    def hang_up(self, code: int, reason: str) -> None:
        self._ended = True
        self.socket.close(code, reason)

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._update_reading()

    def _update_reading(self) -> None:
        held_up = self._paused or (self._stream is not None and self._stream.full)
        # A socket that is closing has to read the client's answer.
        self.socket.set_reading(self._ended or not held_up)

    def _detach_stream(self) -> None:
        if self._stream is not None:
            self._stream.connection.detach(clean=True)

    def _on_server_message(self, stream: "_ConversationPeer", message: wire.ServerMessage) -> None:
        if stream is not self._stream:
            return
        conversation = self._conversation
        if isinstance(message, wire.Failure):
            self._call(conversation.on_error, wire.exception(message))
        elif isinstance(message, wire.Result | wire.Closed):
            take = conversation.on_result if isinstance(message, wire.Result) else conversation.on_final
            self._call(lambda: take(codec.decode(message.data)))

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._ended:
            return
        try:
            method(*arguments)
        except errors.Error as error:
            if method == self._conversation.on_error:
                return self.hang_up(1011, str(error))
            self.fail(error)
        except Exception:
            logger.exception("the protocol %s failed", type(self._conversation).__name__)
            self.hang_up(1011, "the server failed; its log says why")

    # For the socket

    @property
    def has_stream(self) -> bool:
        return self._stream is not None and self._stream.connection.is_open

    def start(self) -> None:
        self._call(self._conversation.on_start)

    def fail(self, error: errors.Error) -> None:
        self._call(self._conversation.on_error, error)
        self.hang_up(1011, str(error))

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        self._call(self._conversation.on_message, bytes(data), text)

    def on_writable(self) -> None:
        if self._stream is not None:
            self._stream.connection.deliver()

    def on_closed(self, clean: bool) -> None:
        self._ended = True
        self._detach_stream()


class _ConversationPeer:
    """The port's `Peer`."""

    connection: StreamConnection

    def __init__(
        self,
        socket: websocket.ClientSocket,
        on_server_message: Callable[["_ConversationPeer", wire.ServerMessage], None],
        full_changed: Callable[[], None],
    ) -> None:
        self._socket, self._on_server_message, self._full_changed = socket, on_server_message, full_changed
        #: Whether the handler's window has no room.
        self.full = False

    @property
    def writable(self) -> bool:
        return self._socket.writable

    def send(self, message: wire.ServerMessage) -> None:
        # Deferred, so that the conversation may call back into the port.
        asyncio.get_running_loop().call_soon(self._on_server_message, self, message)

    def set_reading(self, reading: bool) -> None:
        self.full = not reading
        self._full_changed()

    def close(self) -> None:
        self.set_reading(True)
