"""Makes files give way to real-time streams, with a token bucket whose rate the router sets."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from streamproc._worker.task import IDLE, StreamTask

#: Unused time is saved up for this long, which bounds the burst that follows.
_BURST_SECONDS = 0.05
#: A group ends once its code between awaits, which gains nothing from company, is expected to take this long.
_GROUP_TURNS_SECONDS = 0.01
#: A file is held only once it has done this much, so a nearly free one does not wait for others' debts.
_LEAST_SECONDS = 0.0005
#: A stream that rests between frames is no file, until one frame has taken this much work.
_LONG_FRAME_SECONDS = 0.5
#: A rest is a pause that is longer than this, plus so many times the work before it.
_REST_SECONDS, _REST_RATIO = 0.01, 4


@dataclass
class _FileAccount:
    #: Its work up to its latest turn, and up to its latest rest.
    work: float
    work_at_rest: float
    turn_at: float = -math.inf
    has_rested: bool = True
    #: Its virtual finish time, as in fair queueing: the file with the lowest goes next.
    finish: float = 0.0
    #: About what its dearer turns cost, with the calls that they make. Each is charged as much in advance,
    #: or all files would start theirs at once.
    cost: float = 0.0
    may_run: bool = False


class FileThrottle:
    """A file is a stream that is not real-time, and that sends as fast as it is served.

    `resume` gives a task back to the worker.
    """

    def __init__(self, resume: Callable[[StreamTask], None]) -> None:
        self.rate: float | None = None
        self.held: dict[StreamTask, _FileAccount] = {}
        self._resume = resume
        self._credit = self._updated_at = self._virtual_time = 0.0
        self._accounts: WeakKeyDictionary[StreamTask, _FileAccount] = WeakKeyDictionary()

    def set_rate(self, rate: float | None, now: float) -> None:
        if self.rate is None:
            self._credit, self._updated_at = 0.0, now
        self.rate = rate
        if rate is None:
            for task in self.held:
                self._resume(task)
            self.held.clear()
            self._accounts.clear()

    def update(self, now: float, group: int) -> None:
        """Files go on in groups of this size, so that they still share batches."""
        assert self.rate is not None
        self._credit = min(self._credit + (now - self._updated_at) * self.rate, _BURST_SECONDS * self.rate)
        self._updated_at = now
        while self.held and self._credit > 0:
            turns = 0.0
            for task in heapq.nsmallest(group, self.held, key=lambda each: self.held[each].finish):
                account = self.held.pop(task)
                self._virtual_time, account.may_run = account.finish, True
                self._credit -= account.cost
                self._resume(task)
                if (turns := turns + task.cost) > _GROUP_TURNS_SECONDS:
                    break

    def holds_back(self, task: StreamTask, now: float) -> bool:
        """Whether the task must wait for its turn. If so, it is resumed then."""
        if task.real_time or task.is_ending or task.crashes or not (task.current or task.frames.backlog):
            self.held.pop(task, None)
            if task.real_time:
                self._accounts.pop(task, None)
            return False
        if task in self.held:
            return True
        work = task.work + task.tenant.cpu_seconds
        if (account := self._accounts.get(task)) is None:
            account = self._accounts[task] = _FileAccount(work, work)
        if account.may_run:
            account.may_run, account.turn_at = False, now
            return False
        if task.waits_for is IDLE:
            least = _REST_SECONDS + _REST_RATIO * (work - account.work_at_rest)
            account.has_rested = now - account.turn_at > least
            account.work_at_rest = work
        account.turn_at = now
        if (spent := work - account.work) < _LEAST_SECONDS and account.cost < _LEAST_SECONDS:
            return False
        account.work = work
        if (
            account.has_rested
            and task.frames.backlog <= 1
            and work - account.work_at_rest < _LONG_FRAME_SECONDS
        ):
            return False
        self._credit -= spent - account.cost
        account.finish = max(account.finish, self._virtual_time) + spent
        account.cost, self.held[task] = max(spent, 0.9 * account.cost), account
        return True

    def due_at(self) -> float:
        assert self.rate is not None
        return self._updated_at + (0.001 - self._credit / self.rate if self._credit <= 0 else 0.0)
