"""The native protocol, and the base that it shares with the server's other protocols."""

from collections.abc import Collection

from aiohttp import web

from streamproc import errors
from streamproc._gateway import websocket
from streamproc._gateway.request import Refused, header
from streamproc._gateway.routes import ENGINE, Route, identify, log_refusal
from streamproc._protocol import json_text, wire
from streamproc._router.record import Caller
from streamproc._worker.arguments import unknown


class BuiltInProtocol(websocket.WebSocketProtocol):
    def __init__(self, request: web.Request, caller: Caller, socket: websocket.ClientSocket) -> None: ...

    @classmethod
    def speaks_text(cls, request: web.Request) -> bool:
        return False

    @classmethod
    def route(cls, name: str) -> Route:
        return Route("*", f"/v1/{name}/{{handler:[^/]*}}/{{id:[^/]*}}", cls.answer, keyless=True)

    @classmethod
    async def answer(cls, request: web.Request) -> web.StreamResponse:
        """Checks the API key itself, to refuse a wrong one with a websocket message that a page can read."""
        try:
            caller = await identify(request)
        except Refused as refused:
            if not websocket.is_upgrade(request):
                raise
            log_refusal(request, refused)
            error, text = wire.error("unauthorized", str(refused)), cls.speaks_text(request)
            return websocket.refuse_after_upgrade(
                request, json_text.encode(error) if text else wire.encode(error), text
            )
        websocket.check_upgrade(request)
        return websocket.upgrade(request, lambda socket: cls(request, caller, socket))


def server_options(query: list[tuple[str, str]], known: Collection[str], strict: bool) -> dict[str, str]:
    """All the options of a URL. The server's own begin with `_`, and `strict` refuses any others."""
    options: dict[str, str] = {}
    for name, value in query:
        if name in options:
            raise errors.BadOptions(f"the option {name[:100]!r} is given twice; write a list as a,b")
        if (strict or name.startswith("_")) and name not in known:
            raise errors.BadOptions(unknown("server option", name, known))
        options[name] = value
    return options


def switch(options: dict[str, str], name: str) -> bool:
    """Take out one of the server's options that is on or off."""
    if (value := options.pop(name, "0")).lower() not in ("0", "1", "false", "true"):
        raise errors.BadOptions(f"{name} is 0 or 1, not {value[:100]!r}")
    return value.lower() in ("1", "true")


class StreamSocket(BuiltInProtocol):
    """The native protocol: each websocket message is one wire message. To the port it is a `Peer`."""

    def __init__(self, request: web.Request, caller: Caller, socket: websocket.ClientSocket) -> None:
        # A client of a text protocol has its options in the URL, and cannot resume.
        self._socket, text = socket, self.speaks_text(request)
        self._connection = request.app[ENGINE].port.connect(
            self,
            caller,
            request.match_info["handler"],
            request.match_info["id"],
            options_are_text=text,
            resumable=not text,
            traceparent=header(request, "traceparent"),
        )
        if not text:
            socket.allocate = request.app[ENGINE].placement.allocate

    # For the socket

    @property
    def has_stream(self) -> bool:
        return self._connection.is_open

    def start(self) -> None:
        pass

    def fail(self, error: errors.Error) -> None:
        self._connection.fail(error)

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        if text:
            self.fail(errors.BadMessage("messages here are binary msgpack, not text"))
        else:
            self._connection.receive(data)

    def on_writable(self) -> None:
        self._connection.deliver()

    def on_closed(self, clean: bool) -> None:
        self._connection.detach(clean)

    # For the port

    @property
    def writable(self) -> bool:
        return self._socket.writable

    def send(self, message: wire.ServerMessage) -> None:
        self._socket.send(wire.encode(message))

    def set_reading(self, reading: bool) -> None:
        self._socket.set_reading(reading)

    def close(self) -> None:
        self._socket.close()
