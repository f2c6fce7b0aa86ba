"""Where streams run: each handler's pool of slots, the choice among them, and their draining.

Streams are known here by name only. Other files read these objects, and change them through their methods.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from streamproc._protocol import link
from streamproc._router.deployments import Deployment, Deployments, Modules
from streamproc._router.limits import Limits
from streamproc._router.load import StreamLoad, WorkerLoad
from streamproc._router.record import CodeVersion, StreamName
from streamproc._router.timing import StageMeans

logger = logging.getLogger("streamproc")

#: Failed starts in a row after which streams stop waiting for a worker.
MAX_FAILED_STARTS = 3
#: A worker that has stood still for this long gets no new streams, and does not count as healthy.
_FROZEN_SECONDS = 1.5
#: Workers whose loads differ by less than this count as equally loaded.
_SIMILAR_LOAD = 0.15
#: A worker is not healthy while its real-time streams hold each other up by this much.
_UNHEALTHY_LAG_SECONDS = 5.0


@dataclass
class MethodTotals:
    batches: int = 0
    items: int = 0
    seconds: float = 0.0
    longest_seconds: float = 0.0


@dataclass
class FrameTotals:
    #: By "result", "dropped" or the error's code.
    outcomes: Counter[str] = field(default_factory=Counter)
    result_seconds: float = 0.0
    replayed: int = 0
    timing: StageMeans = field(default_factory=StageMeans)

    def count_result(self, seconds: float) -> None:
        self.outcomes["result"] += 1
        self.result_seconds += seconds

    def count_failure(self, code: str) -> None:
        self.outcomes[code] += 1

    def count_replay(self) -> None:
        self.replayed += 1


class Slot:
    """A worker's place in its pool, which stays while the worker's process is replaced."""

    def __init__(self, id: str, pool: WorkerPool, device: str, on_commands: Callable[[Slot], None]) -> None:
        self.id = id
        self.pool = pool
        self.device = device
        self.pid: int | None = None
        self.ready = False
        self.draining = False
        #: It has stood still for a while, and may or may not go on.
        self.frozen = False
        #: What holds it up, while streams wait behind a call that seems to hang.
        self.hang = ""
        #: The code that it runs, and that a new process here is to run. None takes what is on disk.
        self.deployment: Deployment | None = None
        #: Each slot has its own, because workers run different code while a change rolls out.
        self.recoverable = True
        #: By the key of their assignment.
        self.streams: dict[int, StreamName] = {}
        self.load = WorkerLoad()
        #: It was added without being asked for and has yet to start, so no stream may count on it.
        self.tentative = False
        self.restarts = 0
        self.cpu_seconds = 0.0
        self.methods: dict[str, MethodTotals] = {}
        #: The keys of ended sessions whose states the worker has yet to release. Each still takes a place.
        self._vacating: set[int] = set()
        self._last_key = 0
        self._file_rate: float | None = None
        self._outbox: list[link.Command] = []
        self._on_commands = on_commands

    @property
    def serving(self) -> bool:
        return self.ready and not (self.draining or self.frozen or self.hang)

    @property
    def version(self) -> CodeVersion | None:
        return self.deployment.version if self.deployment else None

    def runs(self, code: CodeVersion) -> bool:
        return self.deployment is not None and self.deployment.version.is_same_code(code)

    @property
    def places_taken(self) -> int:
        return len(self.streams) + len(self._vacating)

    @property
    def is_overloaded(self) -> bool:
        lagging = (each.behind > _UNHEALTHY_LAG_SECONDS for each in self.load.streams.values())
        return self.load.is_behind and sum(lagging) > 1

    # Streams

    def enter(self, name: StreamName, load: StreamLoad) -> int:
        """Begin an assignment, and return its key."""
        self._last_key += 1
        self.streams[self._last_key] = name
        self.load.add(self._last_key, load)
        return self._last_key

    def exit(self, key: int) -> None:
        """End an assignment that the worker has already ended."""
        del self.streams[key]
        self.load.remove(key)

    def evict(self, key: int) -> None:
        """End an assignment that the worker still has. Its place stays taken until `vacated`."""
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
        self.tentative = False
        expected = self.deployment
        is_latest = expected is None or expected is self.pool.deployments.latest
        self._identify(ready.digests, ready.modules)
        self.pool.worker_started(ready.traits, self.deployment if is_latest else None)
        self.load.expect(self.pool.expected_load)

    def note_imports(self, modules: Modules) -> None:
        if (known := self.deployment) is not None and known.changed(modules):
            self._identify(known.digests, known.modules | modules)
        elif known is not None:
            known.add(modules)

    def _identify(self, digests: link.CodeDigests, modules: Modules) -> None:
        expected, in_use = self.deployment, [each.deployment for each in (self, *self.pool.slots)]
        self.deployment = self.pool.deployments.identify(digests, modules, in_use)
        if expected is not None and self.deployment is not expected:
            packages = sorted({name.partition(".")[0] for name in expected.changed(modules)})
            what = "worker %s cannot run version %s, because installed code has changed (%s); it runs %s"
            changed = ", ".join(packages[:10]) or "the handler's"
            logger.error(what, self.id, expected.version, changed, self.version, extra={"worker": self.id})

    def note_report(self, report: link.WorkerReport) -> None:
        self.cpu_seconds = report.cpu_seconds

    def note_usage(self, measured: link.UsageMeasured, cores: float | None) -> None:
        self.load.note(measured, cores)
        self.load.expect(self.pool.expected_load)
        if (rate := self.load.file_rate) != self._file_rate:
            self._file_rate = rate
            self.send(link.LimitFiles(rate))

    def note_activity(self, activity: link.Activity) -> None:
        self.frozen = activity.frozen_seconds >= _FROZEN_SECONDS

    def note_batch(self, ran: link.BatchRan) -> None:
        if (totals := self.methods.get(ran.method)) is None:
            totals = self.methods[ran.method] = MethodTotals()
        totals.batches += 1
        totals.items += ran.size
        totals.seconds += ran.seconds
        if ran.seconds > totals.longest_seconds:
            totals.longest_seconds = ran.seconds

    def drain(self) -> None:
        """Take no more streams, except those that only its code can replay."""
        self.draining = True

    def end_drain(self) -> None:
        """The next process reads the code afresh."""
        self.draining, self.deployment = False, None

    def emptied(self) -> None:
        """Its process has ended."""
        self.ready, self.frozen, self.hang, self.pid = False, False, "", None
        self._outbox, self._file_rate = [], None
        self._vacating.clear()
        self.load.forget_usage()

    def count_restart(self) -> None:
        self.restarts += 1
        self.pool.restarts += 1

    def succeed(self, older: Slot) -> None:
        """Take over the counts of the worker that this one replaces."""
        self.restarts, self.methods = older.restarts, older.methods
        self.count_restart()


class WorkerPool:
    """One handler's slots."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name = name
        self.slots: list[Slot] = []
        #: Unknown until a first worker is ready.
        self.traits: link.Traits | None = None
        #: The streams that need a worker, oldest first.
        self.waiting: dict[StreamName, None] = {}
        self.failed_starts = 0
        self.start_error = ""
        self.restarts = 0
        #: How many real-time streams were refused for its load.
        self.refused = 0
        self.totals = FrameTotals()
        self.deployments = Deployments()
        self._limits = limits

    @property
    def max_streams(self) -> int:
        """For each worker."""
        return (self.traits and self.traits.max_streams) or self._limits.max_streams

    @property
    def sleep_seconds(self) -> float:
        return self.traits.sleep_seconds if self.traits else math.inf

    @property
    def keep_seconds(self) -> float:
        own = self.traits.keep_seconds if self.traits else None
        return self._limits.detached_seconds if own is None else own

    @property
    def workers(self) -> int:
        """A worker and the one that is to replace it have one ID, and count once."""
        return len({slot.id for slot in self.slots if not slot.tentative})

    @property
    def capacity(self) -> int:
        return self.max_streams * self.workers

    @property
    def expected_load(self) -> float:
        """What a new real-time stream will need: as much as the others, or as its handler says if more."""
        totals = [slot.load.totals for slot in self.slots]
        usual = sum(each.needed_usually for each in totals) / (sum(e.measured_real_time for e in totals) or 1)
        return max(usual, self.traits.expected_load if self.traits else 0.0)

    @property
    def typical_load(self) -> float:
        totals = [slot.load.totals for slot in self.slots]
        return sum(each.busy for each in totals) / (sum(each.measured for each in totals) or 1)

    @property
    def is_overloaded(self) -> bool:
        serving = [slot for slot in self.slots if slot.serving]
        return (
            self._limits.max_load < math.inf and bool(serving) and all(each.is_overloaded for each in serving)
        )

    @property
    def placed(self) -> int:
        return sum([len(slot.streams) for slot in self.slots])

    @property
    def healthy(self) -> bool:
        slots = self.slots
        runs = any(slot.ready and not slot.frozen for slot in slots)
        return runs and not any(slot.hang for slot in slots) and not self.is_overloaded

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

    def worker_started(self, traits: link.Traits, latest: Deployment | None) -> None:
        """`latest` is None for a worker that runs older code than others do."""
        self.failed_starts = 0
        if latest is not None:
            self.traits, self.deployments.latest = traits, latest

    def worker_failed_to_start(self, message: str) -> None:
        self.failed_starts += 1
        self.start_error = message

    def wait(self, name: StreamName) -> None:
        self.waiting[name] = None

    def stop_waiting(self, name: StreamName) -> None:
        self.waiting.pop(name, None)

    def with_room(self, code: CodeVersion | None = None) -> list[Slot]:
        return [slot for slot in self.candidates(code) if slot.places_taken < self.max_streams]

    def choose(self, preferred: Slot | None, code: CodeVersion | None, real_time: bool) -> Slot | None:
        """The preferred worker if it can take a stream, else the least loaded that can."""
        able = self.with_room(code)
        if preferred in able or len(able) < 2:
            return preferred if preferred in able else next(iter(able), None)
        typical = self.typical_load
        loads = {slot: slot.load.needed if real_time else slot.load.busy(typical) for slot in able}
        # Admission counts on the least loaded worker for a real-time stream, so no other is as good.
        enough = min(loads.values()) + (0.01 if real_time else _SIMILAR_LOAD)
        return min((slot for slot in able if loads[slot] <= enough), key=lambda slot: slot.places_taken)

    def candidates(self, code: CodeVersion | None) -> list[Slot]:
        """The serving workers, or those that run `code`. If those are all draining, they count too."""
        slots = self.slots if code is None else [slot for slot in self.slots if slot.runs(code)]
        last_resort = code is not None and all(slot.draining for slot in slots)
        return [slot for slot in slots if slot.serving or (last_resort and slot.ready)]

    def is_last_resort(self, slot: Slot, code: CodeVersion | None) -> bool:
        """Whether this slot has the code, and every slot that has it is draining."""
        if code is None or not slot.runs(code):
            return False
        return all(each.draining for each in self.slots if each.runs(code))

    def may_run(self, code: CodeVersion) -> bool:
        """Whether a worker runs this code, or one that is starting may turn out to."""
        can_start = self.failed_starts < MAX_FAILED_STARTS or self.broken
        return any(
            slot.runs(code) if slot.ready else can_start and (slot.deployment is None or slot.runs(code))
            for slot in self.slots
        )

    def after(self, slot: Slot) -> Slot | None:
        """The next serving worker in a ring of them all."""
        serving = [each for each in self.slots if each.serving or each is slot]
        return serving[(serving.index(slot) + 1) % len(serving)] if slot in serving else None
