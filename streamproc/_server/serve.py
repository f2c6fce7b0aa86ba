"""A server's life: listen, start the workers, run until a signal, wind down."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamproc._links import Placement
from streamproc._router.limits import Limits
from streamproc._runtime import keep_large_buffers, new_event_loop, take_turns
from streamproc._server.access import Access
from streamproc._server.engine import Engine, Service
from streamproc._server.gateway import Gateway
from streamproc._server.store import StateStore
from streamproc._server.tls import Certificate
from streamproc.errors import SetupError

logger = logging.getLogger("streamproc")

_BACKLOG = 4096


@dataclass(frozen=True)
class Config:
    services: list[Service]
    placement: Placement
    host: str
    port: int
    state_dir: Path | None = None
    debug: bool = False
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)
    certificate: Certificate | None = None


def serve(config: Config) -> None:
    keep_large_buffers()
    take_turns()
    # Logged frames count as new objects, though they are freed without the collector.
    gc.set_threshold(20_000)
    _allow_many_sockets()
    with (
        _listen(config.host, config.port, config.access) as listener,
        asyncio.Runner(loop_factory=new_event_loop) as runner,
    ):
        runner.run(_run(config, listener))


def _allow_many_sockets() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2**16 if hard < 0 else min(hard, 2**20)), hard))


def _listen(host: str, port: int, access: Access) -> socket.socket:
    try:
        address = host if ":" in host else socket.gethostbyname(host)
        access.listen_on(host, address)
        return socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise SetupError(f"cannot listen on {host} port {port}: {cause}") from None


async def _run(config: Config, listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()
    hurry = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: hurry.set() if stop.done() else stop.set_result(None))
    host = f"[{config.host}]" if ":" in config.host else config.host
    url = f"{'wss' if config.certificate else 'ws'}://{host}:{listener.getsockname()[1]}"
    tls: dict[str, Any] = {}
    if config.certificate is not None:
        tls = {"ssl": config.certificate.context, "ssl_handshake_timeout": config.limits.open_seconds}
        loop.add_signal_handler(signal.SIGHUP, config.certificate.reload)

    store = StateStore(config.state_dir) if config.state_dir else None
    engine = Engine(config.services, config.placement, config.limits, store=store, debug=config.debug)
    gateway = Gateway(engine, config.access)
    server = await loop.create_server(gateway.new_socket, sock=listener, backlog=_BACKLOG, **tls)
    try:
        await asyncio.wait([engine.started, stop], return_when=asyncio.FIRST_COMPLETED)
        if engine.started.done():
            engine.started.result()
            print(f"serving {', '.join(engine.router.pools)} at {url}", flush=True)
        await stop
        logger.info("stopping: finishing the frames that were accepted (signal again to skip that)")
    finally:
        await engine.stop(hurry)
        server.close()
        await gateway.close()
