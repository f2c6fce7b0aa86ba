"""The threads of one pool. They are started as needed, and each takes its own work from the queue."""

import threading
import time
from collections.abc import Callable

from streamproc._worker import gradients
from streamproc._worker.activity_table import ActivityRow, ActivityTable
from streamproc._worker.fairness import CROWDED_SECONDS
from streamproc._worker.work_queue import Work, WorkQueue


class ThreadPool:
    """An `Executor`. `on_fatal` is called, on a pool's thread, with an exception that must end the worker."""

    def __init__(
        self,
        activity_table: ActivityTable,
        after_failure: Callable[[], None],
        on_fatal: Callable[[BaseException], None],
        name: str,
        queue: WorkQueue,
        with_gradients: bool = False,
    ) -> None:
        self._activity_table, self._after_failure, self._on_fatal, self._name = (
            activity_table,
            after_failure,
            on_fatal,
            name,
        )
        self._queue, self._with_gradients = queue, with_gradients
        self._lock = threading.Lock()
        #: The lock that each idle thread sleeps on. The newest is woken first, as its caches are warm.
        self._idle: list[threading.Lock] = []
        #: Whether an idle thread will check the queue again soon, in case running work has become slow.
        self._has_poller = False
        self._threads = 0
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._queue.running)

    def submit(self, work: Work) -> None:
        with self._lock:
            self._queue.add(work, time.monotonic())
            self._wake_if_needed()

    def admit(self, admits: Callable[[Work], bool] | None) -> None:
        with self._lock:
            self._queue.admits = admits
            if self._queue.waiting:
                self._wake_one()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()

    def _wake_if_needed(self) -> None:
        queue = self._queue
        if queue.waiting and not (self._has_poller and len(queue.running) >= queue.size):
            self._wake_one()

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.pop().release()
        elif self._threads <= len(self._queue.running) < self._queue.most:
            self._threads += 1
            name = f"{self._name}-{self._threads}"
            threading.Thread(
                target=self._serve, args=(self._activity_table.new_row(),), name=name, daemon=True
            ).start()

    def _serve(self, row: ActivityRow) -> None:
        row.own()
        wakeup = threading.Lock()
        wakeup.acquire()
        try:
            with gradients.mode(self._with_gradients):
                while self._run_next(row, wakeup):
                    pass
        except BaseException as error:
            self._on_fatal(error)

    def _run_next(self, row: ActivityRow, wakeup: threading.Lock) -> bool:
        with self._lock:
            while (work := self._queue.take(time.monotonic())) is None:
                if self._closed:
                    return False
                self._sleep(wakeup)
            self._wake_if_needed()
        gradients.apply_pending()
        work.run(row, self._after_failure, lambda: self._finished(work))
        return True

    def _finished(self, work: Work) -> None:
        with self._lock:
            self._queue.finished(work, time.monotonic())

    def _sleep(self, wakeup: threading.Lock) -> None:
        """Wait to be woken, and release the pool's lock meanwhile."""
        if polls := bool(self._queue.waiting) and not self._has_poller:
            self._has_poller = True
        self._idle.append(wakeup)
        self._lock.release()
        woken = wakeup.acquire(timeout=CROWDED_SECONDS if polls else -1)
        self._lock.acquire()
        if polls:
            self._has_poller = False
        if wakeup in self._idle:
            self._idle.remove(wakeup)
        elif not woken:
            wakeup.acquire()  # it was released just after the wait timed out
