"""The server's own HTTP routes."""

import logging
from http import HTTPStatus

import msgspec
from aiohttp import web

from streamproc._children import ADMIN_KEYS
from streamproc._engine.exports import ExportQuery
from streamproc._engine.fleet import MAX_WORKERS
from streamproc._engine.listing import MAX_PAGE, StreamQuery
from streamproc._gateway import console, metrics
from streamproc._gateway.request import Refused, header, json_response
from streamproc._gateway.routes import CALLER, ENGINE, FOREIGN_ORIGIN, Route
from streamproc.errors import SetupError, Unavailable, UnknownHandler, UnknownStream

logger = logging.getLogger("streamproc")


def routes(meter: metrics.Metrics) -> list[Route]:
    async def read_meter(request: web.Request) -> web.Response:
        return web.Response(body=meter.text(), headers={"Content-Type": metrics.CONTENT_TYPE})

    return [
        *console.routes(),
        Route("GET", "/healthz", _health, keyless=True),
        Route("GET", "/metrics", read_meter),
        Route("GET", "/v1/status", _status),
        Route("GET", "/v1/streams", _streams),
        Route("GET", "/v1/export/{handler}/{id:[^/]*}", _export),
        Route("POST", "/v1/workers/{worker}/drain", _drain),
        Route("POST", "/v1/handlers/{handler}/scale", _scale),
    ]


async def _health(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    why = {"store_error": engine.router.store_error} if engine.router.store_error else {}
    hung = {slot.id: slot.hang for pool in engine.router.pools.values() for slot in pool.slots if slot.hang}
    if overloaded := [name for name, pool in engine.router.pools.items() if pool.is_overloaded]:
        why["overloaded"] = f"the real-time streams of {', '.join(overloaded)} are far behind"
    status = HTTPStatus.OK if engine.healthy else HTTPStatus.SERVICE_UNAVAILABLE
    return json_response({"healthy": engine.healthy} | why | ({"hung": hung} if hung else {}), status)


async def _status(request: web.Request) -> web.Response:
    caller = request[CALLER]
    return json_response(request.app[ENGINE].status(None if caller.admin else caller.space))


async def _streams(request: web.Request) -> web.Response:
    given = request.query
    try:
        page = await request.app[ENGINE].inspector.streams(
            StreamQuery(
                request[CALLER],
                handler=given.get("handler", ""),
                search=given.get("q", ""),
                limit=_number("limit", given.get("limit", "100"), MAX_PAGE),
                after=given.get("after", ""),
                errors=_switch(request, "errors"),
            )
        )
    except SetupError as error:
        raise Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
    return json_response(page)


async def _export(request: web.Request) -> web.Response:
    # A snapshot holds whatever the handler put in the state, which the stream's own client never sees.
    _check_admin(request)
    query = ExportQuery(request.match_info["handler"], request.match_info["id"], request.query.get("_space"))
    try:
        export = await request.app[ENGINE].export(query)
    except (UnknownHandler, UnknownStream) as error:
        raise Refused(HTTPStatus.NOT_FOUND, str(error)) from None
    except Unavailable as error:
        raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
    except SetupError as error:
        raise Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
    uids = ", ".join(dict.fromkeys(segment.uid for segment in export.segments))
    what = "stream %r of %r (uid %s) was exported to %s, by a key of the space %r"
    logger.info(
        what, query.id, query.handler, uids, request.remote, request[CALLER].space, extra={"stream": query.id}
    )
    return web.Response(body=msgspec.msgpack.encode(export), content_type="application/octet-stream")


async def _drain(request: web.Request) -> web.Response:
    _check_admin(request)
    engine = request.app[ENGINE]
    try:
        await engine.drain(request.match_info["worker"], _switch(request, "stop_first"))
    except SetupError as error:
        raise Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
    return json_response(engine.status(), HTTPStatus.ACCEPTED)


async def _scale(request: web.Request) -> web.Response:
    _check_admin(request)
    engine, text = request.app[ENGINE], request.query.get("workers", "")
    try:
        engine.fleet.scale(request.match_info["handler"], _number("workers", text, MAX_WORKERS))
    except SetupError as error:
        raise Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
    return json_response(engine.status(), HTTPStatus.ACCEPTED)


def _switch(request: web.Request, name: str) -> bool:
    if (text := request.query.get(name, "0")) not in ("0", "1", "false", "true"):
        raise SetupError(f"{name} must be 0 or 1, not {text[:20]!r}")
    return text in ("1", "true")


def _number(name: str, text: str, most: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9):
        raise SetupError(f"{name} must be a number from 1 to {most}, not {text[:20]!r}")
    return int(text)


def _check_admin(request: web.Request) -> None:
    if not request[CALLER].admin:
        raise Refused(HTTPStatus.FORBIDDEN, f"this needs an admin key, one of {ADMIN_KEYS}")
    # A page that is allowed to stream is still not allowed to stop workers.
    if FOREIGN_ORIGIN in request or header(request, "Sec-Fetch-Site") in ("cross-site", "same-site"):
        raise Refused(HTTPStatus.FORBIDDEN, "a page of another origin cannot drain, scale or export")
