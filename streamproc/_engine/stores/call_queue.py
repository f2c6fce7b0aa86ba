"""A thread that makes a store's blocking calls, and answers on the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from streamproc._engine.stores.backend import StoreError

logger = logging.getLogger("streamproc")

B = TypeVar("B")
T = TypeVar("T")


class ThreadCallQueue(Generic[B]):
    def __init__(self, backend: B) -> None:
        self._backend, self._loop = backend, asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[tuple[Callable[[B], Any], Callable[[Any], None]] | None]
        self._jobs = queue.SimpleQueue()
        # A daemon, so that a database that hangs cannot keep the server from exiting.
        threading.Thread(target=self._work, name="store", daemon=True).start()

    def run(self, job: Callable[[B], T], then: Callable[[T | StoreError], None]) -> None:
        self._jobs.put((job, then))

    async def finish(self, job: Callable[[B], object], seconds: float | None = None) -> None:
        """Run one last job, waiting at most this long for it."""
        done = asyncio.Event()
        self.run(job, lambda _: done.set())
        self._jobs.put(None)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), seconds)

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            self._do(*item)
            del item  # it holds snapshots

    def _do(self, job: Callable[[B], Any], then: Callable[[Any], None]) -> None:
        try:
            answer = job(self._backend)
        except StoreError as error:
            answer = error
        except Exception as error:
            logger.exception("a call of the store failed")
            answer = StoreError("other", f"a call of the server's store raised {type(error).__name__}")
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(then, answer)
