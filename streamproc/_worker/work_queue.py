"""Work for threads, and the choice of which starts next. No threads here: `threads.py` adds them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from streamproc._worker.activity_table import ActivityRow
from streamproc._worker.fairness import CROWDED_SECONDS, Debts, next_cost
from streamproc._worker.faults import HANDLER_FAULTS

#: Work that has run this long may have hung, and is no longer waited for by everybody.
_SLOW_SECONDS = 0.1
#: Threads beyond a pool's size: for one key's streams of unknown cost, for one key, and for all.
_SPARE_FOR_NEWCOMERS, _SPARE_FOR_A_KEY, SPARE = 6, 32, 64
#: Work that is merely heavy takes memory on each thread. So a key's newcomers get only this many spare ones
#: until what runs has taken long enough to look hung.
_FIRST_SPARE, _HUNG_SECONDS = 2, 10.0


@dataclass(slots=True, eq=False)
class Tenant:
    """The stay on whose behalf work runs."""

    key: int
    space: str
    #: By kind of work, the seconds that the next piece is expected to take.
    costs: dict[int, float] = field(default_factory=dict)


class Work(Future[Any]):
    def __init__(self, kind: int, tenant: Tenant, seq: int, fn: Callable[..., Any], *args: Any) -> None:
        super().__init__()
        self.kind, self.tenant, self.seq = kind, tenant, seq
        self.space = tenant.space
        self.since = self.started = self.cost = 0.0
        self._call: tuple[Callable[..., Any], tuple[Any, ...]] | None = fn, args

    def run(self, row: ActivityRow, after_failure: Callable[[], None], on_end: Callable[[], None]) -> None:
        """`on_end` comes before the future is done. What no handler may raise comes out, and is fatal."""
        assert self._call is not None
        (fn, args), self._call = self._call, None  # so that the result does not keep the input alive
        row.show(self.kind, self.tenant.key, self.seq)
        try:
            outcome, settle = fn(*args), self.set_result
        except HANDLER_FAULTS as error:
            after_failure()
            outcome, settle = error, self.set_exception  # type: ignore[assignment]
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
        """From now on start only such work, or with None any."""


class WorkQueue:
    """Runs `size` at a time, and up to `spare` more where slow work would shut other streams out."""

    def __init__(self, size: int, spare: int) -> None:
        self.size, self.most = size, size + spare
        self.waiting: deque[Work] = deque()
        self.running: list[Work] = []
        self.admits: Callable[[Work], bool] | None = None
        self._ranked_at = 0.0
        #: The guess for a stream that has had no work here yet.
        self._latest_cost = 0.0
        self._debts = Debts()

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
        self._debts.note(work.space, seconds - costs.get(work.kind, self._latest_cost), now)
        costs[work.kind], self._latest_cost = next_cost(costs.get(work.kind, 0.0), seconds), seconds

    def _rank(self, now: float) -> None:
        wanted = [work for work in self.waiting if not work.cancelled()]
        for work in wanted:
            work.cost = work.tenant.costs.get(work.kind, self._latest_cost)
        self.waiting, self._ranked_at = deque(self._debts.fair_order(wanted, now)), now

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
        served, crowds = {work.tenant for work in running}, Counter([work.space for work in running])
        left_out = (work for work in self.waiting if work.tenant not in served)
        return next((work for work in left_out if self._may_pass(work, crowds[work.space], now)), None)

    def _may_pass(self, work: Work, crowd: int, now: float) -> bool:
        """Whether it gets a spare thread, while its key has `crowd` running."""
        if (cost := work.tenant.costs.get(work.kind)) is None:
            seconds, recent_limit = _HUNG_SECONDS, self.size + _FIRST_SPARE
            limit = self.size + max(self.size, _SPARE_FOR_NEWCOMERS)
        else:
            # It waits for its key's work of about its own length, but not for what takes far longer.
            seconds, recent_limit = max(_SLOW_SECONDS, 4 * cost), self.size
            limit = self.size + _SPARE_FOR_A_KEY
        if crowd >= limit:
            return False
        recent = [each for each in self.running if each.space == work.space and now - each.started < seconds]
        return len(recent) < recent_limit
