"""What the protocols with a frame in each request share: the body, the wait for the reply, the status."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus

from aiohttp import web

from streamproc import errors
from streamproc._engine.frame_request import FrameReply, FrameRequest
from streamproc._gateway.request import Refused, decompress, header
from streamproc._gateway.routes import ENGINE, Route, log_refusal
from streamproc._protocol import codec, json_text, wire
from streamproc._text import one_line

#: A caller that is this far behind with its reading misses partials, as on a websocket.
MAX_UNREAD_PARTIAL_BYTES = 2**20

_STATUSES = {
    errors.BadFrame.code: HTTPStatus.BAD_REQUEST,
    errors.BadMessage.code: HTTPStatus.BAD_REQUEST,
    errors.BadOptions.code: HTTPStatus.BAD_REQUEST,
    errors.Unauthorized.code: HTTPStatus.FORBIDDEN,
    errors.UnknownHandler.code: HTTPStatus.NOT_FOUND,
    errors.UnknownStream.code: HTTPStatus.NOT_FOUND,
    errors.OutOfOrder.code: HTTPStatus.CONFLICT,
    errors.StreamBusy.code: HTTPStatus.CONFLICT,
    errors.SessionLost.code: HTTPStatus.GONE,
    errors.TooLarge.code: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    errors.Overloaded.code: HTTPStatus.TOO_MANY_REQUESTS,
    errors.ShuttingDown.code: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.Superseded.code: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.Unavailable.code: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.DeadlineExceeded.code: HTTPStatus.GATEWAY_TIMEOUT,
}
#: For the refusals that the gateway makes before a route is called.
_CODES = {
    HTTPStatus.UNAUTHORIZED: errors.Unauthorized,
    HTTPStatus.FORBIDDEN: errors.Unauthorized,
    HTTPStatus.TOO_MANY_REQUESTS: errors.Unauthorized,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: errors.TooLarge,
    HTTPStatus.SERVICE_UNAVAILABLE: errors.Overloaded,
}

Answer = Callable[[web.Request], Awaitable[web.StreamResponse]]
#: Makes a protocol's response to an error that has this status.
ErrorShape = Callable[[errors.Error, HTTPStatus], web.Response]


class Exchange:
    """Waits for one request's reply. To the engine it is a `Requester`."""

    def __init__(self) -> None:
        self._reply: FrameReply | None = None
        self._partials: deque[wire.PartialResult] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()

    def partial(self, partial: wire.PartialResult) -> None:
        if self._unread_bytes < MAX_UNREAD_PARTIAL_BYTES:
            self._partials.append(partial)
            self._unread_bytes += len(partial.data) + 256
            self._changed.set()

    def reply(self, reply: FrameReply) -> None:
        self._reply = reply
        self._changed.set()

    async def partials(self) -> AsyncIterator[wire.PartialResult]:
        while self._partials or self._reply is None:
            if self._partials:
                self._unread_bytes -= len((partial := self._partials.popleft()).data) + 256
                yield partial
            else:
                self._changed.clear()
                await self._changed.wait()

    async def result(self) -> tuple[FrameReply, wire.Result | wire.Closed]:
        """Raises the error that there is in its place."""
        while self._reply is None:
            self._changed.clear()
            await self._changed.wait()
        return self._reply, result_of(self._reply)


def result_of(reply: FrameReply) -> wire.Result | wire.Closed:
    if isinstance(outcome := reply.outcome, wire.FrameDropped):
        outcome = wire.error(errors.Dropped.code, "a newer frame took this one's place", outcome.seq)
    if isinstance(outcome, wire.Failure):
        raise wire.exception(outcome)
    return outcome


def begin(request: web.Request, frame: FrameRequest) -> Exchange:
    frame.traceparent = request.headers.get("traceparent", "").encode(errors="replace").decode()
    request.app[ENGINE].requests.submit(frame, exchange := Exchange())
    return exchange


async def read_body(request: web.Request) -> bytes:
    body, encoding = await request.read(), header(request, "Content-Encoding").lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the Content-Encoding must be gzip or deflate")
    return await asyncio.to_thread(decompress, body, request.client_max_size)


def body_as_frame(request: web.Request, body: bytes) -> bytes:
    """Encoded: as JSON if its content type says so, and otherwise as bytes."""
    if request.content_type != "application/json" and not request.content_type.endswith("+json"):
        return codec.encode(body)
    try:
        return json_text.to_frame(
            body.decode("utf-8-sig").encode(), request.app[ENGINE].port.limits.max_elements
        )
    except json_text.TooManyElements as error:
        raise errors.TooLarge(str(error)) from None
    except codec.DECODE_ERRORS as error:
        raise errors.BadMessage(f"the body is not valid JSON: {str(error)[:200]}") from None


def status_of(error: errors.Error) -> HTTPStatus:
    # A frame's own `too_large` is about its result, which is not the caller's fault.
    is_result = error.code == errors.TooLarge.code and error.seq is not None
    return (
        HTTPStatus.INTERNAL_SERVER_ERROR
        if is_result
        else _STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
    )


def route(shape: ErrorShape, method: str, path: str, answer: Answer, keyless: bool = False) -> Route:
    """A route whose errors, and the gateway's own refusals, are in its protocol's shape."""

    def respond(error: errors.Error, status: HTTPStatus) -> web.Response:
        response = shape(error, status)
        if status is HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = "Bearer"
        if error.retry_after is not None:
            response.headers["Retry-After"] = str(max(1, round(error.retry_after)))
        return response

    @functools.wraps(answer)
    async def answer_or_explain(request: web.Request) -> web.StreamResponse:
        try:
            return await answer(request)
        except errors.Error as error:
            if request.writer.output_size:
                raise Refused(status_of(error), one_line(str(error))[:300]) from None
            if error.seq is None:
                log_refusal(request, Refused(status_of(error), one_line(str(error))[:300]))
            return respond(error, status_of(error))

    def refuse(refused: Refused) -> web.Response:
        return respond(_CODES.get(refused.status, errors.BadMessage)(str(refused)), refused.status)

    return Route(method, path, answer_or_explain, refusal=refuse, keyless=keyless)
