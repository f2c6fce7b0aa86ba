"""Merges the streams' calls of `@batched` methods into batches."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from streamproc._calls import Batched
from streamproc._protocol.link import BatchRan
from streamproc._worker.batch_outputs import Ambiguous, OutputCheck
from streamproc._worker.fairness import CROWDED_SECONDS, fair_order
from streamproc._worker.faults import HANDLER_FAULTS

Task = TypeVar("Task")
Method = Batched[Any, Any]
#: Calls are ranked only against each other, so any small cost for an item will do.
_ITEM_SECONDS = 1e-4
#: A background method that is quicker than this gets its next full batch while one is running, so that the
#: device never waits for the worker's loop. With a slower method, that would delay newer items too long.
_QUICK_SECONDS = 0.25


class Call(msgspec.Struct, Generic[Task], eq=False):
    """One stream's `await`: its items, and their outputs as they come."""

    task: Task
    space: str
    items: list[Any]
    outputs: list[Any]
    missing: int
    since: float
    #: The call with the lowest ticket is served first.
    ticket: int
    error: BaseException | None = None
    #: The number of unfinished batches that hold some of this call's items.
    running: int = 0

    @property
    def cost(self) -> float:
        return len(self.items) * _ITEM_SECONDS


class Batch(Generic[Task]):
    """Items for one method. Running it touches nothing but its own calls."""

    def __init__(self, method: Method, slots: list[tuple[Call[Task], int]], check: OutputCheck) -> None:
        self.method = method
        self.slots = slots
        self._check = check
        self.calls = list(dict.fromkeys([call for call, _ in slots]))
        #: The task that made all the calls, or None if several did.
        self.sole_owner = self.calls[0].task if len(self.calls) == 1 else None
        #: The method's calls that returned, and their total time.
        self.ran: list[BatchRan] = []
        self.seconds = self.started = self.ended = 0.0

    def run(self, clock: Callable[[], float], after_failure: Callable[[], None]) -> None:
        """Call the method. If it raises, retry each half, until the item that causes that is alone."""
        parts, self.started = [self.slots], clock()
        while parts:
            slots = [slot for slot in parts.pop() if slot[0].error is None]
            if not slots:
                continue
            started = clock()
            try:
                outputs = self.method.fn([call.items[index] for call, index in slots])
                # A generator does its work, and raises, only when it is read.
                if type(outputs) is not list and isinstance(outputs, Iterator):
                    outputs = list(outputs)
            except HANDLER_FAULTS as error:
                after_failure()
                if len(slots) == 1:
                    slots[0][0].error = error
                else:
                    parts += slots[len(slots) // 2 :], slots[: len(slots) // 2]
            else:
                seconds = clock() - started
                self.seconds += seconds
                self.ran.append(BatchRan(self.method.name, len(slots), seconds, started - slots[0][0].since))
                self._share(slots, outputs)
        self.ended = clock()

    def _share(self, slots: list[tuple[Call[Task], int]], outputs: Any) -> None:
        try:
            outputs = self._check.split(outputs, len(slots))
        except HANDLER_FAULTS as error:
            for call, _ in slots:
                call.error = error if type(error) is Ambiguous else ValueError(str(error))
            return
        for (call, index), output in zip(slots, outputs, strict=True):
            call.outputs[index] = output
            call.missing -= 1


class _ItemQueue(Generic[Task]):
    """Items that may share a batch."""

    __slots__ = ("parts", "since", "size")

    def __init__(self) -> None:
        #: Each part is a call, with the indexes of its items that are in this queue.
        self.parts: deque[tuple[Call[Task], Sequence[int]]] = deque()
        self.size = 0
        #: When the oldest item was added. This is kept exact only while there is no full batch.
        self.since = 0.0

    def add(self, call: Call[Task], indexes: Sequence[int]) -> None:
        if not self.size:
            self.since = call.since
        self.parts.append((call, indexes))
        self.size += len(indexes)

    def take(self, count: int) -> list[tuple[Call[Task], int]]:
        if self.size <= count:
            self.size = 0
            return [(call, index) for call, indexes in self.parts for index in indexes]
        slots: list[tuple[Call[Task], int]] = []
        while room := count - len(slots):
            call, indexes = self.parts.popleft()
            slots += [(call, index) for index in indexes[:room]]
            if len(indexes) > room:
                self.parts.appendleft((call, indexes[room:]))
        self.size -= count
        if self.size < count:
            self.since = min([call.since for call, _ in self.parts])
        return slots

    def withdraw(self, call: Call[Task]) -> None:
        parts, self.parts, self.size = self.parts, deque(), 0
        for part in parts:
            if part[0] is not call:
                self.add(*part)
                self.since = min(self.since, part[0].since)


#: A method, the items' batching key, and their task if it is suspected of a crash and so batched alone.
_QueueId = tuple[Method, Hashable, Any]


class Batcher(Generic[Task]):
    """Queues of items, by method and key. Given `only`, just that task's items may run."""

    def __init__(self, can_run_again: bool = False) -> None:
        self._can_run_again = can_run_again
        #: A queue is removed when it becomes empty.
        self._queues: dict[_QueueId, _ItemQueue[Task]] = defaultdict(_ItemQueue)
        self._tickets = itertools.count()
        #: The method of each batch that has been taken and has not finished.
        self._running: list[Method] = []
        self._quick: set[Method] = set()
        self._checks: dict[Method, OutputCheck] = {}
        self._ranked_at = 0.0

    def add(
        self, task: Task, space: str, method: Method, items: list[Any], now: float, alone: bool
    ) -> Call[Task]:
        """Queue the items. If the method's `key` raises, nothing is queued."""
        call = Call(task, space, items, [None] * len(items), len(items), now, next(self._tickets))
        suspect = task if alone else None
        if method.key is None:
            self._queues[method, None, suspect].add(call, (0,) if len(items) == 1 else range(len(items)))
            return call
        by_key = defaultdict(list)
        for index, item in enumerate(items):
            by_key[method.key(item)].append(index)
        for key, indexes in by_key.items():
            self._queues[method, key, suspect].add(call, indexes)
        return call

    def withdraw(self, call: Call[Task]) -> None:
        for queue_id, queue in list(self._queues.items()):
            queue.withdraw(call)
            if not queue.size:
                del self._queues[queue_id]

    def take(
        self,
        now: float,
        everyone_waits: bool,
        *,
        only: Task | None = None,
        background: bool = False,
        full_only: bool = False,
    ) -> Batch[Task] | None:
        """The next batch, from the due queue with the lowest ticket. None if no queue is due."""
        if not (queues := self._queues):
            return None
        runnable = self._runnable(only)
        due = [queue_id for queue_id in runnable if now >= self._due_at(queue_id)]
        # If every stream waits for a batch, no more items can come, so `max_wait` ends early. That does not
        # hold while a batch is running, because its streams may call another method next.
        if not due and everyone_waits and not self._running:
            due = runnable
        due = [queue_id for queue_id in due if queue_id[0].background == background]
        if full_only:
            full = self._with_full_batches()
            due = [queue_id for queue_id in due if queue_id[0] in full]
        if not due:
            return None
        if len(due) > 1 or queues[due[0]].size > due[0][0].max_size:
            self._rank_if_crowded(due, now)
        queue_id = (
            due[0] if len(due) == 1 else min(due, key=lambda queue_id: queues[queue_id].parts[0][0].ticket)
        )
        method, queue = queue_id[0], queues[queue_id]
        if method not in self._checks:
            self._checks[method] = OutputCheck(method.name, self._can_run_again)
        check = self._checks[method]
        batch = Batch(method, queue.take(1 if check.wants_one_item else method.max_size), check)
        if not queue.size:
            del queues[queue_id]
        self._running.append(method)
        for call in batch.calls:
            call.running += 1
        return batch

    def finished(self, batch: Batch[Task]) -> None:
        self._running.remove(batch.method)
        for call in batch.calls:
            call.running -= 1
        if batch.method.background:
            (self._quick.add if batch.seconds < _QUICK_SECONDS else self._quick.discard)(batch.method)

    def due_at(self, everyone_waits: bool = False, *, only: Task | None = None) -> float | None:
        """When the next batch is due if nothing more arrives."""
        if not self._queues or not (runnable := self._runnable(only)):
            return None
        return 0.0 if everyone_waits and not self._running else min(map(self._due_at, runnable))

    def _runnable(self, only: Task | None) -> list[_QueueId]:
        if only is None and not self._running:
            return list(self._queues)
        busy = set(self._running)
        busy -= {each for each in self._quick & self._with_full_batches() if self._running.count(each) == 1}
        return [
            queue_id for queue_id in self._queues if only in (None, queue_id[2]) and queue_id[0] not in busy
        ]

    def _with_full_batches(self) -> set[Method]:
        """The methods that have a full queue. Their short queues may run too, or those would starve."""
        return {queue_id[0] for queue_id, queue in self._queues.items() if queue.size >= queue_id[0].max_size}

    def _due_at(self, queue_id: _QueueId) -> float:
        (method, _, suspect), queue = queue_id, self._queues[queue_id]
        return queue.since + (0 if queue.size >= method.max_size or suspect is not None else method.max_wait)

    def _rank_if_crowded(self, due: list[_QueueId], now: float) -> None:
        if now - max(self._ranked_at, min(map(self._due_at, due))) <= CROWDED_SECONDS:
            return
        self._ranked_at = now
        calls = dict.fromkeys([call for queue in self._queues.values() for call, _ in queue.parts])
        for ticket, call in enumerate(fair_order(calls, now), -len(calls)):
            call.ticket = ticket
        for queue in self._queues.values():
            queue.parts = deque(sorted(queue.parts, key=lambda part: part[0].ticket))
