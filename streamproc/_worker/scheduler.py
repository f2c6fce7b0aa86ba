"""Which stream's code runs next on the worker's loop."""

from collections import deque

from streamproc._protocol.link import OPENING
from streamproc._worker.fairness import Debts, next_cost
from streamproc._worker.task import StreamTask

#: A round that would take longer is cut short, so that a batch can run and light streams can pass.
_ROUND_SECONDS = 0.1
#: In a crowd, a turn of at least this length does not hold up a stream that is this many times lighter.
_LONG_SECONDS, _LIGHTER = 0.005, 10


class Scheduler:
    """In a round each stream that is ready has one turn. A batch follows, with all that they asked for."""

    def __init__(self) -> None:
        self.round: deque[StreamTask] = deque()
        self._ready: deque[StreamTask] = deque()
        self._ends = 0.0
        #: The last to have had a turn in this round.
        self._latest: StreamTask | None = None
        #: Whether this round was ranked, and whether the next is to be.
        self._ranked = self._crowded = False
        self._debts = Debts()

    def __bool__(self) -> bool:
        return bool(self.round or self._ready)

    def add(self, task: StreamTask, now: float) -> None:
        if not task.scheduled:
            task.scheduled, task.since = True, now
            self._ready.append(task)

    def begin_round(self, now: float) -> None:
        if self._crowded:
            if latest := self._latest:
                # A stream that has yet to run a frame is taken to be like the one of its key that overran.
                for task in self._ready:
                    if task.seq == OPENING and task.space == latest.space:
                        task.cost = latest.cost
            self._ready = deque(self._debts.fair_order(self._ready, now))
        self.round, self._ready = self._ready, self.round
        self._ends, self._latest = now + _ROUND_SECONDS, None
        self._ranked, self._crowded = self._crowded, False

    def take(self, now: float) -> StreamTask | None:
        """None ends the round."""
        if not self.round:
            self._crowded |= now > self._ends
            return None
        cost = self.round[0].cost
        if self._latest and (
            now + cost > self._ends or (self._ranked and self._holds_up(self._latest, cost))
        ):
            self.round += self._ready
            self.round, self._ready, self._crowded = deque(), self.round, True
            return None
        task = self._latest = self.round.popleft()
        task.scheduled = False
        return task

    def spent(self, task: StreamTask, seconds: float, now: float) -> None:
        """Its turn has just taken this long."""
        self._debts.note(task.space, seconds - task.cost, now)
        task.seconds += seconds
        task.cost = next_cost(task.cost, seconds)

    def _holds_up(self, latest: StreamTask, cost: float) -> bool:
        """Whether a much lighter stream is waiting for a turn, or for the batch that ends this round."""
        return cost > _LONG_SECONDS and any(task.cost * _LIGHTER < cost for task in (latest, *self._ready))
