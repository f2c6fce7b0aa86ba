"""The two ways to wait. A session's logic is written once, as coroutines, over either.

With `ThreadWaiting` no coroutine ever suspends: it blocks its thread, and `run` finishes it in one step.

Only the event loop changes a session. A user's thread reads it, waits, and passes work to the loop in one
atomic step, with no lock. So a KeyboardInterrupt, which can come between any two lines, breaks nothing.
"""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from streamproc import errors

T = TypeVar("T")
Frames = Iterable[Any] | AsyncIterable[Any]
_END = object()


class TaskWaiting:
    """For a session used on the event loop that does its I/O."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._pid = os.getpid()
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise errors.Error(f"the stream was opened in process {self._pid}; after a fork, open another")

    def notify(self) -> None:
        for ready, waiter in self._waiters:
            if ready() and not waiter.done():
                waiter.set_result(None)

    async def until(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        if timeout is not None:
            async with asyncio.timeout(timeout):
                return await self.until(ready)
        while not ready():
            self.check_process()
            entry = (ready, self.loop.create_future())
            self._waiters.append(entry)
            try:
                await entry[1]
            finally:
                self._waiters.remove(entry)

    def on_loop(self, fn: Callable[[], None]) -> None:
        """Have the loop run `fn`, after the functions that it was given before."""
        self.check_process()
        fn()

    def call(self, fn: Callable[[], None]) -> None:
        """Like `on_loop`, but return only once `fn` has run."""
        self.on_loop(fn)

    def soon(self, fn: Callable[[], object]) -> None:
        """Like `on_loop`, but safe on any thread at any time, so that a finalizer may call it."""
        if not self.forked:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(fn)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Run `work` concurrently. Returns a function that cancels it, or for a thread does nothing."""
        return self.loop.create_task(work).cancel

    async def iterate(self, frames: Frames) -> AsyncIterator[Any]:
        if isinstance(frames, AsyncIterable):
            async for frame in frames:
                yield frame
        elif isinstance(frames, Sequence):
            for frame in frames:
                yield frame
        else:
            # A camera or a decoder blocks, and the loop must go on reading.
            iterator = iter(frames)
            while (frame := await asyncio.to_thread(next, iterator, _END)) is not _END:
                yield frame


class ThreadWaiting(TaskWaiting):
    """For a session used from any threads, with its I/O on a loop in the background."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
        super().__init__(loop)
        self._thread = thread
        self._sleepers: dict[queue.SimpleQueue[None], Callable[[], object]] = {}

    def notify(self) -> None:
        for wakeup, ready in self._sleepers.copy().items():
            if ready():
                wakeup.put(None)
                self._sleepers.pop(wakeup, None)

    async def until(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        while not ready():
            self.check_process()
            wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
            try:
                self._sleepers[wakeup] = ready
                # `notify` may have run just before the line above, and so missed this thread.
                if not ready():
                    wakeup.get(timeout=None if timeout is None else max(0, timeout))
            except queue.Empty:
                raise TimeoutError from None
            finally:
                self._sleepers.pop(wakeup, None)

    def on_loop(self, fn: Callable[[], None]) -> None:
        self.check_process()
        try:
            self.loop.call_soon_threadsafe(fn)
        except RuntimeError:
            raise errors.Error("the client is closed") from None

    def call(self, fn: Callable[[], None]) -> None:
        wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.check_process()
        self.soon(fn)
        self.soon(lambda: wakeup.put(None))
        # The loop's own thread must not wait. It gets here if garbage collection ends a `with` block.
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            with contextlib.suppress(queue.Empty):
                return wakeup.get(timeout=1)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        threading.Thread(target=run, args=(work,), name="streamproc-feed", daemon=True).start()
        return lambda: None

    async def iterate(self, frames: Frames) -> AsyncIterator[Any]:
        if not isinstance(frames, Iterable):
            raise TypeError(
                f"a {type(frames).__name__} cannot be iterated here; use connect_async for async sources"
            )
        for frame in frames:
            yield frame


def run(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a coroutine over ThreadWaiting suspended")


def run_each(items: Any) -> Iterator[Any]:
    """Turn an async generator over `ThreadWaiting` into a plain one."""
    try:
        while True:
            try:
                item = run(anext(items))
            except StopAsyncIteration:
                return
            yield item
    finally:
        run(items.aclose())
