"""Where streams run: each handler's pool of slots, the choice among them, and their draining.

Streams are known here by name only. Other files read these objects, and change them through their methods.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from streamproc._protocol import link
from streamproc._router.record import StreamName

#: Failed starts in a row after which streams stop waiting for a worker.
MAX_FAILED_STARTS = 3
#: A worker that has stood still for this long gets no new streams, and does not count as healthy.
_FROZEN_SECONDS = 1.5


@dataclass
class MethodTotals:
    batches: int = 0
    items: int = 0
    seconds: float = 0.0


@dataclass
class FrameTotals:
    #: By "result", "dropped" or the error's code.
    outcomes: Counter[str] = field(default_factory=Counter)
    result_seconds: float = 0.0
    replayed: int = 0

    def count_result(self, seconds: float) -> None:
        self.outcomes["result"] += 1
        self.result_seconds += seconds

    def count_failure(self, code: str) -> None:
        self.outcomes[code] += 1

    def count_replay(self) -> None:
        self.replayed += 1


class Slot:
    """A worker's place in its pool. It outlasts the processes that fill it."""

    def __init__(self, id: str, pool: WorkerPool, device: str, on_commands: Callable[[Slot], None]) -> None:
        self.id = id
        self.pool = pool
        self.device = device
        self.pid: int | None = None
        self.ready = False
        self.draining = False
        #: It has stood still for a while, and may or may not go on.
        self.frozen = False
        #: Its own, because workers can run different handler code while a change rolls out.
        self.recoverable = True
        #: By the key of their stay.
        self.streams: dict[int, StreamName] = {}
        self.restarts = 0
        self.cpu_seconds = 0.0
        self.methods: dict[str, MethodTotals] = {}
        #: The keys of ended sessions whose states the worker has yet to release. Each still takes a place.
        self._vacating: set[int] = set()
        self._last_key = 0
        self._outbox: list[link.Command] = []
        self._on_commands = on_commands

    @property
    def serving(self) -> bool:
        return self.ready and not (self.draining or self.frozen)

    @property
    def load(self) -> int:
        return len(self.streams) + len(self._vacating)

    # Streams

    def enter(self, name: StreamName) -> int:
        """Begin a stay, and return its key."""
        self._last_key += 1
        self.streams[self._last_key] = name
        return self._last_key

    def exit(self, key: int) -> None:
        """End a stay that the worker has already ended."""
        del self.streams[key]

    def evict(self, key: int) -> None:
        """End a stay that the worker still has. Its place stays taken until `vacated`."""
        self.exit(key)
        self._vacating.add(key)
        self.send(link.Release(key))

    def vacated(self, key: int) -> None:
        self._vacating.discard(key)

    def send(self, command: link.Command) -> None:
        self._outbox.append(command)
        if len(self._outbox) == 1:
            self._on_commands(self)

    def take_commands(self) -> list[link.Command]:
        commands, self._outbox = self._outbox, []
        return commands

    # The worker

    def started(self, ready: link.WorkerReady) -> None:
        self.ready, self.pid, self.recoverable = True, ready.pid, ready.traits.recoverable
        self.pool.worker_started(ready.traits)

    def note_report(self, report: link.WorkerReport) -> None:
        self.cpu_seconds = report.cpu_seconds

    def note_activity(self, activity: link.Activity) -> None:
        self.frozen = activity.frozen_seconds >= _FROZEN_SECONDS

    def note_batch(self, ran: link.BatchRan) -> None:
        if (totals := self.methods.get(ran.method)) is None:
            totals = self.methods[ran.method] = MethodTotals()
        totals.batches += 1
        totals.items += ran.size
        totals.seconds += ran.seconds

    def drain(self) -> None:
        """Take no more streams, until the next process."""
        self.draining = True

    def emptied(self) -> None:
        """Its process has ended."""
        self.ready, self.draining, self.frozen, self.pid = False, False, False, None
        self._outbox = []
        self._vacating.clear()

    def count_restart(self) -> None:
        self.restarts += 1
        self.pool.restarts += 1

    def succeed(self, older: Slot) -> None:
        """Take over the ID of a worker that is on its way out, with its counts."""
        self.restarts, self.methods = older.restarts, older.methods
        self.count_restart()


class WorkerPool:
    """One handler's slots."""

    def __init__(self, name: str, default_max_streams: int) -> None:
        self.name = name
        self.slots: list[Slot] = []
        #: Unknown until a first worker is ready.
        self.traits: link.Traits | None = None
        #: The streams that need a worker, oldest first.
        self.waiting: dict[StreamName, None] = {}
        self.failed_starts = 0
        self.start_error = ""
        self.restarts = 0
        self.totals = FrameTotals()
        self._default_max_streams = default_max_streams

    @property
    def max_streams(self) -> int:
        """For each worker."""
        return (self.traits and self.traits.max_streams) or self._default_max_streams

    @property
    def capacity(self) -> int:
        """A worker and the one that is to replace it have one ID, and count once."""
        return self.max_streams * len({slot.id for slot in self.slots})

    @property
    def healthy(self) -> bool:
        return any(slot.ready and not slot.frozen for slot in self.slots)

    @property
    def broken(self) -> bool:
        return self.failed_starts >= MAX_FAILED_STARTS and not any(slot.serving for slot in self.slots)

    def add_slot(self, id: str, device: str, on_commands: Callable[[Slot], None]) -> Slot:
        self.slots.append(Slot(id, self, device, on_commands))
        return self.slots[-1]

    def remove_slot(self, slot: Slot) -> None:
        self.slots.remove(slot)

    def forget_failed_starts(self) -> None:
        if all(each.serving for each in self.slots):
            self.failed_starts = 0  # the one that could not start is gone

    def worker_started(self, traits: link.Traits) -> None:
        self.traits, self.failed_starts = traits, 0

    def worker_failed_to_start(self, message: str) -> None:
        self.failed_starts += 1
        self.start_error = message

    def wait(self, name: StreamName) -> None:
        self.waiting[name] = None

    def stop_waiting(self, name: StreamName) -> None:
        self.waiting.pop(name, None)

    def choose(self, preferred: Slot | None = None) -> Slot | None:
        """The preferred worker if it can take a stream, else the least loaded that can."""
        able = [slot for slot in self.slots if slot.serving and slot.load < self.max_streams]
        return preferred if preferred in able else min(able, key=lambda slot: slot.load, default=None)

    def after(self, slot: Slot) -> Slot | None:
        """The next serving worker in a ring of them all."""
        serving = [each for each in self.slots if each.serving or each is slot]
        return serving[(serving.index(slot) + 1) % len(serving)] if slot in serving else None

    def surplus(self, is_staying: Callable[[StreamName], bool]) -> list[StreamName]:
        """The fewest streams that have to move for the serving workers to be even."""
        staying = [list(filter(is_staying, slot.streams.values())) for slot in self.slots if slot.serving]
        share, extra = divmod(sum(map(len, staying)), len(staying) or 1)
        fullest_first = enumerate(sorted(staying, key=len, reverse=True))
        return [name for rank, names in fullest_first for name in names[share + (rank < extra) :]]
