"""The two ways to wait. A session's logic is written once, as coroutines, over either.

With `Threads` no coroutine ever suspends: it blocks its thread, and `run` takes it to its end in one step.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Frames = Iterable[Any] | AsyncIterable[Any]
_END = object()


class Tasks:
    """For a session used on the event loop that does its I/O."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        #: Guards the session's core. `notify` is called with it held, `until` without.
        self.lock = threading.RLock()
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []

    def notify(self) -> None:
        for ready, waiter in self._waiters:
            if ready() and not waiter.done():
                waiter.set_result(None)

    async def until(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        if timeout is not None:
            async with asyncio.timeout(timeout):
                return await self.until(ready)
        while not ready():
            entry = (ready, self.loop.create_future())
            self._waiters.append(entry)
            try:
                await entry[1]
            finally:
                self._waiters.remove(entry)

    def on_loop(self, fn: Callable[[], None]) -> None:
        fn()

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Start `work` alongside. Returns what interrupts it, where that is possible."""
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


class Threads(Tasks):
    """For a session used from any threads, with its I/O on a loop in the background."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._sleepers: list[tuple[Callable[[], object], threading.Lock]] = []

    def notify(self) -> None:
        for entry in [entry for entry in self._sleepers if entry[0]()]:
            self._sleepers.remove(entry)
            entry[1].release()

    async def until(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        while True:
            with self.lock:
                if ready():
                    return
                entry = (ready, threading.Lock())
                entry[1].acquire()
                self._sleepers.append(entry)
            if not entry[1].acquire(timeout=-1 if timeout is None else max(0, timeout)):
                with self.lock, contextlib.suppress(ValueError):
                    self._sleepers.remove(entry)
                    raise TimeoutError

    def on_loop(self, fn: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the client has closed
            self.loop.call_soon_threadsafe(fn)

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
    raise AssertionError("a coroutine over Threads suspended")


def run_each(items: Any) -> Iterator[Any]:
    """An async generator over `Threads`, as a plain one."""
    try:
        while True:
            try:
                item = run(anext(items))
            except StopAsyncIteration:
                return
            yield item
    finally:
        run(items.aclose())
