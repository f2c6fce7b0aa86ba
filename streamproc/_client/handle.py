"""The user's hold on a session or a viewer, whose core lives on the event loop."""

import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from streamproc import errors
from streamproc._client.connector import Core
from streamproc._client.failover import Failover
from streamproc._client.hub import Hub
from streamproc._client.waiting import TaskWaiting


class _Core(Core, Protocol):
    error: errors.Error | None

    @property
    def opened(self) -> object: ...


C = TypeVar("C", bound=_Core)


class Handle(Generic[C]):
    """All that the user can hold of a stream refers to this. Once nothing does, the stream is ended."""

    def __init__(self, client: object, hub: Hub, core: C, waiting: TaskWaiting, route: Failover) -> None:
        self.core, self.waiting = core, waiting
        #: Whether the user has been told of the error that ended the stream.
        self.reported = False
        #: Held so that it is not closed for having been dropped.
        self._client = client
        self._hub, self._connector = hub, hub.connector(core, waiting, route)
        # A process that exits leaves its sessions on the server, where the next can adopt them.
        weakref.finalize(self, waiting.soon, self._connector.end).atexit = False

    async def open(self) -> None:
        """Connect, unless that has begun, and wait for the server's greeting."""
        core, hub, connector = self.core, self._hub, self._connector
        if not (core.opened or core.done):
            try:
                self.waiting.on_loop(lambda: hub.connect(connector))
                await self.waiting.until(lambda: core.opened or core.done)
            except BaseException:
                self.abort()
                raise
        if core.opened is None and core.error is not None:
            raise self.reporting(core.error)

    def change(self, change: Callable[[], None]) -> None:
        """Have the event loop change the core."""

        def apply() -> None:
            if not self.core.done:
                change()
                self._connector.flush()

        if not self.core.done:
            self.waiting.call(apply)

    def abort(self) -> None:
        # After a fork, the stream is the parent's to end.
        if not self.waiting.forked:
            self.change(lambda: self.core.abort(errors.Cancelled("the session was aborted")))

    async def wait_until_finished(self) -> None:
        await self.waiting.until(lambda: self._connector.finished)

    def reporting(self, error: errors.Error) -> errors.Error:
        """The error, to be raised. The end of a `with` block does not raise it again."""
        self.reported |= error is self.core.error
        return error.with_traceback(None)
