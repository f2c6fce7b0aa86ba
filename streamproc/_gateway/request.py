"""What is read from an HTTP request, and the plain responses to one."""

import json
import zlib
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from streamproc import errors


class Refused(Exception):
    """Raise it in a route to end the request with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)


def header(request: web.Request, name: str) -> str:
    """A header's value, or empty text. Repeats are joined, so that they fail any check for one value."""
    return ", ".join(request.headers.getall(name, ()))


def subprotocols(request: web.Request) -> list[str]:
    return [each.strip() for each in header(request, "Sec-WebSocket-Protocol").split(",")]


def check_url(request: web.Request) -> None:
    """Refuse invalid UTF-8. aiohttp would replace the bad bytes, which could make two stream IDs equal."""
    try:
        unquote(request.raw_path, errors="strict").encode()
    except UnicodeError:
        raise Refused(HTTPStatus.BAD_REQUEST, "the URL is not percent-encoded UTF-8") from None


def query(request: web.Request) -> list[tuple[str, str]]:
    return parse_qsl(request.rel_url.raw_query_string, keep_blank_values=True)


def decompress(data: bytes, limit: int) -> bytes:
    """From gzip or deflate, to at most `limit` bytes."""
    reader = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        data = reader.decompress(data, limit + 1)
    except zlib.error as error:
        raise errors.BadMessage(f"the request is not valid gzip or deflate: {error}") from None
    if len(data) > limit:
        raise errors.TooLarge(f"the request unpacks to over the limit of {limit} bytes (--max-message-bytes)")
    if not reader.eof or reader.unused_data:
        raise errors.BadMessage("the compressed request is cut short, or has more after its end")
    return data


def json_response(value: Any, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(
        status=status, body=json.dumps(value).encode() + b"\n", content_type="application/json"
    )


def refusal(refused: Refused) -> web.Response:
    answer = json_response({"message": str(refused)}, refused.status)
    if refused.status is HTTPStatus.UNAUTHORIZED:
        answer.headers["WWW-Authenticate"] = "Bearer"
    elif refused.status is HTTPStatus.TOO_MANY_REQUESTS:
        answer.headers["Retry-After"] = "60"
    return answer
