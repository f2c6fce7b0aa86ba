"""Lets a suspect run with nothing beside it, so that the board shows whose fault the next crash is.

Only the board convicts. A trial that cannot get the worker to itself proves nothing, and harms nobody.
"""

from collections.abc import Callable, Mapping

from streamproc._protocol import link
from streamproc._worker.task import StreamTask
from streamproc._worker.work_queue import Executor, Work

#: How long a first trial waits for other work to end, and then keeps the others waiting.
_FIRST_PATIENCE_SECONDS = 0.25
#: Between two trials the others run for as long as the first took, up to this.
_RECESS_SECONDS = 0.05
_POLL_SECONDS = 0.002
#: How long a suspect waits for a likelier one that has yet to reach its step.
_DEFERENCE_SECONDS = 5.0


class Quarantine:
    """`resume` gives a task back to the worker."""

    def __init__(
        self, tasks: Mapping[int, StreamTask], pools: list[Executor], resume: Callable[[StreamTask], None]
    ) -> None:
        #: Each with since when.
        self.waiting: dict[StreamTask, float] = {}
        #: While there is one, no other stream's code starts.
        self.accused: StreamTask | None = None
        self._tasks, self._pools, self._resume = tasks, pools, resume
        self._held: list[StreamTask] = []
        self._seq = 0
        self._begun = False
        self._since = self._until = self._updated_at = 0.0

    def holds(self, task: StreamTask) -> bool:
        """Whether its turn has to wait. If so it is resumed later."""
        if task is self.accused and task.seq == self._seq:
            return False
        self._held.append(task)
        return True

    def update(self, now: float) -> None:
        self._updated_at = now
        if self.accused is not None and self._begun and (now >= self._until or self._is_over(self.accused)):
            self._end(now)
        if self.accused is None and self.waiting and now >= self._until:
            self._accuse_the_likeliest(now)
        if self.accused and not self._begun and (now >= self._until or not any(p.busy for p in self._pools)):
            self._begun, self._until = True, now + _patience(self.accused)
            self._resume(self.accused)

    def _accuse_the_likeliest(self, now: float) -> None:
        """The order matters: a suspect that is merely slow outlasts its trial, and spoils the next."""
        crashes = {task: task.crashes_ahead for task in self._tasks.values()}
        crashes |= {task: task.crashes for task in self.waiting}
        patient = now < min(self.waiting.values()) + _DEFERENCE_SECONDS
        # Among equals the order turns round with each crash, since whoever started last is the likeliest.
        likeliest = max(
            crashes if patient else self.waiting,
            key=lambda task: (crashes[task], task.key if crashes[task] % 2 else -task.key),
        )
        if self.waiting.pop(likeliest, None) is None:
            self._until = now + _RECESS_SECONDS
            return
        self.accused, self._begun, self._since = likeliest, False, now
        self._seq, self._until = likeliest.seq, now + _patience(likeliest)
        self._admit(self._is_the_accuseds)

    def due_at(self, now: float) -> float | None:
        if self.accused is None:
            return self._until if self.waiting else None
        if not self._begun:
            return self._updated_at + _POLL_SECONDS
        return now if self._is_over(self.accused) else self._until

    def _is_over(self, accused: StreamTask) -> bool:
        return accused.seq != self._seq or not accused.crashes

    def _is_the_accuseds(self, work: Work) -> bool:
        # A background batch has been let through already, or else is the accused's.
        accused = self.accused
        return work.kind == link.BATCH or (
            accused is not None and work.tenant is accused.tenant and work.seq == self._seq
        )

    def _end(self, now: float) -> None:
        self._admit(None)
        self.accused, self._until = None, now + min(now - self._since, _RECESS_SECONDS)
        while self._held:
            self._resume(self._held.pop(0))

    def _admit(self, admits: Callable[[Work], bool] | None) -> None:
        for pool in self._pools:
            pool.admit(admits)


def _patience(accused: StreamTask) -> float:
    """It grows with each crash, so that a frame that takes long to kill a worker is caught in the end."""
    return _FIRST_PATIENCE_SECONDS * 4.0 ** min(accused.crashes - link.QUARANTINE_CRASHES, 6)
