"""What plain mode and Deepgram's protocol share: the URL opens the session, and no client resumes it."""

from typing import Any

from msgspec import Raw

from streamproc._protocol import codec, wire
from streamproc._router.record import StreamName
from streamproc._router.router import Router
from streamproc._router.session import Session
from streamproc._server.logs import LoggedConnection
from streamproc._websocket import WebSocket

#: The most that a close frame holds.
_REASON_BYTES = 123


class TextPeer:
    """The socket's listener and the router's peer. Subclasses add `on_message`, `send` and `encode`.

    A client that does not read stays bounded, as a native one does: the router stops at the window.
    """

    text = True

    def __init__(self, router: Router, socket: WebSocket, name: StreamName, max_streams: int | None) -> None:
        self.writable = True
        self.connection = LoggedConnection(router, self, name, max_streams=max_streams, options_are_text=True)
        self._router = router
        self._socket = socket
        self._session: Session | None = None
        self._next_seq = 0
        #: The close frame's code and reason.
        self._farewell = 1000, ""

    def send(self, message: wire.ServerMessage) -> None:
        raise NotImplementedError

    def _open(self, options: dict[str, Any], live: bool = False) -> None:
        self.connection.receive(wire.Open(Raw(codec.encode(options)), "live" if live else "lossless"))
        self._session = self.connection.session

    def _submit(self, encoded: bytes) -> None:
        seq, self._next_seq = self._next_seq, self._next_seq + 1
        # Nothing will be asked for again, so no outcome need be kept once it is sent.
        self.connection.receive(wire.Frame(seq, Raw(encoded), ack=seq))

    def _write(self, text: bytes) -> None:
        self._socket.send(text, text=True)
        self.writable = self._socket.writable

    def on_writable(self) -> None:
        self.writable = True
        self.connection.deliver()

    def on_closed(self, clean: bool) -> None:
        self.connection.lost(clean)
        if self._session is not None and self._session.connection is None:
            self._router.discard(self._session, wire.error("session_lost", "its client cannot resume"))

    def set_reading(self, reading: bool) -> None:
        self._socket.set_reading(reading)

    def close(self) -> None:
        code, reason = self._farewell
        self._socket.close(code, reason.encode()[:_REASON_BYTES].decode(errors="ignore"))
