"""The async client: makes sessions and viewers, and asks the server about itself."""

import asyncio
import uuid
import weakref
from collections.abc import Generator, Mapping, Sequence
from ssl import SSLContext
from typing import Any, Literal, Self

from streamproc import errors
from streamproc._client import operations
from streamproc._client.connector import Connectors
from streamproc._client.core import SessionCore, encode
from streamproc._client.endpoint import Endpoint, Target
from streamproc._client.failover import Endpoints, Failover
from streamproc._client.remote import remotes
from streamproc._client.session import AsyncSession
from streamproc._client.viewer import ViewerCore
from streamproc._client.waiting import TaskWaiting
from streamproc._client.watch import AsyncWatch

DEFAULT_URL = "ws://127.0.0.1:8765"

Mode = Literal["lossless", "live"]
OnLost = Literal["raise", "reopen"]


class AsyncClient:
    """Made by `connect_async` or `local_async`."""

    def __init__(self, *endpoints: Endpoint, reconnect_for: float) -> None:
        self._endpoints = Endpoints(endpoints)
        self._reconnect_for = reconnect_for
        self._connectors: Connectors | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        self._connectors_on(asyncio.get_running_loop())
        for endpoint in self._endpoints.all:
            await endpoint.start()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._close(abort=kind is not None)

    def session(
        self,
        handler: str,
        stream_id: str | None = None,
        *,
        mode: Mode = "lossless",
        options: Mapping[str, Any] | None = None,
        on_lost: OnLost = "raise",
        adopt: bool = False,
    ) -> AsyncSession:
        """A stream, opened by `async with` or `await`. Without an ID it gets a random one.

        With `adopt` it carries on with the state that an earlier client left under that ID, if any.
        """
        waiting = TaskWaiting(asyncio.get_running_loop())
        return self._session(waiting, handler, stream_id, mode, options, on_lost, adopt)

    def watch(self, handler: str, stream_id: str, *, frames: bool = False) -> AsyncWatch:
        """The outcomes of a stream that somebody else sends. With `frames`, each has its frame."""
        return self._watch(TaskWaiting(asyncio.get_running_loop()), handler, stream_id, frames)

    async def call(
        self,
        handler: str,
        frame: Any,
        *,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The result of a session of one frame."""
        return await self.session(handler, options=options)._call(frame, timeout)

    async def streams(
        self, handler: str | None = None, search: str | None = None, *, errors: bool = False
    ) -> list[dict[str, Any]]:
        """The streams that this key may see, or those of them with `search` in their ID.

        With `errors`, only those that have had one, and also those that one has lately ended.
        """
        return await operations.all_streams(self._endpoints, handler or "", _encodable(search or ""), errors)

    async def status(self) -> dict[str, Any]:
        """The server's `/v1/status`; of several, the first that answers."""
        return await operations.first_status(self._endpoints)

    async def drain(self, worker: str, *, stop_first: bool = False) -> dict[str, Any]:
        """Replace a worker with one that runs the current code, and return the status after.

        The new one starts first, and the old one stays if it cannot. `stop_first` is for a device that
        cannot hold both.
        """
        return await operations.drain(self._only_endpoint(), worker, stop_first)

    async def roll(self, handler: str, *, stop_first: bool = False) -> dict[str, Any]:
        """Drain each of a handler's workers in turn, stopping at the first that fails."""
        return await operations.roll(self._only_endpoint(), handler, stop_first)

    async def scale(self, handler: str, workers: int) -> dict[str, Any]:
        """Give a handler this many workers, and even the load out. Returns the status after."""
        return await operations.scale(self._only_endpoint(), handler, workers)

    async def close(self) -> None:
        """Finish the sessions that are still open."""
        await self._close(abort=False)

    def _only_endpoint(self) -> Endpoint:
        if len(self._endpoints.all) > 1:
            raise errors.SetupError("each gateway has workers of its own, so give the URL of one")
        return self._endpoints.all[0]

    def _connectors_on(self, loop: asyncio.AbstractEventLoop) -> Connectors:
        """Each loop gets its own, since a client may outlive one, as between calls of `asyncio.run`."""
        if self._connectors is None or self._connectors.loop is not loop:
            self._connectors = Connectors(self._endpoints, self._reconnect_for, loop)
            weakref.finalize(self, self._connectors.close_soon).atexit = False
        return self._connectors

    def _session(
        self,
        waiting: TaskWaiting,
        handler: str,
        stream_id: str | None,
        mode: Mode,
        options: Mapping[str, Any] | None,
        on_lost: OnLost,
        adopt: bool,
    ) -> AsyncSession:
        if mode not in ("lossless", "live"):
            raise errors.BadOptions(f"mode is 'lossless' or 'live', not {mode!r}")
        if on_lost not in ("raise", "reopen"):
            raise errors.BadOptions(f"on_lost is 'raise' or 'reopen', not {on_lost!r}")
        if adopt and stream_id is None:
            raise errors.BadOptions("adopt needs the ID of the stream to carry on")
        target = self._target(handler, uuid.uuid4().hex if stream_id is None else stream_id)
        failover = Failover(self._endpoints, target, by_hash=adopt)
        encoded = encode(dict(options or {}), errors.BadOptions)
        core = SessionCore(encoded, mode == "live", on_lost == "reopen", bool(adopt), failover.asks_again)
        return AsyncSession(self, self._connectors_on(waiting.loop), core, waiting, failover)

    def _watch(self, waiting: TaskWaiting, handler: str, stream_id: str, frames: bool) -> AsyncWatch:
        target = self._target(handler, stream_id, watch=True, frames=frames)
        failover = Failover(self._endpoints, target, by_hash=True)
        core = ViewerCore(failover.asks_again)
        return AsyncWatch(self, self._connectors_on(waiting.loop), core, waiting, failover)

    def _target(self, handler: str, stream_id: str, watch: bool = False, frames: bool = False) -> Target:
        if self._closed:
            raise errors.Error("the client is closed")
        return Target(_encodable(handler), _encodable(stream_id), watch, frames)

    async def _close(self, abort: bool) -> None:
        self._closed = True
        await asyncio.shield(self._connectors_on(asyncio.get_running_loop()).close(abort))


def _encodable(text: object) -> str:
    """Escape the characters that UTF-8 cannot encode, such as a file name may have."""
    return str(text).encode(errors="backslashreplace").decode()


def connect_async(
    url: str | Sequence[str] = DEFAULT_URL,
    *,
    api_key: str | None = None,
    reconnect_for: float = 60,
    ssl: SSLContext | None = None,
) -> AsyncClient:
    """`connect`, for asyncio."""
    return AsyncClient(*remotes(url, api_key, ssl), reconnect_for=reconnect_for)
