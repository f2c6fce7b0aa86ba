"""The HTTP routes."""

import logging
from http import HTTPStatus

from websockets.http11 import Response

from streamproc._server import console, metrics
from streamproc._server.access import ADMIN_KEYS, Access
from streamproc._server.engine import Engine
from streamproc._server.request import Refused, Request, json_response, response
from streamproc.errors import SetupError

logger = logging.getLogger("streamproc")

MAX_WORKERS = 1024


class Pages:
    def __init__(self, engine: Engine, access: Access, meter: metrics.Metrics) -> None:
        self._engine = engine
        self._access = access
        self._metrics = meter

    def answer(self, request: Request, foreign: bool) -> Response:
        """`foreign` says that it comes from a page of another origin, one that is allowed."""
        reads = request.raw.method in ("GET", "HEAD")
        if reads and (page := self._open_page(request.path)):
            return page
        if foreign and request.raw.method == "OPTIONS":
            return _preflight()
        caller = self._access.identify(request)
        match "GET" if reads else request.raw.method, request.path:
            case "GET", ["v1", "status"]:
                return json_response(self._engine.status(None if caller.admin else caller.space))
            case "GET", ["metrics"]:
                return response(HTTPStatus.OK, self._metrics.text(), metrics.CONTENT_TYPE)
            case "POST", ["v1", "workers", _, "drain"] | ["v1", "handlers", _, "scale"]:
                if not caller.admin:
                    raise Refused(HTTPStatus.FORBIDDEN, f"this needs an admin key, one of {ADMIN_KEYS}")
                # Leave to stream from a page is not leave to stop workers from it.
                if foreign or request.header("Sec-Fetch-Site") in ("cross-site", "same-site"):
                    raise Refused(HTTPStatus.FORBIDDEN, "a page of another origin cannot drain or scale")
                return self._change(request)
            case _, ["v1", "listen"] | ["v1", "streams" | "plain", _, _]:
                reason = "this route is a websocket; a proxy must pass on the Upgrade and Connection headers"
                raise Refused(HTTPStatus.UPGRADE_REQUIRED, reason)
        raise Refused(HTTPStatus.NOT_FOUND, f"there is no such route for {request.raw.method[:20]}")

    def _open_page(self, path: list[str]) -> Response | None:
        match path:
            case ["healthz"]:
                healthy = self._engine.healthy
                status = HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE
                return json_response({"healthy": healthy}, status)
            case [""] | ["console", _]:
                return console.file(path)
        return None

    def _change(self, request: Request) -> Response:
        _, _, name, action = request.path
        try:
            if action == "drain":
                self._engine.drain(name)
                logger.info("worker %s is draining, by request", name, extra={"worker": name})
            else:
                workers = _workers(dict(request.query).get("workers", ""))
                self._engine.scale(name, workers)
                logger.info("handler %s is scaling to %d workers, by request", name, workers)
        except SetupError as error:
            raise Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
        return json_response(self._engine.status(), HTTPStatus.ACCEPTED)


def _preflight() -> Response:
    answer = response(HTTPStatus.OK, b"", "text/plain")
    answer.headers["Access-Control-Allow-Headers"] = "Authorization"
    answer.headers["Access-Control-Max-Age"] = "600"
    return answer


def _workers(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_WORKERS):
        raise SetupError(f"workers must be a number from 1 to {MAX_WORKERS}, not {text[:20]!r}")
    return int(text)
