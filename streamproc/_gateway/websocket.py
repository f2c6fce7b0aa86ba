"""A connection once it is a websocket: the handshake, keep-alive, and the limits."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Protocol, cast

from aiohttp import web
from websockets import http11
from websockets.datastructures import Headers
from websockets.protocol import State
from websockets.server import ServerProtocol

from streamproc import errors
from streamproc._gateway.http_socket import HttpSocket
from streamproc._gateway.request import Refused, header, subprotocols
from streamproc._gateway.sockets import Sockets
from streamproc._websocket import Listener, WebSocket

# The library logs every connection, and at debug level every header, keys included.
_quiet = logging.getLogger("streamproc.websockets")
_quiet.setLevel(logging.WARNING)

#: A client's ping may be queued behind its long upload, so pongs are sent unasked this often during one.
_UPLOAD_PONG_SECONDS = 0.2
#: The largest message that is read from a client without a valid key.
_UNAUTHORIZED_BYTES = 2**16
#: The longest reason that a close frame holds.
_REASON_BYTES = 123
#: A browser hangs up unless the server picks one of its subprotocols. The one with its key is never picked.
_SUBPROTOCOLS = ("streamproc", "token", "bearer", "realtime")


class WebSocketProtocol(Listener, Protocol):
    """The server's side of one application protocol, on one websocket."""

    #: False for a viewer, which may be evicted at the connection limit.
    sends_frames: bool = True

    @property
    def has_stream(self) -> bool: ...

    def start(self) -> None: ...

    def fail(self, error: errors.Error) -> None:
        """Tell the client, in its protocol, and close."""


def is_upgrade(request: web.Request) -> bool:
    return header(request, "Upgrade").lower() == "websocket"


def check_upgrade(request: web.Request) -> None:
    if not is_upgrade(request):
        reason = "this route is a websocket; a proxy must pass on the Upgrade and Connection headers"
        raise Refused(HTTPStatus.UPGRADE_REQUIRED, reason)


def upgrade(
    request: web.Request,
    make_protocol: Callable[["ClientSocket"], WebSocketProtocol],
    headers: Mapping[str, str] | None = None,
) -> web.StreamResponse:
    """Make the request's connection a websocket. The route returns this response, which is never sent."""
    http = cast(HttpSocket, request.protocol)
    socket = ClientSocket(http.sockets, http.sockets.space_of(http), http.sockets.limits.max_message_bytes)
    tail = _accept(request, socket, headers or {})
    socket.begin(make_protocol(socket), tail)
    return web.Response()


def refuse_after_upgrade(request: web.Request, message: bytes, text: bool) -> web.StreamResponse:
    """Complete the handshake, send an error and close. A browser hides why a handshake was refused."""
    socket = ClientSocket(cast(HttpSocket, request.protocol).sockets, None, _UNAUTHORIZED_BYTES)
    _accept(request, socket, {})
    socket.send(message, text)
    socket.close(reason="unauthorized")
    return web.Response()


def _accept(request: web.Request, socket: "ClientSocket", headers: Mapping[str, str]) -> bytes:
    # Only these are passed on: the library refuses header values that HTTP itself lets through.
    names = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version", "Sec-WebSocket-Protocol")
    given = Headers(
        (name, ascii(value)[1:-1]) for name in names for value in request.headers.getall(name, ())
    )
    version = f"HTTP/{request.version.major}.{request.version.minor}"
    response = ServerProtocol(logger=_quiet).accept(http11.Request("/", given, request.method, version))
    if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
        # The library's own answer quotes the bad header, which may hold a key.
        reason = "the websocket handshake is not valid; a key in a subprotocol is unpadded base64url"
        raise Refused(response.status_code, reason)
    if chosen := next((each for each in subprotocols(request) if each in _SUBPROTOCOLS), None):
        response.headers["Sec-WebSocket-Protocol"] = chosen
    for name, value in headers.items():
        if name in response.headers:
            del response.headers[name]
        response.headers[name] = value
    tail = cast(HttpSocket, request.protocol).hand_over(socket)
    socket.transport.write(response.serialize())
    return tail


