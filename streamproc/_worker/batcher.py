"""Merges the streams' calls of `@batched` methods into batches."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from streamproc._calls import Batched
from streamproc._protocol.link import BatchRan
from streamproc._worker.fairness import CROWDED_SECONDS, fair_order
from streamproc._worker.faults import HANDLER_FAULTS

Owner = TypeVar("Owner")
Method = Batched[Any, Any]
#: Calls are ranked only against each other, so any small cost for an item will do.
_ITEM_SECONDS = 1e-4
#: A background method that is quicker than this is handed its next full batch while it runs one, so that
#: it need not wait for the worker's loop in between. For a slower one, that would only add to others' wait.
_QUICK_SECONDS = 0.25


class Call(msgspec.Struct, Generic[Owner], eq=False):
    """One stream's `await`: its items, and their outputs as they come."""

    owner: Owner
    space: str
    items: list[Any]
    outputs: list[Any]
    missing: int
    since: float
    #: The lowest goes first.
    ticket: int
    error: BaseException | None = None
    #: How many batches that have been taken and have not finished have some of its items.
    running: int = 0

    @property
    def cost(self) -> float:
        return len(self.items) * _ITEM_SECONDS


class Batch(Generic[Owner]):
    """Items for one method. Running it touches nothing but its own calls."""

    def __init__(self, method: Method, slots: list[tuple[Call[Owner], int]]) -> None:
        self.method = method
        self.slots = slots
        self.calls = list(dict.fromkeys([call for call, _ in slots]))
        self.ran: list[BatchRan] = []

    @property
    def sole_owner(self) -> Owner | None:
        return self.calls[0].owner if len(self.calls) == 1 else None

    def run(self, clock: Callable[[], float], after_failure: Callable[[], None]) -> None:
        """Call the method, halving on an exception until the guilty item stands alone."""
        parts = [self.slots]
        while parts:
            slots = [slot for slot in parts.pop() if slot[0].error is None]
            if not slots:
                continue
            started = clock()
            try:
                outputs = self.method.fn([call.items[index] for call, index in slots])
                if isinstance(outputs, Iterator):  # its work, and its faults, are yet to come
                    outputs = list(outputs)
            except HANDLER_FAULTS as error:
                after_failure()
                if len(slots) == 1:
                    slots[0][0].error = error
                else:
                    parts += slots[len(slots) // 2 :], slots[: len(slots) // 2]
            else:
                self.ran.append(
                    BatchRan(self.method.name, len(slots), clock() - started, started - slots[0][0].since)
                )
                self._share(slots, outputs)

    def _share(self, slots: list[tuple[Call[Owner], int]], outputs: Any) -> None:
        try:
            if isinstance(outputs, str | bytes | Mapping):
                raise TypeError
            outputs = list(outputs)
            got = f"{len(outputs)} outputs"
        except HANDLER_FAULTS:
            outputs, got = [], f"a {type(outputs).__name__}"
        if len(outputs) != len(slots):
            for call, _ in slots:
                call.error = ValueError(
                    f"{self.method.name} returned {got} for {len(slots)} items; it must return one for each"
                )
            return
        for (call, index), output in zip(slots, outputs, strict=True):
            call.outputs[index] = output
            call.missing -= 1


class _Queue(Generic[Owner]):
    """Items that may share a batch."""

    __slots__ = ("parts", "since", "size")

    def __init__(self) -> None:
        #: Each a call, and the indexes of those of its items that are here.
        self.parts: deque[tuple[Call[Owner], Sequence[int]]] = deque()
        self.size = 0
        #: When the oldest came. Exact while the queue is too short for a full batch.
        self.since = 0.0

    def add(self, call: Call[Owner], indexes: Sequence[int]) -> None:
        if not self.size:
            self.since = call.since
        self.parts.append((call, indexes))
        self.size += len(indexes)

    def take(self, count: int) -> list[tuple[Call[Owner], int]]:
        if self.size <= count:
            self.size = 0
            return [(call, index) for call, indexes in self.parts for index in indexes]
        slots: list[tuple[Call[Owner], int]] = []
        while room := count - len(slots):
            call, indexes = self.parts.popleft()
            slots += [(call, index) for index in indexes[:room]]
            if len(indexes) > room:
                self.parts.appendleft((call, indexes[room:]))
        self.size -= count
        if self.size < count:
            self.since = min([call.since for call, _ in self.parts])
        return slots

    def withdraw(self, call: Call[Owner]) -> None:
        parts, self.parts, self.size = self.parts, deque(), 0
        for part in parts:
            if part[0] is not call:
                self.add(*part)
                self.since = min(self.since, part[0].since)


#: A method, the items' key, and the suspect if they are one's.
_Name = tuple[Method, Hashable, Any]


class Batcher(Generic[Owner]):
    """Where a method takes `only`, that owner's items are all that may run."""

    def __init__(self) -> None:
        #: An empty one is removed.
        self._queues: dict[_Name, _Queue[Owner]] = defaultdict(_Queue)
        self._tickets = itertools.count()
        #: The method of each batch that has been taken and has not finished.
        self._running: list[Method] = []
        self._quick: set[Method] = set()
        self._ranked_at = 0.0

    def add(
        self, owner: Owner, space: str, method: Method, items: list[Any], now: float, alone: bool
    ) -> Call[Owner]:
        """Queue the items. If the method's `key` raises, nothing is queued."""
        call = Call(owner, space, items, [None] * len(items), len(items), now, next(self._tickets))
        apart = owner if alone else None
        if method.key is None:
            self._queues[method, None, apart].add(call, (0,) if len(items) == 1 else range(len(items)))
            return call
        by_key = defaultdict(list)
        for index, item in enumerate(items):
            by_key[method.key(item)].append(index)
        for key, indexes in by_key.items():
            self._queues[method, key, apart].add(call, indexes)
        return call

    def withdraw(self, call: Call[Owner]) -> None:
        for name, queue in list(self._queues.items()):
            queue.withdraw(call)
            if not queue.size:
                del self._queues[name]

    def take(
        self,
        now: float,
        everyone_waits: bool,
        *,
        only: Owner | None = None,
        background: bool = False,
        full_only: bool = False,
        group: int | None = None,
    ) -> Batch[Owner] | None:
        """Of the queues that are due, the one with the first ticket gives the batch.

        It holds the items of at most `group` calls, unless its method waits for full batches.
        """
        if not (queues := self._queues):
            return None
        able = self._able(only)
        due = [name for name in able if now >= self._due_at(name)]
        # Only with nothing else to run: the streams in another method's batch may be on their way here.
        if not due and everyone_waits and not self._running:
            due = able
        due = [name for name in due if name[0].background == background]
        if full_only:
            full = self._with_full_batches()
            due = [name for name in due if name[0] in full]
        if not due:
            return None
        if len(due) > 1 or queues[due[0]].size > due[0][0].max_size:
            self._rank_if_crowded(due, now)
        name = due[0] if len(due) == 1 else min(due, key=lambda name: queues[name].parts[0][0].ticket)
        method, queue, count = name[0], queues[name], name[0].max_size
        if group is not None and len(queue.parts) > group and not method.max_wait:
            count = min(count, sum([len(indexes) for _, indexes in itertools.islice(queue.parts, group)]))
        batch = Batch(method, queue.take(count))
        if not queue.size:
            del queues[name]
        self._running.append(method)
        for call in batch.calls:
            call.running += 1
        return batch

    def finished(self, batch: Batch[Owner]) -> None:
        self._running.remove(batch.method)
        for call in batch.calls:
            call.running -= 1
        if batch.method.background:
            is_quick = sum([ran.seconds for ran in batch.ran]) < _QUICK_SECONDS
            (self._quick.add if is_quick else self._quick.discard)(batch.method)

    def due_at(self, everyone_waits: bool = False, *, only: Owner | None = None) -> float | None:
        """When the next batch is due if nothing more arrives."""
        if not self._queues or not (able := self._able(only)):
            return None
        return 0.0 if everyone_waits and not self._running else min(map(self._due_at, able))

    def _able(self, only: Owner | None) -> list[_Name]:
        if only is None and not self._running:
            return list(self._queues)
        busy = set(self._running)
        busy -= {each for each in self._quick & self._with_full_batches() if self._running.count(each) == 1}
        return [name for name in self._queues if only in (None, name[2]) and name[0] not in busy]

    def _with_full_batches(self) -> set[Method]:
        """Such a method's short queues compete too, or its full ones would pass them for ever."""
        return {name[0] for name, queue in self._queues.items() if queue.size >= name[0].max_size}

    def _due_at(self, name: _Name) -> float:
        (method, _, suspect), queue = name, self._queues[name]
        return queue.since + (0 if queue.size >= method.max_size or suspect is not None else method.max_wait)

    def _rank_if_crowded(self, due: list[_Name], now: float) -> None:
        if now - max(self._ranked_at, min(map(self._due_at, due))) <= CROWDED_SECONDS:
            return
        self._ranked_at = now
        calls = dict.fromkeys([call for queue in self._queues.values() for call, _ in queue.parts])
        for ticket, call in enumerate(fair_order(calls, now), -len(calls)):
            call.ticket = ticket
        for queue in self._queues.values():
            queue.parts = deque(sorted(queue.parts, key=lambda part: part[0].ticket))
