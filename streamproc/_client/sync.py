"""The sync API. It runs the async API's coroutines on the caller's thread, and the I/O on another."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from ssl import SSLContext
from typing import Any, Self, TypeVar

from streamproc._client.client import DEFAULT_URL, AsyncClient, Mode, OnLost, connect_async
from streamproc._client.connector import Connectors
from streamproc._client.reply import Outcome, Partial
from streamproc._client.session import AsyncFuture, AsyncSession, SessionProperties
from streamproc._client.waiting import ThreadWaiting, run, run_each
from streamproc._client.watch import AsyncWatch, WatchProperties
from streamproc._runtime import new_event_loop
from streamproc.errors import Error

T = TypeVar("T")


class Future:
    """One frame's answer to come."""

    __slots__ = ("_future",)

    def __init__(self, future: AsyncFuture) -> None:
        self._future = future

    @property
    def seq(self) -> int | None:
        """None once a live session has dropped the frame without sending it."""
        return self._future.seq

    def done(self) -> bool:
        return self._future.done()

    def cancel(self) -> None:
        """Ask the server to give the frame up. The outcome says whether it did."""
        self._future.cancel()

    def stop(self) -> None:
        """Ask the handler to finish the frame now. Unlike a cancel, it keeps what was done so far."""
        self._future.stop()

    def result(self, timeout: float | None = None) -> Any:
        """Raise the frame's error, or TimeoutError, which ends only this wait and not the frame."""
        return run(self._future.result(timeout))

    def partials(self) -> Iterator[Partial]:
        """The frame's partial outputs, until it has its outcome."""
        return run_each(self._future.partials())


class Session(SessionProperties):
    """One stream. Made by a client's `session`; any thread may use it."""

    def __init__(self, session: AsyncSession) -> None:
        self._session, self._core, self.id = session, session._core, session.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        run(self._session.__aexit__(kind))

    def submit(
        self, frame: Any, *, timeout: float | None = None, keep: bool = False, traceparent: str | None = None
    ) -> Future:
        """Send one frame, waiting first for room in the window unless the session is live.

        The server gives it up `timeout` seconds after it arrives. With `keep`, live mode never drops it.
        A server that sends traces puts the frame's spans under `traceparent`.
        """
        return Future(run(self._session.submit(frame, timeout=timeout, keep=keep, traceparent=traceparent)))

    def send(
        self, frame: Any, *, timeout: float | None = None, keep: bool = False, traceparent: str | None = None
    ) -> None:
        """Like `submit`, for an answer that is read from `results`."""
        run(self._session.send(frame, timeout=timeout, keep=keep, traceparent=traceparent))

    def results(self) -> Iterator[Any]:
        """The results of what was given to `send`, in order, then the final result unless it is None."""
        return run_each(self._session.results())

    def map(self, frames: Iterable[Any], *, timeout: float | None = None) -> Iterator[Any]:
        """Each frame's result, in order. Raises a frame's error, and skips drops."""
        return run_each(self._session.map(frames, timeout=timeout))

    def outcomes(self, frames: Iterable[Any], *, timeout: float | None = None) -> Iterator[Outcome]:
        """Each frame with its answer, in order. Raises only when the source or the whole session fails."""
        return run_each(self._session.outcomes(frames, timeout=timeout))

    def end(self) -> None:
        """Say that no more frames will come, without waiting."""
        run(self._session.end())

    def close(self) -> Any:
        """Finish the frames that were sent, and return the final result."""
        return run(self._session.close())

    def detach(self, timeout: float | None = None) -> None:
        """Finish the frames that were sent, and leave the stream on the server for a client to adopt.

        It returns once the server has saved the state. Frames that are unanswered after `timeout` seconds
        fail here, and may still be applied there; `TimeoutError` says that answered ones are not saved yet.
        """
        run(self._session.detach(timeout))


class Watch(WatchProperties):
    """The outcomes of somebody else's stream, from now until it closes. Made by a client's `watch`."""

    def __init__(self, watch: AsyncWatch) -> None:
        self._watch, self._core, self.id = watch, watch._core, watch.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Outcome:
        try:
            return run(self._watch.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        """Stop watching, from any thread. The stream goes on."""
        run(self._watch.close())


class _Background:
    """An async client with a loop on a thread, which ends when the client is closed or dropped."""

    def __init__(self, client: AsyncClient) -> None:
        self.client, self.pid = client, os.getpid()
        self._loop = new_event_loop()
        self.thread = threading.Thread(
            target=_run_loop, args=(client._connectors_on(self._loop),), name="streamproc-io", daemon=True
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
        self.waiting().soon(lambda: client._connectors_on(self._loop).close(abort))
        self.thread.join()


def _run_loop(connectors: Connectors) -> None:
    with asyncio.Runner(loop_factory=lambda: connectors.loop) as runner:
        runner.run(connectors.closed.wait())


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

    def streams(
        self, handler: str | None = None, search: str | None = None, *, errors: bool = False
    ) -> list[dict[str, Any]]:
        """The streams that this key may see, or those of them with `search` in their ID.

        With `errors`, only those that have had one, and also those that one has lately ended.
        """
        return self._ask(lambda client: client.streams(handler, search, errors=errors))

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
