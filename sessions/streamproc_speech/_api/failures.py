"""Whose fault an error is, as an HTTP status and as a websocket's close code."""

from http import HTTPStatus

from streamproc import Error
from streamproc.protocols import Refused

_BY_CODE = {
    **dict.fromkeys(["bad_options", "bad_frame", "bad_message"], (HTTPStatus.BAD_REQUEST, 1008)),
    "unauthorized": (HTTPStatus.FORBIDDEN, 1008),
    "unknown_handler": (HTTPStatus.NOT_FOUND, 1008),
    "too_large": (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, 1009),
    "overloaded": (HTTPStatus.TOO_MANY_REQUESTS, 1013),
    "unavailable": (HTTPStatus.SERVICE_UNAVAILABLE, 1013),
    "shutting_down": (HTTPStatus.SERVICE_UNAVAILABLE, 1001),
}
_OURS = HTTPStatus.INTERNAL_SERVER_ERROR, 1011


def refused(error: Error) -> Refused:
    return Refused(_BY_CODE.get(error.code, _OURS)[0], str(error))


def close_code(error: Error) -> int:
    return _BY_CODE.get(error.code, _OURS)[1]


def bad_request(message: str) -> Refused:
    return Refused(HTTPStatus.BAD_REQUEST, message)
