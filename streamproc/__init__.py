"""A model server for streams that have memory.

Public: the names below, and the modules `commands`, `errors`, `media`, `protocols`, `tensors` and `testing`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from streamproc import media
from streamproc._chain import chain
from streamproc._client.client import AsyncClient, connect_async
from streamproc._client.reply import Outcome, Partial
from streamproc._client.session import AsyncFuture, AsyncSession
from streamproc._client.sync import Client, Future, Session, Watch, connect
from streamproc._client.watch import AsyncWatch
from streamproc.errors import (
    BadFrame,
    BadMessage,
    BadOptions,
    Cancelled,
    DeadlineExceeded,
    Dropped,
    Error,
    HandlerError,
    Idle,
    OutOfOrder,
    Overloaded,
    SessionLost,
    SetupError,
    ShuttingDown,
    StreamBusy,
    Superseded,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnknownHandler,
    UnknownStream,
    WorkerCrashed,
)
from streamproc.handler import Handler, Stream, batched

if TYPE_CHECKING:
    from streamproc._run.in_background import Server, serve
    from streamproc._run.local import local, local_async

#: These bring the engine with them, which a client of a remote server never needs.
_ON_DEMAND = {"local": "local", "local_async": "local", "serve": "in_background", "Server": "in_background"}

__all__ = [
    "AsyncClient",
    "AsyncFuture",
    "AsyncSession",
    "AsyncWatch",
    "BadFrame",
    "BadMessage",
    "BadOptions",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "Dropped",
    "Error",
    "Future",
    "Handler",
    "HandlerError",
    "Idle",
    "OutOfOrder",
    "Outcome",
    "Overloaded",
    "Partial",
    "Server",
    "Session",
    "SessionLost",
    "SetupError",
    "ShuttingDown",
    "Stream",
    "StreamBusy",
    "Superseded",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "UnknownHandler",
    "UnknownStream",
    "Watch",
    "WorkerCrashed",
    "batched",
    "chain",
    "connect",
    "connect_async",
    "local",
    "local_async",
    "media",
    "serve",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_DEMAND})


if not TYPE_CHECKING:  # or a checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'streamproc' has no attribute {name!r}")
        return getattr(importlib.import_module(f"streamproc._run.{_ON_DEMAND[name]}"), name)
