"""Which stream's code runs next on the worker's loop."""

from collections import deque

from streamproc._protocol.link import OPENING
from streamproc._worker.fairness import Overruns, next_cost
from streamproc._worker.task import StreamTask

#: A round that would take longer is cut short, so that a batch can run and light streams can pass.
_ROUND_SECONDS = 0.1
#: A ranked round ends before a turn this long, if a stream that is this many times lighter is waiting.
_LONG_SECONDS, _LIGHTER = 0.005, 10


class Scheduler:
    """Round-robin scheduling. A stream's turn runs its code up to its next await.

    In a round, each stream that is ready gets one turn. Then a batch runs with the items that they queued.
    """

    def __init__(self) -> None:
        #: The tasks that have yet to run in this round, and those that are ready for the next.
        self.round: deque[StreamTask] = deque()
        self.ready: deque[StreamTask] = deque()
        self._ends = 0.0
        #: The task that ran last in this round.
        self._latest: StreamTask | None = None
        #: Whether this round was put in fair order, and whether the next will be.
        self._ranked = self._crowded = False
        self._overruns = Overruns()

    def add(self, task: StreamTask, now: float) -> None:
        if not task.scheduled:
            task.scheduled, task.since = True, now
            self.ready.append(task)

    def begin_round(self, now: float) -> None:
        if self._crowded:
            if latest := self._latest:
                # A new stream has no known cost. If its space made the round too long, assume that cost.
                for task in self.ready:
                    if task.seq == OPENING and task.space == latest.space:
                        task.cost = latest.cost
            self.ready = deque(self._overruns.fair_order(self.ready, now))
        self.round, self.ready = self.ready, self.round
        self._ends, self._latest = now + _ROUND_SECONDS, None
        self._ranked, self._crowded = self._crowded, False

    def take(self, now: float) -> StreamTask | None:
        """The next task of a round that is not empty, or None if the round is cut short."""
        cost = self.round[0].cost
        if self._latest and (
            now + cost > self._ends or (self._ranked and self._delays_lighter(self._latest, cost))
        ):
            self.round += self.ready
            self.round, self.ready, self._crowded = deque(), self.round, True
            return None
        task = self._latest = self.round.popleft()
        task.scheduled = False
        return task

    def note_turn(self, task: StreamTask, seconds: float, now: float) -> None:
        self._crowded |= now > self._ends
        self._overruns.note(task.space, seconds - task.cost, now)
        task.seconds += seconds
        task.work += seconds
        task.cost = next_cost(task.cost, seconds)

    def _delays_lighter(self, latest: StreamTask, cost: float) -> bool:
        """Whether a much lighter stream is waiting for a turn, or for the batch that ends this round."""
        return cost > _LONG_SECONDS and any(task.cost * _LIGHTER < cost for task in (latest, *self.ready))
