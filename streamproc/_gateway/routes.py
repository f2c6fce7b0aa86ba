"""Routes, and the checks of origin, host and API key that every request passes on its way to one."""

import asyncio
import importlib.metadata
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from http import HTTPStatus
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from streamproc._engine.engine import Engine
from streamproc._gateway.access import WRONG_KEY_DELAY_SECONDS, Access, TooManyWrongKeys
from streamproc._gateway.http_socket import HttpSocket
from streamproc._gateway.logs import refusals
from streamproc._gateway.request import Refused, check_url, refusal
from streamproc._router.record import Caller
from streamproc._text import one_line

logger = logging.getLogger("streamproc")

ENGINE = web.AppKey("engine", Engine)
ACCESS = web.AppKey("access", Access)
#: The caller that the request's API key stands for. Missing on a keyless route.
CALLER = web.RequestKey("caller", Caller)
#: The origin of the page that sent the request, if that is foreign and allowed.
FOREIGN_ORIGIN = web.RequestKey("foreign_origin", str)


@dataclass(frozen=True)
class Route:
    """`answer` is an aiohttp handler. It is called only for a request with a right key."""

    method: str
    #: As in aiohttp: `/v1/models/{name}`.
    path: str
    answer: Callable[[web.Request], Awaitable[web.StreamResponse]]
    _: KW_ONLY
    #: The name of a handler without which the route answers 404.
    needs: str | None = None
    #: Makes the response for a refusal, such as of a wrong key, in the shape that the route's clients expect.
    refusal: Callable[[Refused], web.StreamResponse] = refusal
    #: Lets in requests without a key.
    keyless: bool = False


def application(engine: Engine, access: Access, own_routes: list[Route], fallback: Route) -> web.Application:
    routes: dict[web.AbstractRoute, Route] = {}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await _answer(request, routes.get(request.match_info.route))

    # `read`, `json` and `post` hold a whole body in memory, so they get a message's size limit.
    app = web.Application(middlewares=[guard], client_max_size=engine.port.limits.max_message_bytes)
    app[ENGINE], app[ACCESS] = engine, access
    app.on_response_prepare.append(_add_headers)
    # The first route that matches wins, so no plug-in can take one of the server's.
    for route in [*own_routes, *_plugged_in(), fallback]:
        try:
            for method in ["GET", "HEAD"] if route.method == "GET" else [route.method]:
                routes[app.router.add_route(method, route.path, route.answer)] = route
        except (ValueError, RuntimeError) as error:
            logger.error("the route %s %s is left out: %s", route.method, route.path, error)
    return app


def _plugged_in() -> Iterator[Route]:
    for point in importlib.metadata.entry_points(group="streamproc.protocols"):
        try:
            routes = list(point.load())
            if not all(isinstance(route, Route) for route in routes):
                raise TypeError(f"{point.value} is not a list of streamproc.protocols.Route")
        except Exception as error:
            logger.error("the protocol %r is left out: %s", point.name, one_line(repr(error)))
        else:
            yield from routes


async def _answer(request: web.Request, route: Route | None) -> web.StreamResponse:
    socket = cast(HttpSocket, request.protocol)
    try:
        with socket.answering(request):
            check_url(request)
            if (origin := request.app[ACCESS].check_page(request)) is not None:
                request[FOREIGN_ORIGIN] = origin
                if request.method == "OPTIONS":
                    return _preflight()
            # The key is checked first, so that a client without one cannot learn which routes exist.
            if route is None or not route.keyless:
                await identify(request)
            if route is None:
                raise Refused(HTTPStatus.NOT_FOUND, f"there is no such route for {request.method[:20]}")
            if route.needs and route.needs not in request.app[ENGINE].router.pools:
                raise Refused(HTTPStatus.NOT_FOUND, f"{route.path} needs a handler named {route.needs!r}")
            socket.check_length(request)
            # Only requests with a body meet the connection limit here. A websocket is refused in its own
            # protocol, and `/healthz` and `/metrics` must answer when the server is full.
            if request.body_exists and (reason := socket.sockets.refusal(socket)):
                raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, reason)
            return await route.answer(request)
    except web.HTTPRequestEntityTooLarge:
        reason = f"the body is over the limit of {request.client_max_size} bytes (--max-message-bytes)"
        return _refuse(request, route, Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason))
    except web.RequestPayloadError:
        return _refuse(request, route, Refused(HTTPStatus.BAD_REQUEST, "the body is cut short or not valid"))
    except Refused as refused:
        return _refuse(request, route, refused)


async def identify(request: web.Request) -> Caller:
    """Check the request's API key. From now on its connection counts towards that key's share."""
    try:
        caller = request[CALLER] = request.app[ACCESS].identify(request)
    except TooManyWrongKeys:
        await asyncio.sleep(WRONG_KEY_DELAY_SECONDS)
        raise
    socket = cast(HttpSocket, request.protocol)
    socket.sockets.assign(socket, caller.space)
    return caller


def _refuse(request: web.Request, route: Route | None, refused: Refused) -> web.StreamResponse:
    if refused.status is not HTTPStatus.NOT_FOUND:
        log_refusal(request, refused)
    if request.writer.output_size:
        # Cutting the reply short is the only way left to say that it failed.
        cast(HttpSocket, request.protocol).abort()
    # A missing upgrade is a proxy's fault, so that answer is for its operator, not for the route's clients.
    shape = refusal if route is None or refused.status is HTTPStatus.UPGRADE_REQUIRED else route.refusal
    answer = shape(refused)
    if not request.content.is_eof():
        answer.force_close()
    return answer


def log_refusal(request: web.Request, refused: Refused) -> None:
    # The URL and the headers are never logged: a client may have put its key anywhere.
    refusals.log(f"refused {request.remote or 'a client'} with {refused.status.value}: {refused}")


def _preflight() -> web.Response:
    # Client libraries add headers of their own, and the key is checked whatever comes with it.
    headers = {
        "Access-Control-Allow-Headers": "Authorization, *",
        "Access-Control-Allow-Methods": "*",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(headers=headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    headers = response.headers
    headers["Server"] = "streamproc"
    headers["X-Content-Type-Options"] = "nosniff"
    headers.setdefault("Cache-Control", "no-store")
    headers.add("Vary", "Origin")
    if (origin := request.get(FOREIGN_ORIGIN)) is not None:
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Expose-Headers"] = "*"
