"""The threads of one pool. They are started as needed, and help themselves from its queue."""

import threading
import time
from collections.abc import Callable

from streamproc._worker.activity_table import ActivityRow, ActivityTable
from streamproc._worker.fairness import CROWDED_SECONDS
from streamproc._worker.work_queue import Work, WorkQueue


class ThreadPool:
    """A `Pool`. `on_fatal` is given whatever must end the worker, on the thread that met it."""

    def __init__(
        self,
        board: ActivityTable,
        after_failure: Callable[[], None],
        on_fatal: Callable[[BaseException], None],
        name: str,
        queue: WorkQueue,
    ) -> None:
        self._board, self._after_failure, self._on_fatal, self._name = board, after_failure, on_fatal, name
        self._queue = queue
        self._lock = threading.Lock()
        #: The bell of each idle thread. The last to fall idle is woken first, as its caches are warm.
        self._idle: list[threading.Lock] = []
        #: Whether an idle thread is due to look again, in case running work has become slow.
        self._watched = False
        self._threads = 0
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._queue.running)

    def submit(self, work: Work) -> None:
        with self._lock:
            self._queue.add(work, time.monotonic())
            self._call_for_help()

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

    def _call_for_help(self) -> None:
        queue = self._queue
        if queue.waiting and not (self._watched and len(queue.running) >= queue.size):
            self._wake_one()

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.pop().release()
        elif self._threads <= len(self._queue.running) < self._queue.most:
            self._threads += 1
            name = f"{self._name}-{self._threads}"
            threading.Thread(
                target=self._serve, args=(self._board.new_row(),), name=name, daemon=True
            ).start()

    def _serve(self, row: ActivityRow) -> None:
        bell = threading.Lock()
        bell.acquire()
        try:
            while self._run_next(row, bell):
                pass
        except BaseException as error:
            self._on_fatal(error)

    def _run_next(self, row: ActivityRow, bell: threading.Lock) -> bool:
        with self._lock:
            while (work := self._queue.take(time.monotonic())) is None:
                if self._closed:
                    return False
                self._sleep(bell)
            self._call_for_help()
        work.run(row, self._after_failure, lambda: self._finished(work))
        return True

    def _finished(self, work: Work) -> None:
        with self._lock:
            self._queue.finished(work, time.monotonic())

    def _sleep(self, bell: threading.Lock) -> None:
        """Gives up the pool's lock meanwhile."""
        if watches := bool(self._queue.waiting) and not self._watched:
            self._watched = True
        self._idle.append(bell)
        self._lock.release()
        rung = bell.acquire(timeout=CROWDED_SECONDS if watches else -1)
        self._lock.acquire()
        if watches:
            self._watched = False
        if bell in self._idle:
            self._idle.remove(bell)
        elif not rung:
            bell.acquire()  # it was rung just after the wait ran out
