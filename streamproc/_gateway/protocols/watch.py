"""`/v1/watch`: a stream's outcomes for a viewer."""

from aiohttp import web

from streamproc import errors
from streamproc._engine.viewer import ViewerConnection
from streamproc._gateway.protocols.native import BuiltInProtocol, server_options
from streamproc._gateway.protocols.replies import CONVERTER, JsonReplies
from streamproc._gateway.request import query
from streamproc._gateway.routes import ENGINE
from streamproc._gateway.websocket import ClientSocket
from streamproc._protocol import wire
from streamproc._router.record import Caller

_FLAGS = ("_frames", "_partials", "_options", "_binary")
_TRUTH = {"1": True, "true": True, "0": False, "false": False}


class WatchSocket(BuiltInProtocol):
    """A `WebSocketProtocol` to its socket, and a `ViewerPeer` to the port."""

    sends_frames = False

    @classmethod
    def speaks_text(cls, request: web.Request) -> bool:
        return not _TRUTH.get(request.query.get("_binary", "0").lower())

    def __init__(self, request: web.Request, caller: Caller, socket: ClientSocket) -> None:
        self._socket, self._caller, self._port = socket, caller, request.app[ENGINE].port
        self._query, self._names = query(request), dict(request.match_info)
        converter = request.app[CONVERTER]
        self._json = (
            JsonReplies(socket, converter, caller.space, self.on_writable)
            if self.speaks_text(request)
            else None
        )
        self._view: ViewerConnection | None = None

    def start(self) -> None:
        try:
            given = server_options(self._query, [*_FLAGS, "_space"], strict=True)
            flags = {name: _flag(name, given.get(name, "0")) for name in _FLAGS}
            self._view = self._port.watch(
                self,
                self._caller,
                self._names["handler"],
                self._names["id"],
                space=given.get("_space"),
                frames=flags["_frames"],
                partials=flags["_partials"],
                options=flags["_options"],
            )
        except errors.Error as error:
            self.fail(error)

    # For the socket

    @property
    def has_stream(self) -> bool:
        return self._view is not None

    def fail(self, error: errors.Error) -> None:
        self.on_closed(False)
        self.send(wire.failure(error))
        self.close()

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        # Any message counts as a ping, since a browser cannot send a websocket ping.
        if self.writable:
            self.send(wire.Pong())

    def on_writable(self) -> None:
        if self._view is not None:
            self._view.deliver()

    def on_closed(self, clean: bool) -> None:
        view, self._view = self._view, None
        if view is not None:
            view.detach()

    # For the port

    @property
    def writable(self) -> bool:
        return (self._json or self._socket).writable

    def send(self, message: wire.ViewerMessage) -> None:
        if self._json is not None:
            self._json.send(message)
        else:
            self._socket.send(wire.encode(message))

    def close(self) -> None:
        (self._json or self._socket).close()


def _flag(name: str, value: str) -> bool:
    if value.lower() not in _TRUTH:
        raise errors.BadOptions(f"{name} is 1 or 0, not {value[:40]!r}")
    return _TRUTH[value.lower()]
