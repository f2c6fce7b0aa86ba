"""An HTTP request taken apart, and the responses to one."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote

from websockets import http11
from websockets.datastructures import Headers
from websockets.http11 import Response


class Refused(Exception):
    """Ends a request with this status and message."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Request:
    raw: http11.Request
    path: list[str]
    query: list[tuple[str, str]]

    @classmethod
    def parse(cls, raw: http11.Request) -> "Request":
        target, _, query = raw.path.partition("?")
        try:
            return cls(
                raw,
                [unquote(part, errors="strict") for part in target.split("/")[1:]],
                parse_qsl(query, keep_blank_values=True, errors="strict"),
            )
        except UnicodeDecodeError:
            raise Refused(HTTPStatus.BAD_REQUEST, "the URL is not percent-encoded UTF-8") from None

    def header(self, name: str) -> str:
        """Empty if it is absent. Repeats are joined, so that they match nothing that expects one."""
        return ", ".join(self.raw.headers.get_all(name))

    @property
    def upgrades(self) -> bool:
        return self.header("Upgrade").lower() == "websocket"

    @property
    def subprotocols(self) -> list[str]:
        return [each.strip() for each in self.header("Sec-WebSocket-Protocol").split(",")]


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


def refusal(refused: Refused) -> Response:
    answer = json_response({"message": str(refused)}, refused.status)
    if refused.status is HTTPStatus.UNAUTHORIZED:
        answer.headers["WWW-Authenticate"] = "Bearer"
    return answer
