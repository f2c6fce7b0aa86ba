"""Work for threads, and the choice of which starts next. The threads are in `thread_pool.py`."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from streamproc._worker.activity_table import ActivityRow
from streamproc._worker.fairness import CROWDED_SECONDS, Overruns, next_cost
from streamproc._worker.faults import HANDLER_FAULTS

#: Work that has run this long may have hung, so other streams' work may start on spare threads.
_SLOW_SECONDS = 0.1
#: Threads beyond a pool's size: for a space's streams of unknown cost, for one space, and in all.
_SPARE_FOR_NEW_STREAMS, _SPARE_FOR_A_SPACE, SPARE = 6, 32, 64
#: Heavy work takes memory on every thread that runs it. So a space's new streams get only this many spare
#: threads, until its running work has taken so long that it looks hung.
_FIRST_SPARE, _HUNG_SECONDS = 2, 10.0


@dataclass(slots=True, eq=False)
class Tenant:
    """The assignment (one session's time on this worker) on whose behalf work runs."""

    key: int
    space: str
    #: By kind of work, the seconds that the next piece is expected to take.
    costs: dict[int, float] = field(default_factory=dict)
    #: Processor time so far. Time spent waiting, as for a database, is no load.
    cpu_seconds: float = 0.0


class Work(Future[Any]):
    def __init__(self, kind: int, tenant: Tenant, seq: int, fn: Callable[..., Any], *args: Any) -> None:
        super().__init__()
        self.kind, self.tenant, self.seq = kind, tenant, seq
        self.space = tenant.space
        #: Of a batch: the name of its method.
        self.method = ""
        self.since = self.started = self.cost = 0.0
        self._call: tuple[Callable[..., Any], tuple[Any, ...]] | None = fn, args

    def run(self, row: ActivityRow, after_failure: Callable[[], None], on_end: Callable[[], None]) -> None:
        """Calls `on_end` before the future is done. Only an exception that ends the worker is raised."""
        assert self._call is not None
        (fn, args), self._call = self._call, None  # so that the result does not keep the input alive
        if self.method:
            row.name_method(self.method)
        row.show(self.kind, self.tenant.key, self.seq)
        began = time.thread_time()
        try:
            outcome, settle = fn(*args), self.set_result
        except HANDLER_FAULTS as error:
            after_failure()
            outcome, settle = error, self.set_exception  # type: ignore[assignment]
        if not self.method:
            self.tenant.cpu_seconds += time.thread_time() - began
        row.clear()
        on_end()
        settle(outcome)


class Executor(Protocol):
    """Threads around a `WorkQueue`."""

    @property
    def busy(self) -> bool:
        """Whether any work is running."""

    def submit(self, work: Work) -> None: ...

    def admit(self, admits: Callable[[Work], bool] | None) -> None:
        """From now on, start only work for which `admits` is true. None admits all work again."""


class WorkQueue:
    """Runs `size` at a time, and up to `spare` more where slow work would shut other streams out."""

    def __init__(self, size: int, spare: int) -> None:
        self.size, self.most = size, size + spare
        self.waiting: deque[Work] = deque()
        self.running: list[Work] = []
        self.admits: Callable[[Work], bool] | None = None
        self._ranked_at = 0.0
        #: The time that the latest work took, as the expected cost for a stream that has had none.
        self._latest_cost = 0.0
        self._overruns = Overruns()

    def add(self, work: Work, now: float) -> None:
        work.since = now
        self.waiting.append(work)

    def take(self, now: float) -> Work | None:
        """The work to start now, if any."""
        if self.waiting and now - max(self.waiting[0].since, self._ranked_at) > CROWDED_SECONDS:
            self._rank(now)
        while (work := self._choose(now)) is not None:
            self.waiting.remove(work)
            if work.set_running_or_notify_cancel():
                work.started = now
                self.running.append(work)
                break
        return work

    def finished(self, work: Work, now: float) -> None:
        self.running.remove(work)
        costs, seconds = work.tenant.costs, now - work.started
        self._overruns.note(work.space, seconds - costs.get(work.kind, self._latest_cost), now)
        costs[work.kind], self._latest_cost = next_cost(costs.get(work.kind, 0.0), seconds), seconds

    def _rank(self, now: float) -> None:
        wanted = [work for work in self.waiting if not work.cancelled()]
        for work in wanted:
            work.cost = work.tenant.costs.get(work.kind, self._latest_cost)
        self.waiting, self._ranked_at = deque(self._overruns.fair_order(wanted, now)), now

    def _choose(self, now: float) -> Work | None:
        running = self.running
        if not self.waiting or len(running) >= self.most:
            return None
        if self.admits is not None:
            return next(filter(self.admits, self.waiting), None)
        if len(running) < self.size:
            return self.waiting[0]
        if sum([now - work.started < _SLOW_SECONDS for work in running]) >= self.size:
            return None
        served, running_by_space = (
            {work.tenant for work in running},
            Counter([work.space for work in running]),
        )
        unserved = (work for work in self.waiting if work.tenant not in served)
        return next(
            (work for work in unserved if self._gets_spare_thread(work, running_by_space[work.space], now)),
            None,
        )

    def _gets_spare_thread(self, work: Work, space_running: int, now: float) -> bool:
        """`space_running` is how many threads are running work of the same space."""
        if (cost := work.tenant.costs.get(work.kind)) is None:
            seconds, recent_limit = _HUNG_SECONDS, self.size + _FIRST_SPARE
            limit = self.size + max(self.size, _SPARE_FOR_NEW_STREAMS)
        else:
            # Work waits for its space's work of about the same length, but not for far longer work.
            seconds, recent_limit = max(_SLOW_SECONDS, 4 * cost), self.size
            limit = self.size + _SPARE_FOR_A_SPACE
        if space_running >= limit:
            return False
        recent = [each for each in self.running if each.space == work.space and now - each.started < seconds]
        return len(recent) < recent_limit
