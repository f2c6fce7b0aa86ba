"""The sync client: an async one, with its I/O on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from ssl import SSLContext
from typing import Any, Self, TypeVar

from streamproc._client.blocking import Session, Watch
from streamproc._client.client import DEFAULT_URL, AsyncClient, Mode, OnLost, connect_async
from streamproc._client.hub import Hub
from streamproc._client.waiting import ThreadWaiting, run
from streamproc._runtime import new_event_loop
from streamproc.errors import Error

T = TypeVar("T")


class _Background:
    """An async client with a loop on a thread, which ends when the client is closed or dropped."""

    def __init__(self, client: AsyncClient) -> None:
        self.client, self.pid = client, os.getpid()
        self._loop = new_event_loop()
        self.thread = threading.Thread(
            target=_serve, args=(client._hub_on(self._loop),), name="streamproc-io", daemon=True
        )
        self.thread.start()

    def waiting(self) -> ThreadWaiting:
        return ThreadWaiting(self._loop, self.thread)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if not self.thread.is_alive():
            work.close()
            raise Error("the client is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after a Ctrl-C, a roll must not go on unseen

    def close(self, abort: bool) -> None:
        client = self.client
        client._closed = True
        self.waiting().soon(lambda: client._hub_on(self._loop).close(abort))
        self.thread.join()


def _serve(hub: Hub) -> None:
    with asyncio.Runner(loop_factory=lambda: hub.loop) as runner:
        runner.run(hub.closed.wait())


class Client:
    """Made by `connect` or `local`; any thread may use it."""

    def __init__(self, client: AsyncClient, after_fork: Callable[[], AsyncClient]) -> None:
        self._started, self._after_fork = _Background(client), after_fork

    @property
    def _background(self) -> _Background:
        """A thread does not survive a fork, so a child process gets a client of its own."""
        if self._started.pid != os.getpid() and not self._started.client._closed:
            self._started = _Background(self._after_fork())
        return self._started

    def _ask(self, question: Callable[[AsyncClient], Coroutine[Any, Any, T]]) -> T:
        background = self._background
        return background.run(question(background.client))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(abort=kind is not None)

    def session(
        self,
        handler: str,
        stream_id: str | None = None,
        *,
        mode: Mode = "lossless",
        options: Mapping[str, Any] | None = None,
        on_lost: OnLost = "raise",
        adopt: bool = False,
    ) -> Session:
        """Open a stream. Without an ID it gets a random one.

        With `adopt` it carries on with the state that an earlier client left under that ID, if any.
        """
        background = self._background
        client, waiting = background.client, background.waiting()
        session = client._session(waiting, handler, stream_id, mode, options, on_lost, adopt)
        return Session(run(session.__aenter__()))

    def watch(self, handler: str, stream_id: str, *, frames: bool = False) -> Watch:
        """The outcomes of a stream that somebody else sends. With `frames`, each result has its frame."""
        background = self._background
        watch = background.client._watch(background.waiting(), handler, stream_id, frames)
        return Watch(run(watch.__aenter__()))

    def call(
        self,
        handler: str,
        frame: Any,
        *,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The result of a session of one frame."""
        return run(self.session(handler, options=options)._session._call(frame, timeout))

    def streams(self, handler: str | None = None, search: str | None = None) -> list[dict[str, Any]]:
        """The streams that this key may see, or those of them with `search` in their ID."""
        return self._ask(lambda client: client.streams(handler, search))

    def status(self) -> dict[str, Any]:
        """The server's `/v1/status`; of several, the first that answers."""
        return self._ask(AsyncClient.status)

    def drain(self, worker: str, *, stop_first: bool = False) -> dict[str, Any]:
        """Replace a worker with one that runs the current code, and return the status after.

        The new one starts first, and the old one stays if it cannot. `stop_first` is for a device that
        cannot hold both.
        """
        return self._ask(lambda client: client.drain(worker, stop_first=stop_first))

    def roll(self, handler: str, *, stop_first: bool = False) -> dict[str, Any]:
        """Drain each of a handler's workers in turn, stopping at the first that fails."""
        return self._ask(lambda client: client.roll(handler, stop_first=stop_first))

    def scale(self, handler: str, workers: int) -> dict[str, Any]:
        """Give a handler this many workers, and even the load out. Returns the status after."""
        return self._ask(lambda client: client.scale(handler, workers))

    def close(self) -> None:
        """Finish the sessions that are still open."""
        self._close(abort=False)

    def _close(self, abort: bool) -> None:
        if self._started.pid == os.getpid():
            self._started.close(abort)


def connect(
    url: str | Sequence[str] = DEFAULT_URL,
    *,
    api_key: str | None = None,
    reconnect_for: float = 60,
    ssl: SSLContext | None = None,
) -> Client:
    """A client of the server at `url`. A cut session tries to resume for `reconnect_for` seconds.

    Given several URLs, it spreads its streams over them, and moves on from a gateway that fails.
    """

    def make() -> AsyncClient:
        return connect_async(url, api_key=api_key, reconnect_for=reconnect_for, ssl=ssl)

    return Client(make(), make)
