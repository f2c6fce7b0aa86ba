"""`/v1/frames`: one frame in each HTTP request, with its reply as JSON or as server-sent events."""

from http import HTTPStatus
from typing import Annotated, Any

import msgspec
from aiohttp import web

from streamproc import errors
from streamproc._engine.frame_request import FrameRequest
from streamproc._gateway.protocols import exchange
from streamproc._gateway.protocols.native import server_options, switch
from streamproc._gateway.protocols.replies import CONVERTER
from streamproc._gateway.request import header, query
from streamproc._gateway.routes import CALLER, Route
from streamproc._protocol import codec, wire
from streamproc._router.record import StreamName

# By default aiohttp matches no braces.
_PATH = "/v1/frames/{handler}/{id:[^/]*}"
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
#: nginx holds a response back unless it is told not to.
_EVENT_STREAM = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}


def routes() -> list[Route]:
    return [exchange.route(_error_response, method, _PATH, _answer) for method in ("POST", "DELETE")]


async def _answer(request: web.Request) -> web.StreamResponse:
    frame = await _read(request)
    waiting = exchange.begin(request, frame)
    if frame.partials:
        return await _send_events(request, waiting)
    return web.Response(body=await _result_json(request, waiting) + b"\n", content_type="application/json")


async def _read(request: web.Request) -> FrameRequest:
    caller, closes = request[CALLER], request.method == "DELETE"
    known = ["_seq"] if closes else ["_start", "_seq", "_timeout"]
    options = server_options(query(request), known, strict=closes)
    start = switch(options, "_start")
    seq, timeout = _number(options, "_seq", wire.Count), _number(options, "_timeout", _Seconds)
    if start and seq:
        raise errors.OutOfOrder(f"the frame that starts a stream is number 0, not {seq}")
    return FrameRequest(
        caller,
        StreamName(caller.space, request.match_info["handler"], request.match_info["id"]),
        None if closes else exchange.body_as_frame(request, await exchange.read_body(request)),
        start="always" if start else "never",
        options=codec.encode(options),
        end=closes,
        seq=seq,
        timeout=timeout,
        partials="text/event-stream" in header(request, "Accept").lower(),
        repeatable=True,
    )


def _number(options: dict[str, str], name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(options.pop(name), kind, strict=False) if name in options else None
    except msgspec.ValidationError as error:
        raise errors.BadOptions(f"{name}: {error}") from None


async def _result_json(request: web.Request, waiting: exchange.Exchange) -> bytes:
    reply, result = await waiting.result()
    seq = result.seq if isinstance(result, wire.Result) else None
    try:
        data = await request.app[CONVERTER].convert_data(result.data, request[CALLER].space)
    except errors.Error as error:
        error.seq = seq
        raise
    missing = {} if reply.missing_from is None else {"missing_from": reply.missing_from}
    return msgspec.json.encode({"uid": reply.uid, "seq": seq, "data": data} | missing)


async def _send_events(request: web.Request, waiting: exchange.Exchange) -> web.StreamResponse:
    """The response begins with its first event, so that an error before any partial keeps its status."""
    response, converter = web.StreamResponse(headers=_EVENT_STREAM), request.app[CONVERTER]

    async def send(event: bytes, data: bytes) -> None:
        await response.prepare(request)
        await response.write(b"event: %b\ndata: %b\n\n" % (event, data))

    async for partial in waiting.partials():
        try:
            data: Any = await converter.convert_data(partial.data, request[CALLER].space)
        except errors.HandlerError:
            data = None
        await send(b"partial", msgspec.json.encode(msgspec.structs.asdict(partial) | {"data": data}))
    try:
        await send(b"result", await _result_json(request, waiting))
    except errors.Error as error:
        if not response.prepared:
            raise
        await send(b"error", _error_json(error))
    return response


def _error_json(error: errors.Error) -> bytes:
    return msgspec.json.encode(wire.failure(error, error.seq))


def _error_response(error: errors.Error, status: HTTPStatus) -> web.Response:
    if isinstance(error, errors.UnknownStream):
        error = errors.UnknownStream(
            f"{error}: it was closed, has expired, or lacks a first request with _start=1"
        )
    return web.Response(status=status, body=_error_json(error) + b"\n", content_type="application/json")
