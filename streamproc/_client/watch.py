"""A viewer as its user sees it, in the async form. The sync form wraps this."""

from typing import Any, Self

from streamproc._client.handle import StreamHandle
from streamproc._client.reply import Outcome
from streamproc._client.viewer import ViewerCore
from streamproc._protocol import codec


class WatchProperties:
    """The properties that `AsyncWatch` and `Watch` both have."""

    id: str
    _core: ViewerCore

    @property
    def uid(self) -> str | None:
        return self._core.opened.uid if self._core.opened else None

    @property
    def options(self) -> dict[str, Any]:
        """The options that the stream was opened with."""
        return (self._core.opened and codec.decode(self._core.opened.data)) or {}

    @property
    def skipped(self) -> int:
        """How many outcomes have been missed so far."""
        return self._core.skipped

    @property
    def final(self) -> Any:
        """What the handler's `close` returned, once the stream has closed."""
        return self._core.final


class AsyncWatch(StreamHandle[ViewerCore], WatchProperties):
    """The outcomes of somebody else's stream, from now until it closes. Made by a client's `watch`."""

    _closed = False

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outcome:
        core = self._core
        await self._open()
        while True:
            await self._waiting.until(lambda: core.unread or core.done)
            done = core.done
            if not self._closed and (outcome := core.take()) is not None:
                return outcome
            if done and core.error is not None and not self._closed:
                raise self._report(core.error)
            if done or self._closed:
                raise StopAsyncIteration

    async def close(self) -> None:
        """Stop watching. The stream goes on."""
        self._closed = True
        self._abort()
