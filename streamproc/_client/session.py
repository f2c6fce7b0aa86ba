"""A session as its user sees it, in the async form. The sync form wraps this."""

import contextlib
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from typing import Any

from streamproc import errors
from streamproc._client.connector import Connectors
from streamproc._client.core import SessionCore, encode
from streamproc._client.failover import Failover
from streamproc._client.handle import StreamHandle
from streamproc._client.reply import UNNUMBERED, Outcome, Partial, Reply, oldest
from streamproc._client.waiting import Frames, TaskWaiting
from streamproc._protocol import codec

#: The most frames given to `send` whose results nobody has taken from `results`.
MAX_UNREAD = 65_536
#: How many windows a live source may run ahead of the loop that reads its outcomes.
_LIVE_WINDOWS = 4
#: How long an exception that leaves the `with` block of an adoptable session waits for it to be saved.
_DETACH_SECONDS = 5.0


class AsyncFuture:
    """One frame's answer to come. Awaiting it gives `result()`."""

    __slots__ = ("_reply", "_session")

    def __init__(self, session: "AsyncSession", reply: Reply) -> None:
        self._session = session
        self._reply = reply

    @property
    def seq(self) -> int | None:
        """None once a live session has dropped the frame without sending it."""
        if self._reply.seq == UNNUMBERED:
            self._session._waiting.call(self._session._give_to_core)
        return self._reply.seq

    def done(self) -> bool:
        return self._reply.done

    def cancel(self) -> None:
        """Ask the server to give the frame up. The outcome says whether it did."""
        self._session._change(lambda: self._session._core.cancel(self._reply))

    def stop(self) -> None:
        """Ask the handler to finish the frame now. Unlike a cancel, it keeps what was done so far."""
        self._session._change(lambda: self._session._core.stop(self._reply))

    async def result(self, timeout: float | None = None) -> Any:
        """Raise the frame's error, or TimeoutError, which ends only this wait and not the frame."""
        reply = self._reply
        if not reply.done:
            await self._session._waiting.until(self.done, timeout)
        if reply.error is not None:
            raise self._session._report(reply.error)
        return reply.value

    def __await__(self) -> Generator[Any, None, Any]:
        return self.result().__await__()

    async def partials(self) -> AsyncIterator[Partial]:
        """The frame's partial outputs, until it has its outcome."""
        reply, waiting = self._reply, self._session._waiting
        while True:
            await waiting.until(lambda: reply.partials or reply.done)
            done = reply.done
            if partial := reply.partials and reply.partials.take():
                yield partial
            elif done:
                return


class SessionProperties:
    """The properties that `AsyncSession` and `Session` both have."""

    id: str
    _core: SessionCore

    @property
    def uid(self) -> str | None:
        """Unique to this session. It changes only when `on_lost="reopen"` starts a new one."""
        return self._core.opened.uid if self._core.opened else None

    @property
    def worker(self) -> str | None:
        """The worker that held the stream when it last connected."""
        return self._core.opened.worker if self._core.opened else None

    @property
    def adopted(self) -> bool:
        """Whether it carries on with the state of an earlier client's session."""
        return self._core.opened is not None and self._core.opened.adopted

    @property
    def missing_from(self) -> int | None:
        """Of an adopted session: the `seq` from which its state may lack frames that were answered.

        None if it lacks none. It is set only if the earlier client and its server both ended without saving.
        """
        return self._core.opened.missing_from if self._core.opened else None

    @property
    def options(self) -> dict[str, Any]:
        """The options in force, which for an adopted session are those that it was first opened with."""
        return codec.decode(self._core.options) or {}

    @property
    def final(self) -> Any:
        """What the handler's `close` returned, once the session has closed."""
        return self._core.final