class ClientSocket(WebSocket):
    def __init__(self, sockets: Sockets, space: str | None, max_message_bytes: int) -> None:
        super().__init__(ServerProtocol(state=State.OPEN, max_size=max_message_bytes, logger=_quiet))
        self._sockets, self._space, self._limits = sockets, space, sockets.limits
        self._protocol: WebSocketProtocol | None = None
        self._silent_seconds = 0.0
        self._pinged = False
        #: Time spent without a stream: before `open`, or closing.
        self._idle_seconds = 0.0
        self._answered_at = 0.0
        #: Set when the client breaks a websocket limit. It replaces the close code that the protocol gives.
        self._forced_close_code: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._sockets.add(self, self._space)

    def connection_lost(self, exc: Exception | None) -> None:
        self._sockets.discard(self)
        super().connection_lost(exc)
        self._protocol = None

    def begin(self, protocol: WebSocketProtocol, already_read: bytes) -> None:
        self._protocol = self.listener = protocol
        if reason := self._sockets.refusal(self):
            error = errors.Overloaded(reason)
            error.retry_after = 1.0
            protocol.fail(error)
        else:
            protocol.start()
        self._read(already_read)

    def close(self, code: int = 1000, reason: str = "") -> None:
        super().close(
            self._forced_close_code or code,
            reason.encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore"),
        )

    @property
    def evictable(self) -> bool:
        return self._protocol is None or not (self._protocol.has_stream and self._protocol.sends_frames)

    def go_away(self) -> None:
        self.close(1001)

    def on_too_large(self) -> None:
        if self._protocol is not None:
            self._forced_close_code = 1009
            limit = self._limits.max_message_bytes
            self._protocol.fail(
                errors.TooLarge(f"a message is over the limit of {limit} bytes (--max-message-bytes)")
            )

    def buffer_updated(self, nbytes: int) -> None:
        super().buffer_updated(nbytes)
        if not self.writable:
            # The client sends without reading. Stop reading too, or even our pongs would pile up.
            self.transport.pause_reading()
        elif self.mid_message and self.core.state is State.OPEN:
            self._answer_upload(time.monotonic())

    def _answer_upload(self, now: float) -> None:
        if now - self._answered_at > _UPLOAD_PONG_SECONDS:
            self._answered_at = now
            self.core.send_pong(b"")
            self.flush()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.reading and not self.transport.is_closing():
            self.transport.resume_reading()

    def check_timeouts(self, seconds: float) -> None:
        limits = self._limits
        if self._protocol is None or not self._protocol.has_stream or self.core.state is not State.OPEN:
            return self._check_without_stream(seconds)
        self._idle_seconds = 0.0
        heard, self.heard = self.heard, False
        # Silence does not count while we are not reading, since the client's pongs cannot arrive.
        if heard or not (self.reading and self.writable):
            self._silent_seconds, self._pinged = 0.0, False
            if not self.reading and self.writable:
                # We do not answer its pings either, so show it that we are alive. If the connection is
                # dead, this write fails and closes it.
                self.ping()
            return
        self._silent_seconds += seconds
        if self._silent_seconds > 2 * limits.keepalive_seconds:
            self.abort()
        elif self._silent_seconds > limits.keepalive_seconds and not self._pinged:
            self._pinged = True
            self.ping()

    def _check_without_stream(self, seconds: float) -> None:
        limits = self._limits
        self._idle_seconds += seconds
        if self._protocol is not None and self.core.state is State.OPEN:
            if self._idle_seconds > limits.open_seconds:
                self._idle_seconds = 0.0
                self._protocol.fail(errors.Idle(f"no open came within {limits.open_seconds:g} s"))
        # A closing socket gets longer while it has unsent data, since a last result may be large.
        elif self._idle_seconds > (limits.open_seconds if self.writable else limits.idle_seconds):
            self.abort()
