"""The native protocol: each websocket message is one wire message."""

from streamproc._links import arena
from streamproc._protocol import wire
from streamproc._router.record import StreamName
from streamproc._router.router import Router
from streamproc._server.logs import LoggedConnection
from streamproc._websocket import WebSocket


class NativePeer:
    """The socket's listener and the router's peer."""

    text = False

    def __init__(self, router: Router, socket: WebSocket, name: StreamName, max_streams: int | None) -> None:
        self.writable = True
        self.connection = LoggedConnection(router, self, name, max_streams=max_streams)
        self._socket = socket
        if shared := arena.shared():
            socket.allocate = shared.allocate

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        if text:
            self.connection.fail(wire.error("bad_message", "messages here are binary msgpack, not text"))
        else:
            self.connection.receive_bytes(data)

    def on_writable(self) -> None:
        self.writable = True
        self.connection.deliver()

    def on_closed(self, clean: bool) -> None:
        self.connection.lost(clean)

    def send(self, message: wire.ServerMessage) -> None:
        self._socket.send(wire.encode(message))
        self.writable = self._socket.writable

    @staticmethod
    def encode(message: wire.ServerMessage) -> bytes:
        return wire.encode(message)

    def set_reading(self, reading: bool) -> None:
        self._socket.set_reading(reading)

    def close(self) -> None:
        self._socket.close()
