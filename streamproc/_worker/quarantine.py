"""Runs a suspect alone, so that the activity table shows which stream caused the next crash.

A suspect is a step (an open, a frame or a close) that was running when a worker crashed. The router assigns
blame from the activity table alone. So if a suspect cannot be isolated, no other stream is wrongly blamed.
"""

from collections.abc import Callable, Mapping

from streamproc._protocol import link
from streamproc._worker.task import StreamTask
from streamproc._worker.work_queue import Executor, Work

#: How long a first isolation waits for other work to end, and then how long it holds other streams back.
_FIRST_LIMIT_SECONDS = 0.25
#: After an isolation, the other streams run for as long as it took, up to this, before the next begins.
_GAP_SECONDS = 0.05
_POLL_SECONDS = 0.002
#: How long a suspect waits for a stream with more crashes to reach its own suspect step.
_WAIT_FOR_LIKELIER_SECONDS = 5.0


class Quarantine:
    """`resume` gives a task back to the worker."""

    def __init__(
        self, tasks: Mapping[int, StreamTask], pools: list[Executor], resume: Callable[[StreamTask], None]
    ) -> None:
        #: The tasks that wait to be isolated, each with the time when it began to wait.
        self.waiting: dict[StreamTask, float] = {}
        #: While a task is isolated, no other stream's code starts.
        self.isolated: StreamTask | None = None
        self._tasks, self._pools, self._resume = tasks, pools, resume
        self._held: list[StreamTask] = []
        self._seq = 0
        self._begun = False
        self._since = self._until = self._updated_at = 0.0

    def holds_back(self, task: StreamTask) -> bool:
        """Whether the task must wait for the isolation to end. If so, it is resumed then."""
        if task is self.isolated and task.seq == self._seq:
            return False
        self._held.append(task)
        return True

    def update(self, now: float) -> None:
        self._updated_at = now
        if self.isolated is not None and self._begun and (now >= self._until or self._is_over(self.isolated)):
            self._end(now)
        if self.isolated is None and self.waiting and now >= self._until:
            self._isolate_likeliest(now)
        if self.isolated and not self._begun and (now >= self._until or not any(p.busy for p in self._pools)):
            self._begun, self._until = True, now + _time_limit(self.isolated)
            self._resume(self.isolated)

    def _isolate_likeliest(self, now: float) -> None:
        """The order matters: a suspect that is only slow would still be running beside the next one."""
        crashes = {task: task.crashes_ahead for task in self._tasks.values()}
        crashes |= {task: task.crashes for task in self.waiting}
        may_wait = now < min(self.waiting.values()) + _WAIT_FOR_LIKELIER_SECONDS
        # Ties are broken in the opposite order after each crash, as the last to start is the likeliest cause.
        likeliest = max(
            crashes if may_wait else self.waiting,
            key=lambda task: (crashes[task], task.key if crashes[task] % 2 else -task.key),
        )
        if self.waiting.pop(likeliest, None) is None:
            self._until = now + _GAP_SECONDS
            return
        self.isolated, self._begun, self._since = likeliest, False, now
        self._seq, self._until = likeliest.seq, now + _time_limit(likeliest)
        self._admit(self._may_run)

    def due_at(self, now: float) -> float | None:
        if self.isolated is None:
            return self._until if self.waiting else None
        if not self._begun:
            return self._updated_at + _POLL_SECONDS
        return now if self._is_over(self.isolated) else self._until

    def _is_over(self, isolated: StreamTask) -> bool:
        return isolated.seq != self._seq or not isolated.crashes

    def _may_run(self, work: Work) -> bool:
        # A background batch was either taken before the isolation, or holds only the isolated task's items.
        isolated = self.isolated
        return work.kind == link.BATCH or (
            isolated is not None and work.tenant is isolated.tenant and work.seq == self._seq
        )

    def _end(self, now: float) -> None:
        self._admit(None)
        self.isolated, self._until = None, now + min(now - self._since, _GAP_SECONDS)
        while self._held:
            self._resume(self._held.pop(0))

    def _admit(self, admits: Callable[[Work], bool] | None) -> None:
        for pool in self._pools:
            pool.admit(admits)


def _time_limit(isolated: StreamTask) -> float:
    """The limit grows with each crash, so that a frame that is slow to kill a worker is found too."""
    return _FIRST_LIMIT_SECONDS * 4.0 ** min(isolated.crashes - link.QUARANTINE_CRASHES, 6)
