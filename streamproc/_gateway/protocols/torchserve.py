"""TorchServe's inference API, with its sequence headers."""

import uuid
from http import HTTPStatus

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Raw

from streamproc import errors
from streamproc._engine.frame_request import FrameRequest
from streamproc._gateway.protocols import exchange
from streamproc._gateway.protocols.native import server_options
from streamproc._gateway.protocols.replies import CONVERTER
from streamproc._gateway.request import header, json_response, query
from streamproc._gateway.routes import CALLER, ENGINE, Route
from streamproc._protocol import codec, wire
from streamproc._router.record import StreamName

_ID, _START, _END = "ts_request_sequence_id", "ts_request_sequence_start", "ts_request_sequence_end"
_EXCEPTIONS = {
    HTTPStatus.UNAUTHORIZED: "InvalidKeyException",
    HTTPStatus.NOT_FOUND: "ResourceNotFoundException",
    HTTPStatus.CONFLICT: "ConflictStatusException",
    HTTPStatus.SERVICE_UNAVAILABLE: "ServiceUnavailableException",
}


def routes() -> list[Route]:
    paths = ["/predictions/{handler}", "/predictions/{handler}/{version}"]
    return [
        exchange.route(_error_response, "GET", "/ping", _ping, keyless=True),
        *(
            exchange.route(_error_response, method, path, _predict)
            for path in paths
            for method in ("POST", "PUT")
        ),
    ]


async def _ping(request: web.Request) -> web.Response:
    if request.app[ENGINE].healthy:
        return json_response({"status": "Healthy"})
    return json_response({"status": "Unhealthy"}, HTTPStatus.INTERNAL_SERVER_ERROR)


async def _predict(request: web.Request) -> web.StreamResponse:
    frame = await _read(request)
    waiting, chunks = exchange.begin(request, frame), web.StreamResponse()
    sent = 0
    async for partial in waiting.partials():
        # After a crash the frame starts over, and chunks that were sent cannot be taken back.
        if partial.index >= sent:
            sent = partial.index + 1
            chunk, _ = await _as_body(request, partial.data)
            if not chunks.prepared:
                chunks.headers.update(_sequence_headers(frame, partial))
                await chunks.prepare(request)
            await chunks.write(chunk)
    _, result = await waiting.result()
    body, kind = await _as_body(request, result.data)
    if chunks.prepared:
        await chunks.write(body)
        return chunks
    return web.Response(body=body, headers=_sequence_headers(frame, result) | {"Content-Type": kind})


def _sequence_headers(frame: FrameRequest, answer: wire.WithData) -> dict[str, str]:
    headers = {_ID: frame.name.id} | ({_END: frame.name.id} if frame.end else {})
    is_first = isinstance(answer, wire.Result | wire.PartialResult) and answer.seq == 0
    return headers | ({_START: "true"} if is_first else {})


async def _read(request: web.Request) -> FrameRequest:
    caller, id, end = request[CALLER], header(request, _ID), _is_set(request, _END)
    if not id.isprintable():
        raise errors.BadMessage(f"{_ID} must be printable UTF-8")
    data = await _frame(request)
    return FrameRequest(
        caller,
        StreamName(caller.space, request.match_info["handler"], id or f"ts-{uuid.uuid4()}"),
        data,
        # TorchServe's clients do not mark a sequence's first request.
        start="never" if data is None else "always" if _is_set(request, _START) else "if_absent",
        options=codec.encode(server_options(query(request), [], strict=False)),
        end=end,
        partials=True,
    )


def _is_set(request: web.Request, name: str) -> bool:
    return header(request, name).lower() not in ("", "0", "false")


async def _frame(request: web.Request) -> bytes | None:
    """None for a request that only ends its sequence."""
    if request.content_type != "multipart/form-data":
        body = await exchange.read_body(request)
        return exchange.body_as_frame(request, body) if body or not _is_set(request, _END) else None
    try:
        form = await request.post()
    except (ValueError, LookupError, AssertionError, HttpProcessingError) as error:
        raise errors.BadMessage(f"the form cannot be read: {str(error)[:200]}") from None
    fields = {
        name: value.file.read() if isinstance(value, web.FileField) else _as_bytes(value)
        for name, value in form.items()
    }
    # TorchServe's handlers look for the request's payload under either name.
    return codec.encode(next(iter(fields.values())) if list(fields) in (["data"], ["body"]) else fields)


def _as_bytes(value: str | bytes | bytearray) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


async def _as_body(request: web.Request, data: Raw) -> tuple[bytes, str]:
    """Text and bytes go as they are, and anything else as JSON."""
    marker = memoryview(data)[0]
    if marker in codec.TEXT_MARKERS:
        return codec.decode(data).encode(), "text/plain; charset=utf-8"
    if marker in codec.BYTES_MARKERS:
        return codec.decode(data), "application/octet-stream"
    return bytes(await request.app[CONVERTER].convert_data(data, request[CALLER].space)), "application/json"


def _error_response(error: errors.Error, status: HTTPStatus) -> web.Response:
    kind = _EXCEPTIONS.get(status, "BadRequestException" if status < 500 else "InternalServerException")
    if isinstance(error, errors.UnknownHandler):
        kind = "ModelNotFoundException"
    return json_response({"code": status.value, "type": kind, "message": str(error)}, status)
