"""The native protocol: each websocket message is one wire message."""

from streamproc._protocol import wire
from streamproc._router.connection import Connection
from streamproc._router.record import StreamName
from streamproc._router.router import Router
from streamproc._websocket import WebSocket


class NativePeer:
    """The socket's listener and the router's peer."""

    def __init__(self, router: Router, socket: WebSocket, name: StreamName) -> None:
        self.writable = True
        self.connection = Connection(router, self, name)
        self._socket = socket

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
        self._socket.send(self.encode(message))
        self.writable = self._socket.writable

    def encode(self, message: wire.ServerMessage) -> bytes:
        return wire.encode(message)

    def set_reading(self, reading: bool) -> None:
        self._socket.set_reading(reading)

    def close(self) -> None:
        self._socket.close()
