"""Accepts connections, and cuts those that have gone quiet."""

from __future__ import annotations

import asyncio
import logging
import time
from http import HTTPStatus

from websockets import frames, http11, protocol
from websockets.exceptions import InvalidMessage, PayloadTooBig
from websockets.server import ServerProtocol

from streamproc._protocol import wire
from streamproc._server.access import Access
from streamproc._server.deepgram.peer import DeepgramPeer
from streamproc._server.engine import Engine
from streamproc._server.metrics import Metrics
from streamproc._server.native import NativePeer
from streamproc._server.plain import PlainPeer
from streamproc._server.request import Refused, Request, refusal
from streamproc._server.routes import Routes
from streamproc._websocket import WebSocket

# The library logs every connection, and at debug level every header, keys included.
_quiet = logging.getLogger("streamproc.websockets")
_quiet.setLevel(logging.WARNING)

#: A ping sent behind a long upload gets no answer for a while, so the upload itself is answered this often.
_UPLOAD_PONG_SECONDS = 0.2
#: Past the connection limit, this many more are let in to be told why.
_SPARE_CONNECTIONS = 64
#: The most that a client with no right key can make the server hold.
_STRANGER_BYTES = 2**16
#: A browser hangs up unless one that it offered is chosen. Beside these, it offers its key.
_SUBPROTOCOLS = ("streamproc", "token", "bearer")

Peer = NativePeer | PlainPeer | DeepgramPeer


class Gateway:
    def __init__(self, engine: Engine, access: Access) -> None:
        self.limits = engine.router.limits
        self.sockets: set[ClientSocket] = set()
        self.routes = Routes(engine, access, Metrics(engine, self.sockets))
        self._sweep()

    def new_socket(self) -> ClientSocket:
        return ClientSocket(self)

    def _sweep(self) -> None:
        seconds = min(1.0, self.limits.keepalive_seconds / 4, self.limits.open_seconds / 4)
        self._sweeper = asyncio.get_running_loop().call_later(seconds, self._sweep)
        # Counted in sweeps, not by the clock: a stall of ours is no fault of the client's.
        for socket in list(self.sockets):
            socket.watch(seconds)

    async def close(self) -> None:
        """Give the last messages a moment to leave."""
        self._sweeper.cancel()
        for socket in self.sockets:
            socket.close(1001)
        deadline = time.monotonic() + 1
        while self.sockets and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for socket in list(self.sockets):
            socket.abort()


class _Core(ServerProtocol):
    def send_eof(self) -> None:
        """The library hangs up in silence on a request that it cannot read, such as one with a body."""
        if not isinstance(self.handshake_exc, InvalidMessage):
            return super().send_eof()
        self.handshake_exc = None
        self.send_response(
            refusal(Refused(HTTPStatus.BAD_REQUEST, "a request here is HTTP/1.1 with no body"))
        )


class ClientSocket(WebSocket):
    core: ServerProtocol

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(_Core(max_size=gateway.limits.max_message_bytes, logger=_quiet))
        self.peer: Peer | None = None
        self._gateway = gateway
        self._silent_seconds = 0.0
        self._pinged = False
        #: Time spent without a session: before `open`, or closing.
        self._idle_seconds = 0.0
        self._answered_at = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._gateway.sockets.add(self)
        if len(self._gateway.sockets) > self._gateway.limits.max_connections + _SPARE_CONNECTIONS:
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._gateway.sockets.discard(self)
        super().connection_lost(exc)
        self.peer = None

    def on_handshake(self, event: http11.Request | http11.Response) -> None:
        assert isinstance(event, http11.Request)
        self._gateway.routes.take(self, event)

    def respond(self, response: http11.Response, head_only: bool = False) -> None:
        if head_only:
            response.body = b""
        self.core.send_response(response)
        self.flush()

    def upgrade(self, request: Request, peer: Peer, headers: dict[str, str] | None = None) -> bool:
        """Whether the peer may go on."""
        if not self._accept(request, headers or {}):
            return False
        self.peer = self.listener = peer
        if len(self._gateway.sockets) > (limit := self._gateway.limits.max_connections):
            reason = f"the server is at its limit of {limit} connections"
            peer.connection.fail(wire.error("overloaded", reason, retry_after=1.0))
            return False
        return True

    def turn_away(self, request: Request, message: bytes, text: bool) -> None:
        """Complete the handshake only to say why not."""
        if self._accept(request, {}):
            self.core = ServerProtocol(state=protocol.State.OPEN, max_size=_STRANGER_BYTES, logger=_quiet)
            self.send(message, text)
            self.close(reason="unauthorized")

    def _accept(self, request: Request, headers: dict[str, str]) -> bool:
        response = self.core.accept(request.raw)
        if response.status_code != 101:
            # The library's own answer quotes the bad header, which may hold a key.
            reason = "the websocket handshake is not valid; a key in a subprotocol is unpadded base64url"
            response = refusal(Refused(HTTPStatus(response.status_code), reason))
        elif chosen := next((each for each in request.subprotocols if each in _SUBPROTOCOLS), None):
            response.headers["Sec-WebSocket-Protocol"] = chosen
        response.headers.update(headers)
        self.respond(response)
        return self.core.state is protocol.State.OPEN

    def buffer_updated(self, nbytes: int) -> None:
        super().buffer_updated(nbytes)
        if not self.writable:
            # It sends without reading, so even pongs would pile up.
            self.transport.pause_reading()
        elif self.mid_message and self.core.state is protocol.State.OPEN:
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

    def on_broken(self, error: Exception) -> None:
        if isinstance(error, PayloadTooBig) and self.peer is not None:
            limit = self._gateway.limits.max_message_bytes
            message = wire.error(
                "too_large", f"a message is over the limit of {limit} bytes (--max-message-bytes)"
            )
            # Written past the library, which has already queued its close frame.
            opcode = frames.Opcode.TEXT if self.peer.text else frames.Opcode.BINARY
            self.transport.write(frames.Frame(opcode, self.peer.encode(message)).serialize(mask=False))

    def watch(self, seconds: float) -> None:
        limits = self._gateway.limits
        if (
            self.peer is None
            or self.peer.connection.session is None
            or self.core.state is not protocol.State.OPEN
        ):
            return self._watch_without_session(seconds)
        self._idle_seconds = 0.0
        heard, self.heard = self.heard, False
        # A client whose pongs we are not reading cannot be blamed for them.
        if heard or not (self.reading and self.writable):
            self._silent_seconds, self._pinged = 0.0, False
            if not self.reading and self.writable:
                self.ping()  # nor can it hear ours, and a dead link shows only when written to
            return
        self._silent_seconds += seconds
        if self._silent_seconds > 2 * limits.keepalive_seconds:
            self.abort()
        elif self._silent_seconds > limits.keepalive_seconds and not self._pinged:
            self._pinged = True
            self.ping()

    def _watch_without_session(self, seconds: float) -> None:
        limits = self._gateway.limits
        self._idle_seconds += seconds
        if self.peer is not None and self.core.state is protocol.State.OPEN:
            if self._idle_seconds > limits.open_seconds:
                self._idle_seconds = 0.0
                self.peer.connection.fail(
                    wire.error("idle", f"no open came within {limits.open_seconds:g} s")
                )
        # A last result may take long to read.
        elif self._idle_seconds > (limits.open_seconds if self.writable else limits.idle_seconds):
            self.abort()
