"""A server's life: listen, start the workers, run until told to stop, wind down."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from streamproc._engine.engine import Engine
from streamproc._engine.fleet import Service
from streamproc._extras import needs_extra
from streamproc._gateway.access import Access
from streamproc._gateway.gateway import gateway
from streamproc._gateway.tls import Certificate
from streamproc._links import Placement
from streamproc._router.limits import Limits
from streamproc._router.timing import TimedFrame
from streamproc._run.stores import StoreChoice
from streamproc._runtime import allow_many_sockets, keep_large_buffers, new_event_loop, take_turns
from streamproc.errors import SetupError, Unavailable

logger = logging.getLogger("streamproc")

DEFAULT_TRACE_RATIO = 0.01


@dataclass(frozen=True)
class Config:
    services: list[Service]
    placement: Placement
    host: str
    port: int
    storage: StoreChoice
    debug: bool = False
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)
    certificate: Certificate | None = None
    grpc_port: int | None = None
    otlp_endpoint: str | None = None
    trace_ratio: float = DEFAULT_TRACE_RATIO


class ServerRun:
    """One run of a server. Make it and call it on its event loop."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._hurry = asyncio.Event()
        #: Once it listens for gRPC: its `host:port`.
        self.grpc_url: str | None = None

    @property
    def stopping(self) -> bool:
        return self._stop.done()

    def stop(self) -> None:
        """Finish the frames that were accepted, save, and end. A second call skips the finishing."""
        if self._stop.done():
            self._hurry.set()
        else:
            self._stop.set_result(None)

    async def serve(self, on_ready: Callable[[str], None]) -> None:
        """`on_ready` gets the URL once every worker is ready."""
        config, certificate = self._config, self._config.certificate
        with (
            _listen(config.host, config.port, config.access) as listener,
            _listen_for_grpc(config) as grpc_listener,
            _tracing(config) as send_spans,
        ):
            host = f"[{config.host}]" if ":" in config.host else config.host
            url = f"{'wss' if certificate else 'ws'}://{host}:{listener.getsockname()[1]}"
            if grpc_listener is not None:
                self.grpc_url = f"{host}:{grpc_listener.getsockname()[1]}"
            engine = Engine(
                config.services,
                config.placement,
                config.limits,
                config.storage.open(),
                debug=config.debug,
                url=url,
            )
            if send_spans is not None:
                engine.router.sampler.trace_ratio = config.trace_ratio
                engine.router.sampler.observers.append(send_spans)
            async with gateway(engine, config.access, listener, grpc_listener, certificate):
                try:
                    started = engine.fleet.started
                    await asyncio.wait([started, self._stop], return_when=asyncio.FIRST_COMPLETED)
                    if started.done():
                        started.result()
                        logger.info("sessions are kept in %s", config.storage.place)
                        on_ready(url)
                    await self._stop
                finally:
                    await engine.stop(self._hurry)
        if count := engine.router.unsaved_at_stop:
            cause = engine.router.store_error or (
                "they were still busy, too large for the store, or had yet to be sent again after a crash"
            )
            raise Unavailable(
                f"the server stopped without saving the latest frames of {count} session{'s' * (count > 1)}: "
                f"{cause}; a client that resumes sends them again"
            )


@contextlib.contextmanager
def _tracing(config: Config) -> Iterator[Callable[[TimedFrame], None] | None]:
    if not config.otlp_endpoint:
        yield None
        return
    if not 0 <= config.trace_ratio <= 1:
        raise SetupError(f"--trace-ratio is a share from 0 to 1, not {config.trace_ratio}")
    if not re.fullmatch(r"https?://[\w.:@%\[\]-]+(/\S*)?", config.otlp_endpoint):
        raise SetupError(
            "--otlp-endpoint takes a receiver's URL for OTLP over HTTP, as http://localhost:4318"
        )
    with needs_extra("otel"):
        from streamproc._gateway.tracing import Tracing
    url = urlsplit(config.otlp_endpoint)
    with contextlib.closing(
        Tracing(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())
    ) as tracing:
        yield tracing.observe


def _listen_for_grpc(config: Config) -> contextlib.AbstractContextManager[socket.socket | None]:
    if config.grpc_port is None:
        return contextlib.nullcontext()
    # This is checked before any worker is started.
    with needs_extra("grpc"):
        for module in ("jh2", "google.protobuf", "grpc", "tritonclient.grpc"):
            importlib.import_module(module)
    return _listen(config.host, config.grpc_port, config.access)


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


def serve(config: Config) -> None:
    """Tune this process for serving, and serve until a signal."""
    keep_large_buffers()
    take_turns()
    # Logged frames count as new objects, though they are freed without the collector.
    gc.set_threshold(20_000)
    allow_many_sockets()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve_until_signal(config))


async def _serve_until_signal(config: Config) -> None:
    loop, run = asyncio.get_running_loop(), ServerRun(config)

    def stop() -> None:
        if not run.stopping:
            logger.info("stopping: finishing the frames that were accepted (signal again to skip that)")
        run.stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    if config.certificate is not None:
        loop.add_signal_handler(signal.SIGHUP, config.certificate.reload)
    names = ", ".join(service.name for service in config.services)

    def announce(url: str) -> None:
        print(
            f"serving {names} at {url}" + (f", and gRPC on {run.grpc_url}" if run.grpc_url else ""),
            flush=True,
        )

    await run.serve(announce)
