"""One handler's workers, and the choice among them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamproc._protocol import link

if TYPE_CHECKING:
    from streamproc._router.session import Session

#: Failed starts in a row after which streams stop waiting for a worker.
MAX_FAILED_STARTS = 3


@dataclass
class MethodTotals:
    batches: int = 0
    items: int = 0
    seconds: float = 0.0


class Slot:
    """A worker's place in its pool. It outlasts the processes that fill it."""

    def __init__(self, id: str, pool: Pool, device: str, on_commands: Callable[[Slot], None]) -> None:
        self.id = id
        self.pool = pool
        self.device = device
        self.pid: int | None = None
        self.ready = False
        self.draining = False
        #: Its own, because workers can run different handler code while a change rolls out.
        self.recoverable = True
        self.sessions: dict[int, Session] = {}
        #: The keys of ended sessions whose states the worker has yet to release. Each still takes a place.
        self.vacating: set[int] = set()
        self.outbox: list[link.Command] = []
        #: The key and `seq` of the suspect that the worker said it is running.
        self.trying: tuple[int, int] | None = None
        self.restarts = 0
        self.cpu_seconds = 0.0
        self.methods: dict[str, MethodTotals] = {}
        self._on_commands = on_commands

    @property
    def serving(self) -> bool:
        return self.ready and not self.draining

    @property
    def load(self) -> int:
        return len(self.sessions) + len(self.vacating)

    def send(self, command: link.Command) -> None:
        self.outbox.append(command)
        if len(self.outbox) == 1:
            self._on_commands(self)

    def count(self, ran: link.Ran) -> None:
        if (totals := self.methods.get(ran.method)) is None:
            totals = self.methods[ran.method] = MethodTotals()
        totals.batches += 1
        totals.items += ran.size
        totals.seconds += ran.seconds


class Pool:
    def __init__(self, name: str, default_max_streams: int) -> None:
        self.name = name
        self.slots: list[Slot] = []
        #: Unknown until a first worker is ready.
        self.traits: link.Traits | None = None
        self.streams = 0
        #: Sessions that need a worker, oldest first.
        self.waiting: dict[Session, None] = {}
        self.failed_starts = 0
        self.start_error = ""
        #: Totals. Outcomes go by "result", "dropped" or the error's code.
        self.outcomes: Counter[str] = Counter()
        self.result_seconds = 0.0
        self.replayed_frames = 0
        self.restarts = 0
        self._default_max_streams = default_max_streams

    @property
    def max_streams(self) -> int:
        return (self.traits and self.traits.max_streams) or self._default_max_streams

    @property
    def healthy(self) -> bool:
        return any(slot.ready for slot in self.slots)

    @property
    def broken(self) -> bool:
        return self.failed_starts >= MAX_FAILED_STARTS and not any(slot.serving for slot in self.slots)

    def choose(self, preferred: Slot | None) -> Slot | None:
        """The preferred worker if it can take a stream, else the least loaded that can."""
        able = [slot for slot in self.slots if slot.serving and slot.load < self.max_streams]
        return preferred if preferred in able else min(able, key=lambda slot: slot.load, default=None)
