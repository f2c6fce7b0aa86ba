"""Makes files give way to real-time streams, with a token bucket whose rate the router sets."""

from collections.abc import Callable

from streamproc._worker.task import StreamTask

#: Unused time is saved up for this long, which bounds the burst that follows.
_BURST_SECONDS = 0.1


class FileThrottle:
    """A file is a stream with a backlog that is not real-time. `resume` gives a task back to the worker."""

    def __init__(self, resume: Callable[[StreamTask], None]) -> None:
        self.rate: float | None = None
        self.held: dict[StreamTask, None] = {}
        self._resume = resume
        self._credit = self._updated_at = 0.0
        #: By key, each file's work at its latest turn.
        self._charged: dict[int, float] = {}

    def set_rate(self, rate: float | None, now: float) -> None:
        if self.rate is None:
            self._credit, self._updated_at = 0.0, now
        self.rate = rate
        if rate is None:
            self._charged.clear()
            self._release()

    def update(self, now: float) -> None:
        assert self.rate is not None
        self._credit = min(self._credit + (now - self._updated_at) * self.rate, _BURST_SECONDS * self.rate)
        self._updated_at = now
        if self._credit > 0:
            self._release()

    def holds_back(self, task: StreamTask) -> bool:
        """Whether the task must wait for its turn. If so, it is resumed then."""
        self.held.pop(task, None)
        work = task.work + task.tenant.cpu_seconds
        self._credit -= work - self._charged.pop(task.key, work)
        if task.real_time or not task.frames.backlog or task.interrupted or task.crashes:
            return False
        self._charged[task.key] = work
        if self._credit <= 0:
            self.held[task] = None
        return self._credit <= 0

    def due_at(self) -> float:
        assert self.rate is not None
        return self._updated_at - self._credit / self.rate + 0.001

    def _release(self) -> None:
        held, self.held = self.held, {}
        for task in held:
            self._resume(task)
