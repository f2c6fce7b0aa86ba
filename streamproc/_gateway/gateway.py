"""Puts an engine on the network."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from functools import partial
from ssl import SSLContext
from typing import Any

from aiohttp import web

from streamproc._engine.engine import Engine
from streamproc._gateway import openapi, pages
from streamproc._gateway.access import Access
from streamproc._gateway.http_socket import HttpSocket
from streamproc._gateway.logs import StreamLog
from streamproc._gateway.metrics import Metrics
from streamproc._gateway.protocols import frames, torchserve
from streamproc._gateway.protocols.kserve import rest
from streamproc._gateway.protocols.multiplex import MultiplexSocket
from streamproc._gateway.protocols.native import StreamSocket
from streamproc._gateway.protocols.plain import Plain
from streamproc._gateway.protocols.replies import CONVERTER, JsonConverter
from streamproc._gateway.protocols.watch import WatchSocket
from streamproc._gateway.routes import application
from streamproc._gateway.sockets import Sockets
from streamproc._gateway.tls import Certificate
from streamproc._router.limits import Limits

_BACKLOG = 4096


@contextlib.asynccontextmanager
async def gateway(
    engine: Engine,
    access: Access,
    listener: socket.socket,
    grpc_listener: socket.socket | None,
    certificate: Certificate | None,
) -> AsyncIterator[None]:
    engine.port.observe(StreamLog())
    limits = engine.port.limits
    sockets = Sockets(limits, lambda: sum(len(pool.slots) for pool in engine.router.pools.values()))
    routes = pages.routes(Metrics(engine, sockets))
    routes += (
        StreamSocket.route("streams"),
        Plain.route("plain"),
        WatchSocket.route("watch"),
        MultiplexSocket.route("shared"),
        *frames.routes(),
        *rest.routes(),
        *torchserve.routes(),
        openapi.route(),
    )
    app = application(engine, access, routes, rest.fallback())
    app[CONVERTER] = JsonConverter()
    # A route is cancelled when its client leaves, so that it stops costing.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    http = runner.server
    assert http is not None
    tls, http2_tls = (certificate.context, certificate.http2_context) if certificate else (None, None)
    servers = [await _serve(lambda: HttpSocket(http, sockets), listener, tls, limits)]
    if grpc_listener is not None:
        from streamproc._gateway.grpc_socket import GrpcSocket
        from streamproc._gateway.protocols.kserve import grpc_service

        new_socket = partial(GrpcSocket, sockets, partial(grpc_service.begin, engine, access))
        servers.append(await _serve(new_socket, grpc_listener, http2_tls, limits))
    try:
        yield
    finally:
        for server in servers:
            server.close()
        await sockets.close()
        await runner.cleanup()
        await app[CONVERTER].close()


async def _serve(
    new_socket: Callable[[], asyncio.BaseProtocol],
    listener: socket.socket,
    tls: SSLContext | None,
    limits: Limits,
) -> asyncio.Server:
    timeouts = {"ssl_handshake_timeout": limits.open_seconds, "ssl_shutdown_timeout": limits.idle_seconds}
    secure: dict[str, Any] = {"ssl": tls, **timeouts} if tls else {}
    return await asyncio.get_running_loop().create_server(
        new_socket, sock=listener, backlog=_BACKLOG, **secure
    )
