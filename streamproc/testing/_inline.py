"""A real worker with no threads, so that nothing is left to chance and a debugger can reach all of it."""

import sys
import time
from collections.abc import Callable
from typing import Any

from streamproc._protocol import link
from streamproc._worker import gradients
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.context import WorkerContext
from streamproc._worker.work_queue import Work, WorkQueue
from streamproc._worker.worker import Worker
from streamproc.handler import Handler, Stream


class _InlinePool:
    """A pool that runs its work at once."""

    busy = False

    def __init__(self, name: str, queue: WorkQueue) -> None:
        self._row = ActivityTable().new_row()

    def submit(self, work: Work) -> None:
        work.run(self._row, lambda: None, lambda: None)

    def admit(self, admits: Callable[[Work], bool] | None) -> None:
        pass


class InlineWorker:
    def __init__(self, handler: Handler, spec: link.Spec) -> None:
        #: The handler's latest exception.
        self.error: BaseException | None = None
        self._events: list[link.Event] = []
        self._skipped_seconds = 0.0
        #: As they were at that exception.
        self._states: dict[Stream, Any] = {}
        self._gradients = gradients.wanted_by(handler)
        row = ActivityTable().new_row()
        context = WorkerContext(handler, spec, self._events.extend, row, _InlinePool, self._note_error)
        self._worker = Worker(
            context, lambda: time.monotonic() + self._skipped_seconds, lambda: None, has_router=False
        )

    def _note_error(self) -> None:
        self.error = sys.exception()
        self._states = {task.stream: task.stream.state for task in self._worker.tasks.values()}

    def prepare_post_mortem(self) -> None:
        """Give the streams that have been rolled back the states that they had at `error`, for a debugger."""
        running = {task.stream for task in self._worker.tasks.values()}
        for stream in self._states.keys() - running:
            stream.state = self._states[stream]

    def run(self, *commands: link.Command) -> list[link.Event]:
        """Carry the commands out, and return all that came of them. No batch is waited for."""
        worker = self._worker
        with gradients.mode(self._gradients):
            worker.receive([*commands])
            while (seconds := worker.seconds_until_due()) is not None:
                self._skipped_seconds += seconds
                if worker.advance() and (batch := worker.next_batch()):
                    worker.run(batch)
                    worker.finish(batch)
        events = self._events.copy()
        self._events.clear()
        # There is no store to wait for.
        waiting = [
            link.Proceed(each.key) for each in events if type(each) is link.SnapshotTaken and each.waits
        ]
        return events + self.run(*waiting) if waiting else events
