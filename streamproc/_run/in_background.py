"""`serve`: a real server with worker processes, started from a program's own code."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from streamproc._children import ADMIN_KEYS, API_KEYS
from streamproc._engine.devices import parse_devices
from streamproc._engine.fleet import Service
from streamproc._engine.machine import cores
from streamproc._gateway import access
from streamproc._gateway.tls import Certificate
from streamproc._links import process
from streamproc._protocol import link
from streamproc._router.limits import Limits
from streamproc._run.server import DEFAULT_TRACE_RATIO, Config, ServerRun
from streamproc._run.stores import choose_storage
from streamproc._runtime import new_event_loop
from streamproc._worker.arguments import unknown
from streamproc._worker.loading import split_target, target_of
from streamproc.errors import SetupError
from streamproc.handler import Handler

_PathLike = str | os.PathLike[str]


class Server:
    """Made by `serve`. It runs on a thread of its own, until `close` or the end of its `with` block."""

    #: For `connect`: `ws://127.0.0.1:8765`, or the port that was picked.
    url: str
    #: For Triton's gRPC client: `127.0.0.1:8001`, if a `grpc_port` was given.
    grpc_url: str | None

    def __init__(self, config: Config) -> None:
        self._config = config
        self._failure: Exception | None = None
        self._begun = threading.Event()
        self._ready: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._main, name="streamproc-server", daemon=True)
        self._thread.start()
        try:
            self.url = self._ready.result()
            self.grpc_url = self._run.grpc_url
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop as on SIGTERM: answer the frames that were accepted, save, and end the workers.

        Raises `Unavailable` if a session could not be saved.
        """
        self._begun.wait()
        # A loop that has ended has nothing left to stop.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._run.stop)
        self._thread.join()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        self._loop, self._run = asyncio.get_running_loop(), ServerRun(self._config)
        self._begun.set()
        try:
            await self._run.serve(self._ready.set_result)
        except Exception as error:
            if self._ready.done():
                self._failure = error
            else:
                self._ready.set_exception(error)


def serve(
    handlers: Mapping[str, type[Handler] | str],
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
    grpc_port: int | None = None,
    otlp_endpoint: str | None = None,
    trace_ratio: float = DEFAULT_TRACE_RATIO,
    workers: int | Literal["auto"] | None = "auto",
    device: str = "auto",
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    state_dir: _PathLike | None = None,
    state_db: str | None = None,
    state_secret: str | None = None,
    no_state: bool = False,
    api_keys: Sequence[str] | None = None,
    admin_keys: Sequence[str] | None = None,
    max_streams_per_key: int = access.DEFAULT_STREAMS_PER_KEY,
    allow_origin: Sequence[str] = (),
    allow_host: Sequence[str] = (),
    allow_no_keys: bool = False,
    cert: _PathLike | None = None,
    key: _PathLike | None = None,
    debug: bool = False,
    **limits: Any,
) -> Server:
    """Start a server, and return it once every worker is ready. The arguments are `streamproc serve`'s flags.

    A handler is a class, or what the command takes: `tracking`, `package.module:Class` or `file.py:Class`.
    `settings` are by handler name. Keys and `state_secret`, if not given, come from the environment.
    """
    if getattr(sys.modules["__main__"].__spec__, "name", "") == "streamproc._links.child":
        raise SetupError(
            "a worker imports its handler's file, and this one calls serve() when imported: "
            'put the call under `if __name__ == "__main__":`'
        )
    if key and not cert:
        raise SetupError("key is the private key of cert; API keys are given as api_keys")
    known = [limit.name for limit in dataclasses.fields(Limits)]
    if strange := next((name for name in limits if name not in known), None):
        raise SetupError(unknown("limit", strange, known))
    devices = parse_devices(device)
    rules = access.Access(
        access.read_keys(API_KEYS) if api_keys is None else _texts("api_keys", api_keys),
        access.read_keys(ADMIN_KEYS) if admin_keys is None else _texts("admin_keys", admin_keys),
        max_streams_per_key=max_streams_per_key,
        origins=_texts("allow_origin", allow_origin),
        hosts=_texts("allow_host", allow_host),
        allow_no_keys=allow_no_keys,
    )
    config = Config(
        services=_services(handlers, None if workers == "auto" else workers, settings or {}),
        placement=process.placement(devices, cores()),
        host=host,
        port=port,
        storage=choose_storage(port, state_dir, state_db, no_state, state_secret),
        debug=debug,
        limits=Limits(**limits),
        access=rules,
        certificate=Certificate(Path(cert), Path(key) if key else None) if cert else None,
        grpc_port=grpc_port,
        otlp_endpoint=otlp_endpoint,
        trace_ratio=trace_ratio,
    )
    return Server(config)


def _texts(name: str, values: Sequence[str]) -> Sequence[str]:
    # A lone string would be read as its letters, each of them a key.
    if isinstance(values, str) or not all(isinstance(value, str) and value for value in values):
        raise SetupError(f"{name} is a list of strings, none of them empty")
    return values


def _services(
    handlers: Mapping[str, type[Handler] | str],
    workers: int | None,
    settings: Mapping[str, Mapping[str, Any]],
) -> list[Service]:
    if not isinstance(handlers, Mapping) or not handlers:
        raise SetupError('serve() takes the handlers by name, as in {"tracking": "tracking", "mine": Mine}')
    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise SetupError(f"workers must be 1 or more, or 'auto', not {workers!r}")
    for name, values in settings.items():
        if name not in handlers:
            raise SetupError(f"settings are by handler name: {unknown('handler', name, handlers)}")
        try:
            link.encode(dict(values))
        except TypeError as error:
            raise SetupError(
                f"the settings of {name!r} go to other processes as plain data: {error}"
            ) from None
    targets = [
        split_target(f"{name}={handler if isinstance(handler, str) else target_of(handler)}")
        for name, handler in handlers.items()
    ]
    return [Service(name, target, workers, dict(settings.get(name, {}))) for name, target in targets]
