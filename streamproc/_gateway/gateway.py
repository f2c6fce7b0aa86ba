"""Puts an engine on the network."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from ssl import SSLContext
from typing import Any

from aiohttp import web

from streamproc._engine.engine import Engine
from streamproc._gateway import pages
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

_BACKLOG = 4096


@contextlib.asynccontextmanager
async def gateway(
    engine: Engine, access: Access, listener: socket.socket, tls: SSLContext | None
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
    )
    app = application(engine, access, routes)
    app[CONVERTER] = JsonConverter()
    # A route is cancelled when its client leaves, so that it stops costing.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    http = runner.server
    assert http is not None
    timeouts = {"ssl_handshake_timeout": limits.open_seconds, "ssl_shutdown_timeout": limits.idle_seconds}
    secure: dict[str, Any] = {"ssl": tls, **timeouts} if tls else {}
    server = await asyncio.get_running_loop().create_server(
        lambda: HttpSocket(http, sockets), sock=listener, backlog=_BACKLOG, **secure
    )
    try:
        yield
    finally:
        server.close()
        await sockets.close()
        await runner.cleanup()
        await app[CONVERTER].close()