class AsyncSession(StreamHandle[SessionCore], SessionProperties):
    """One stream. Made by a client's `session`."""

    def __init__(
        self,
        client: object,
        connectors: Connectors,
        core: SessionCore,
        waiting: TaskWaiting,
        failover: Failover,
    ) -> None:
        super().__init__(client, connectors, core, waiting, failover)
        #: Submitted frames that the event loop has yet to give to the core.
        self._submitted: deque[tuple[bytes, float | None, bool, Reply, bool]] = deque()
        #: The replies to `send` that `results` has yet to yield.
        self._unread: deque[Reply] = deque(maxlen=MAX_UNREAD if core.live else None)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            if not self._reported:
                await self.close()
        # The collector raises GeneratorExit on any thread, where nothing may wait.
        elif self._core.adoptable and kind is not GeneratorExit and not self._waiting.forked:
            with contextlib.suppress(errors.Error, TimeoutError):  # the block's own exception says more
                await self.detach(_DETACH_SECONDS)
        else:
            self._abort()

    async def submit(
        self, frame: Any, *, timeout: float | None = None, keep: bool = False, traceparent: str | None = None
    ) -> AsyncFuture:
        """Send one frame, waiting first for room in the window unless the session is live.

        The server gives it up `timeout` seconds after it arrives. With `keep`, live mode never drops it.
        A server that sends traces puts the frame's spans under `traceparent`.
        """
        data, reply = encode(frame, errors.BadFrame), Reply(traceparent=traceparent and _header(traceparent))
        while not self._try_submit(data, timeout, keep, reply):
            await self._wait_for_room(len(data))
        return AsyncFuture(self, reply)

    async def send(
        self, frame: Any, *, timeout: float | None = None, keep: bool = False, traceparent: str | None = None
    ) -> None:
        """Like `submit`, for an answer that is read from `results`."""
        if len(self._unread) >= MAX_UNREAD and not self._core.live:
            raise errors.Overloaded(f"{MAX_UNREAD} results have not been taken from results()")
        data, reply = (
            encode(frame, errors.BadFrame),
            Reply(wants_partials=False, traceparent=traceparent and _header(traceparent)),
        )
        while not self._try_submit(data, timeout, keep, reply, for_results=True):
            await self._wait_for_room(len(data))

    async def results(self) -> AsyncIterator[Any]:
        """The results of the frames given to `send`, in order, and last the final result unless it is None.

        Drops are skipped. A frame's error is raised; calling `results` again continues after it.
        """
        core, unread, waiting = self._core, self._unread, self._waiting

        def ready() -> bool:
            return reply.done if (reply := oldest(unread)) else core.done

        while not core.done or unread:
            await waiting.until(ready)
            if (reply := oldest(unread)) is None or not reply.done:
                continue
            try:
                unread.remove(reply)
            except ValueError:  # another reader took it
                continue
            if reply.error is None:
                yield reply.value
            elif not isinstance(reply.error, errors.Dropped):
                raise self._report(reply.error)
        if core.error is not None:
            raise self._report(core.error)
        if core.final is not None:
            yield core.final

    async def map(self, frames: Frames, *, timeout: float | None = None) -> AsyncIterator[Any]:
        """Each frame's result, in order. Raises a frame's error, and skips drops."""
        async with contextlib.aclosing(_Feed(self, frames, timeout).outcomes()) as outcomes:
            async for outcome in outcomes:
                if outcome.error is not None:
                    raise outcome.error
                if not outcome.dropped:
                    yield outcome.result

    def outcomes(self, frames: Frames, *, timeout: float | None = None) -> AsyncIterator[Outcome]:
        """Each frame with its answer, in order. Raises only when the source or the whole session fails."""
        return _Feed(self, frames, timeout).outcomes()

    async def end(self) -> None:
        """Say that no more frames will come, without waiting."""
        self._change(self._core.end)

    async def _call(self, frame: Any, timeout: float | None) -> Any:
        """Send one frame, close the session, and return the frame's result."""
        async with self:
            await self.send(frame, timeout=timeout)
            await self.end()
            await self._waiting.until(lambda: self._unread)
            return await AsyncFuture(self, self._unread.pop()).result()

    async def close(self) -> Any:
        """Finish the frames that were sent, and return the final result."""
        await self.end()
        try:
            await self._open()
            await self._waiting.until(lambda: self._core.done)
        finally:
            self._abort()  # does nothing unless the wait was interrupted
        if self._core.error is not None:
            raise self._report(self._core.error)
        return self.final

    async def detach(self, timeout: float | None = None) -> None:
        """Finish the frames that were sent, and leave the stream on the server for a client to adopt.

        It returns once the server has saved the state. Frames that are unanswered after `timeout` seconds
        fail here, and may still be applied there; `TimeoutError` says that answered ones are not saved yet.
        """
        core, unsaved = self._core, False
        self._change(core.detach)
        try:
            await self._open()
            await self._waiting.until(lambda: core.done, timeout)
            if core.error is not None and not self._reported:
                raise self._report(core.error)
        except TimeoutError:
            unsaved = core.has_unsaved_answers
        finally:
            self._change(lambda: core.fail(errors.Cancelled("the session was detached")))
            self._reported = True
        await self._waiting.until(lambda: self._connector.finished)
        if unsaved:
            raise TimeoutError(f"the server has not saved the stream {self.id!r} within {timeout:g} s")

    # From the user's thread or task to the core

    def _try_submit(
        self, data: bytes, timeout: float | None, keep: bool, reply: Reply, for_results: bool = False
    ) -> bool:
        """Pass a frame to the event loop. Returns False if the window has no room for it."""
        core = self._core
        if core.error is not None:
            raise self._report(core.error)
        if timeout is not None and not (timeout := float(timeout)) >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
        if not core.has_room(len(data), len(self._submitted)):
            return False
        core.check(len(data))
        self._submitted.append((data, timeout, bool(keep), reply, for_results))
        self._waiting.on_loop(self._give_to_core)
        return True

    def _give_to_core(self) -> None:
        submitted = self._submitted
        while submitted:
            # The frame is popped last, so that another thread always counts it against the window.
            data, timeout, keep, reply, for_results = submitted[0]
            self._core.submit(data, timeout, keep, reply)
            if for_results:  # appended here, so that several threads' replies are in the order of `seq`
                self._unread.append(reply)
            submitted.popleft()
        self._connector.flush()

    async def _wait_for_room(self, size: int) -> None:
        await self._open()
        if self._submitted:  # a KeyboardInterrupt may have kept `_try_submit` from telling the loop
            self._waiting.on_loop(self._give_to_core)
        await self._waiting.until(lambda: self._core.has_room(size, len(self._submitted)))


