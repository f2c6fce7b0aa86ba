"""Where a request goes: past the access rules, to a page or to one of the three protocols."""

from __future__ import annotations

import uuid
from http import HTTPStatus
from typing import TYPE_CHECKING

from websockets import http11

from streamproc._protocol import wire
from streamproc._router.record import StreamName
from streamproc._server.access import Access
from streamproc._server.deepgram import query as deepgram
from streamproc._server.deepgram.peer import HANDLER, DeepgramPeer
from streamproc._server.engine import Engine
from streamproc._server.logs import refusals
from streamproc._server.metrics import Metrics
from streamproc._server.native import NativePeer
from streamproc._server.pages import Pages
from streamproc._server.plain import PlainPeer
from streamproc._server.request import Refused, Request, refusal

if TYPE_CHECKING:
    from streamproc._server.gateway import ClientSocket


class Routes:
    def __init__(self, engine: Engine, access: Access, metrics: Metrics) -> None:
        self._router = engine.router
        self._access = access
        self._pages = Pages(engine, access, metrics)

    def take(self, socket: ClientSocket, raw: http11.Request) -> None:
        origin, refuse = None, refusal
        try:
            request = Request.parse(raw)
            origin = self._access.check_page(request)
            match request.path:
                case ["v1", "streams" | "plain" as protocol, handler, stream_id] if request.upgrades:
                    return self._stream(socket, request, protocol == "plain", handler, stream_id)
                case ["v1", "listen"] if request.upgrades:
                    refuse = deepgram.refusal
                    return self._listen(socket, request)
            response = self._pages.answer(request, foreign=origin is not None)
        except Refused as refused:
            if refused.status is not HTTPStatus.NOT_FOUND:
                _log(socket, refused)
            response = refuse(refused)
        if origin is not None:
            response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Vary"] = "Origin"
        socket.respond(response, head_only=raw.method == "HEAD")

    def _stream(self, socket: ClientSocket, request: Request, plain: bool, handler: str, id: str) -> None:
        try:
            caller = self._access.identify(request)
        except Refused as refused:
            _log(socket, refused)
            # As a message, because a browser shows its page nothing of a refused handshake.
            error = wire.error("unauthorized", str(refused))
            return socket.turn_away(request, (PlainPeer if plain else NativePeer).encode(error), text=plain)
        name = StreamName(caller.space, handler, id)
        if not plain:
            socket.upgrade(request, NativePeer(self._router, socket, name, caller.max_streams))
        elif socket.upgrade(request, peer := PlainPeer(self._router, socket, name, caller.max_streams)):
            peer.start(request.query)

    def _listen(self, socket: ClientSocket, request: Request) -> None:
        caller = self._access.identify(request)
        if HANDLER not in self._router.pools:
            raise Refused(HTTPStatus.NOT_FOUND, f"/v1/listen needs a handler named {HANDLER!r}")
        listening = deepgram.parse(request.query)
        name = StreamName(caller.space, HANDLER, str(uuid.uuid4()))
        peer = DeepgramPeer(self._router, socket, name, caller.max_streams, listening)
        if socket.upgrade(request, peer, {"dg-request-id": name.id}):
            peer.start()


def _log(socket: ClientSocket, refused: Refused) -> None:
    # Never the URL or a header: a client may have put its key anywhere.
    address = socket.transport.get_extra_info("peername") or ["a client"]
    refusals.log(f"refused {address[0]} with {refused.status.value}: {refused}")
