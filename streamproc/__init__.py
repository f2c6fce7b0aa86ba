"""A model server for streams that have memory.

Public: the names below, `streamproc.media`, `streamproc.tensors` and `streamproc.testing`.
"""

from streamproc import media
from streamproc._client.client import AsyncClient, connect_async
from streamproc._client.core import Partial
from streamproc._client.embedded import local
from streamproc._client.feed import Outcome
from streamproc._client.session import AsyncFuture, AsyncSession
from streamproc._client.sync import Client, Future, Session, connect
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
    WorkerCrashed,
)
from streamproc.handler import Handler, Stream, batched

__all__ = [
    "AsyncClient",
    "AsyncFuture",
    "AsyncSession",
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
    "WorkerCrashed",
    "batched",
    "connect",
    "connect_async",
    "local",
    "media",
]