def _header(traceparent: object) -> str:
    if not (isinstance(traceparent, str) and traceparent.isascii() and len(traceparent) <= 256):
        raise ValueError(f"traceparent must be the text of a W3C header, not {traceparent!r:.100}")
    return traceparent


class _Feed:
    """Sends an iterable through a session, and pairs each frame with its answer.

    The source is read on a task or thread of its own, so that answers still arrive while it blocks.
    """

    def __init__(self, session: AsyncSession, frames: Frames, timeout: float | None) -> None:
        #: None once the reader has left, so that a source that blocks does not keep the session open.
        self._session: AsyncSession | None = session
        self._core, self._waiting = session._core, session._waiting
        self._frames = frames
        self._timeout = timeout
        self._sent: deque[tuple[Any, Reply]] = deque()
        self._source_ended = False
        self._source_error: BaseException | None = None
        #: Keeps the source from submitting one more frame after the reader has left and sent its own.
        self._leaving = threading.RLock()

    async def outcomes(self) -> AsyncGenerator[Outcome, None]:
        session, core, sent, waiting = self._session, self._core, self._sent, self._waiting
        assert session is not None
        await session._open()
        interrupt = waiting.spawn(self._feed())
        try:
            while True:
                await waiting.until(self._ready)
                if not sent or not sent[0][1].done:  # the source or the session has ended
                    break
                frame, reply = sent.popleft()
                waiting.notify()
                if reply.error is not None and reply.error is core.error:
                    raise session._report(reply.error)
                dropped = isinstance(reply.error, errors.Dropped)
                yield Outcome(reply.seq, frame, reply.value, None if dropped else reply.error, dropped)
        finally:
            with self._leaving:
                self._session = None
            waiting.notify()
            interrupt()
        if self._source_error is not None:
            raise self._source_error
        if (sent or not self._source_ended) and core.error is not None:
            raise session._report(core.error)

    def _ready(self) -> object:
        ended = self._source_ended or self._core.error
        return first[1].done if (first := oldest(self._sent)) else ended

    async def _feed(self) -> None:
        core, waiting = self._core, self._waiting
        assert core.opened is not None
        ahead = core.opened.window * (_LIVE_WINDOWS if core.live else 1)
        try:
            async for frame in waiting.iterate(self._frames):
                await self._send(frame)
                await waiting.until(lambda: len(self._sent) < ahead or self._session is None)
                if self._session is None:
                    break
        except BaseException as error:
            self._source_error = error
        self._source_ended = True
        waiting.notify()

    async def _send(self, frame: Any) -> None:
        reply = Reply(wants_partials=False)
        try:
            data = encode(frame, errors.BadFrame)
            while not self._try_to_send(data, reply) and (session := self._session) is not None:
                await session._wait_for_room(len(data))
        except (errors.BadFrame, errors.TooLarge) as error:
            reply.seq = None
            reply.fail(error)
        self._sent.append((frame, reply))
        self._waiting.notify()

    def _try_to_send(self, data: bytes, reply: Reply) -> bool:
        with self._leaving:
            return self._session is None or self._session._try_submit(data, self._timeout, False, reply)
