"""The HTTP routes."""

import json
from http import HTTPStatus
from typing import Any

from websockets.datastructures import Headers
from websockets.http11 import Response

from streamproc._server.engine import Engine
from streamproc.errors import SetupError

MAX_WORKERS = 1024


def response(status: HTTPStatus, body: bytes, content_type: str) -> Response:
    headers = {
        "Content-Type": content_type,
        "Content-Length": str(len(body)),
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
        "Connection": "close",
    }
    return Response(status.value, status.phrase, Headers(headers), body)


def json_response(value: Any, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return response(status, json.dumps(value).encode() + b"\n", "application/json")


def refusal(status: HTTPStatus, message: str) -> Response:
    return json_response({"message": message}, status)


def answer(engine: Engine, method: str, path: list[str], query: dict[str, str]) -> Response:
    try:
        match "GET" if method == "HEAD" else method, path:
            case "GET", ["healthz"]:
                status = HTTPStatus.OK if engine.healthy else HTTPStatus.SERVICE_UNAVAILABLE
                return json_response({"healthy": engine.healthy}, status)
            case "GET", ["v1", "status"]:
                return json_response(engine.status())
            case "POST", ["v1", "workers", worker, "drain"]:
                engine.drain(worker)
            case "POST", ["v1", "handlers", handler, "scale"]:
                engine.scale(handler, _workers(query.get("workers", "")))
            case _:
                return refusal(HTTPStatus.NOT_FOUND, f"there is no such route for {method}")
    except SetupError as error:
        return refusal(HTTPStatus.BAD_REQUEST, str(error))
    return json_response(engine.status(), HTTPStatus.ACCEPTED)


def _workers(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_WORKERS):
        raise SetupError(f"workers must be a number from 1 to {MAX_WORKERS}, not {text[:20]!r}")
    return int(text)
