"""What sessions and viewers have in common on the user's side."""

import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, Self, TypeVar

from streamproc import errors
from streamproc._client.connector import Connector, Connectors, Core
from streamproc._client.failover import Failover
from streamproc._client.waiting import TaskWaiting

C = TypeVar("C", bound=Core)


class StreamHandle(Generic[C]):
    """The base of `AsyncSession` and `AsyncWatch`, whose cores only the event loop may change.

    Futures and iterators refer to their handle, and the loop does not. So the handle is garbage collected
    when the user has dropped them all, and that ends the stream.
    """

    def __init__(
        self, client: object, connectors: Connectors, core: C, waiting: TaskWaiting, failover: Failover
    ) -> None:
        self.id = failover.target.stream_id
        self._core, self._waiting = core, waiting
        #: Whether the user has been given the error that ended the stream.
        self._reported = False
        #: A client closes when it is garbage collected, so each of its streams keeps it alive.
        self._client = client
        self._connectors, self._connector = connectors, Connector(connectors, core, waiting, failover)
        # A process that exits leaves its sessions on the server, where the next can adopt them.
        weakref.finalize(self, waiting.soon, self._connector.end).atexit = False

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _open(self) -> None:
        """Connect, unless that has begun, and wait until the server has opened the stream."""
        core, connectors, connector = self._core, self._connectors, self._connector
        if not (core.opened or core.done):
            try:
                self._waiting.on_loop(lambda: connectors.add(connector))
                await self._waiting.until(lambda: core.opened or core.done)
            except BaseException:
                self._abort()
                raise
        if core.opened is None and core.error is not None:
            raise self._report(core.error)

    def _change(self, change: Callable[[], None]) -> None:
        """Have the event loop change the core, and wait until it has."""

        def apply() -> None:
            if not self._core.done:
                change()
                self._connector.flush()

        if not self._core.done:
            self._waiting.call(apply)

    def _abort(self) -> None:
        # After a fork, only the parent process may end the stream.
        if not self._waiting.forked:
            self._change(lambda: self._core.abort(errors.Cancelled("the session was aborted")))

    def _report(self, error: errors.Error) -> errors.Error:
        """Return the error for the caller to raise, so that leaving a `with` block will not raise it too."""
        self._reported |= error is self._core.error
        return error.with_traceback(None)
