"""Drives the streams' coroutines and turns their awaits into batches. No I/O."""

from collections import deque
from collections.abc import Callable
from typing import Any

from streamproc._calls import BatchCall, ThreadCall
from streamproc._protocol import link
from streamproc._worker.batcher import Batch, Batcher, Call, Method
from streamproc._worker.context import WorkerContext
from streamproc._worker.faults import FOREIGN_AWAIT, HANDLER_FAULTS
from streamproc._worker.groups import Groups
from streamproc._worker.quarantine import Quarantine
from streamproc._worker.scheduler import Scheduler
from streamproc._worker.task import IDLE, SLICE, TRIAL, StreamTask
from streamproc._worker.work_queue import Executor, Tenant, Work

#: Handler code runs for about this long before results leave and commands are read.
SLICE_SECONDS = 0.005


class Worker:
    """A step is `advance`, `next_batch`, `run` and `finish`.

    `receive` runs none of the handler's code, so it may also be called during `run`.
    """

    def __init__(self, host: WorkerContext, clock: Callable[[], float], wake: Callable[[], None]) -> None:
        self.tasks: dict[int, StreamTask] = {}
        self._host, self._clock, self._wake = host, clock, wake
        self._batcher: Batcher[StreamTask] = Batcher()
        self._groups = Groups()
        self._turns = Scheduler()
        self._trials = Quarantine(self.tasks, host.pools, self._schedule)
        #: One thread for each background method.
        self._lanes: dict[Method, Executor] = {}
        #: Appended to by other threads.
        self._work_done: deque[tuple[StreamTask, Work]] = deque()
        self._batches_done: deque[Batch[StreamTask]] = deque()
        self._waiting_for_batch = 0
        self._now = self._slice_ends = 0.0

    def receive(self, commands: list[link.Command]) -> None:
        self._now = self._clock()
        for command in commands:
            if type(command) is link.OpenStream:
                self.tasks[command.key] = StreamTask(self._host, command)
                self._schedule(self.tasks[command.key])
            elif (task := self.tasks.get(command.key)) is not None and task.receive(command):
                self._turns.add(task, self._now)

    def advance(self) -> bool:
        """Resume the streams that can go on. False if time ran out before each had its turn."""
        turns, trials, row = self._turns, self._trials, self._host.row
        self._now = self._clock()
        self._hear_from_threads()
        if trials.accused or trials.waiting:
            trials.update(self._now)
        if not turns.round:
            turns.begin_round(self._now)
        now = self._now = self._clock()
        self._slice_ends = now + SLICE_SECONDS
        while task := turns.take(now):
            if trials.accused and trials.holds(task):
                continue
            if task.cost > SLICE_SECONDS:
                self._host.flush()  # no result waits for a long turn
            row.show(link.TURN, task.key, task.seq)
            self._resume(task)
            started = now
            now = self._now = self._clock()
            turns.spent(task, now - started, now)
            if turns.round and (now >= self._slice_ends or self._batches_done):
                break
        row.clear()
        if self._host.outbox or now >= (self._host.flush_at or now):
            self._host.flush()
        if self._lanes and turns.round:
            self._start_in_background(full_only=True)
        return not turns.round

    def next_batch(self) -> Batch[StreamTask] | None:
        """The batch for this thread to run. Those of background methods are started here."""
        if self._lanes:
            self._start_in_background(full_only=False)
        group = self._groups.size(len(self.tasks))
        return self._batcher.take(self._now, self._everyone_waits, only=self._trials.accused, group=group)

    def run(self, batch: Batch[StreamTask]) -> None:
        self._host.flush()
        task = batch.sole_owner
        self._host.row.show(link.BATCH, *((task.key, task.seq) if task else (link.SEVERAL, 0)))
        batch.run(self._clock, self._host.check_device)
        self._host.row.clear()

    def finish(self, batch: Batch[StreamTask]) -> None:
        self._batcher.finished(batch)
        self._host.outbox += batch.ran
        seconds, now = sum([ran.seconds for ran in batch.ran]), self._clock()
        if not batch.method.background:
            self._groups.note_call(seconds, now)
        for call in batch.calls:
            task = call.owner
            task.seconds += seconds
            if not call.missing:
                self._turns.add(task, now)
            elif call.error is not None or task.interrupted:
                # Now, or in the background the rest of its items would start before it has its turn.
                self._batcher.withdraw(call)
                self._turns.add(task, now)

    def seconds_until_due(self) -> float | None:
        """How long there is nothing to do, unless a command arrives or a thread returns."""
        if self._turns or self._work_done or self._batches_done:
            return 0.0
        now, trials = self._clock(), self._trials
        due = self._batcher.due_at(self._everyone_waits, only=trials.accused)
        for other in trials.due_at(now), self._host.flush_at:
            if other is not None:
                due = other if due is None else min(due, other)
        return None if due is None else max(0.0, due - now)

    def rested(self, seconds: float) -> None:
        """It has just waited this long for something to do."""
        self._groups.note_rest(seconds)

    @property
    def _everyone_waits(self) -> bool:
        return self._waiting_for_batch == len(self.tasks)

    def _schedule(self, task: StreamTask) -> None:
        self._turns.add(task, self._now)

    # Threads

    def _hear_from_threads(self) -> None:
        while self._work_done:
            task, work = self._work_done.popleft()
            if task.waits_for is work:
                self._schedule(task)
        while self._batches_done:
            self.finish(batch := self._batches_done.popleft())
            # The device gets its next batch before any Python runs, unless that would split the streams
            # into groups that take turns with batches half empty.
            more_to_come = bool(self._turns.round) or any(call.owner.will_call_again for call in batch.calls)
            self._start_in_background(full_only=more_to_come)

    def _start_in_background(self, full_only: bool) -> None:
        while batch := self._batcher.take(
            self._now, self._everyone_waits, only=self._trials.accused, background=True, full_only=full_only
        ):
            self._start_batch(batch)

    def _start_batch(self, batch: Batch[StreamTask]) -> None:
        def done(_: object) -> None:
            self._batches_done.append(batch)
            self._wake()

        task = batch.sole_owner
        tenant, seq = (task.tenant, task.seq) if task else (Tenant(link.SEVERAL, ""), 0)
        work = Work(link.BATCH, tenant, seq, batch.run, self._clock, self._host.check_device)
        work.add_done_callback(done)
        self._lanes[batch.method].submit(work)

    def _watch(self, task: StreamTask, work: Work) -> None:
        def done(work: Any) -> None:
            self._work_done.append((task, work))
            self._wake()

        task.waits_for = work
        work.add_done_callback(done)

    # One turn

    def _resume(self, task: StreamTask) -> None:
        """Run the task until it waits for something."""
        if type(task.waits_for) is Call and task.waits_for.running:
            return  # a batch may be using its state, and `finish` brings it back
        value, error = self._collect(task)
        if task.interrupted:
            error = task.interrupt()
        while True:
            try:
                awaited = task.coroutine.send(value) if error is None else task.coroutine.throw(error)
            except StopIteration:
                del self.tasks[task.key]
                return
            value, error = None, None
            if awaited is SLICE and self._clock() < self._slice_ends:
                continue
            try:
                return self._park(task, awaited)
            except HANDLER_FAULTS as raised:
                error = raised

    def _collect(self, task: StreamTask) -> tuple[Any, BaseException | None]:
        """What the task waited for: a value or an exception."""
        waited, task.waits_for = task.waits_for, None
        if type(waited) is Call:
            self._waiting_for_batch -= 1
            if waited.missing:
                self._batcher.withdraw(waited)
            return waited.outputs, waited.error
        if type(waited) is Work and waited.done() and not waited.cancelled():
            error = waited.exception()
            return None if error else waited.result(), error
        return None, None

    def _park(self, task: StreamTask, awaited: Any) -> None:
        if type(awaited) is BatchCall:
            method = awaited.method
            if method.background and method not in self._lanes:
                self._lanes[method] = self._host.add_pool(method.name, size=1, spare=0)
            task.awaited = True
            task.calls += 1
            task.waits_for = self._batcher.add(
                task, task.space, method, awaited.items, self._now, task.crashes > 0
            )
            self._waiting_for_batch += 1
        elif awaited is IDLE:
            task.waits_for = awaited
        elif awaited is SLICE:
            self._schedule(task)
        elif awaited is TRIAL:
            task.waits_for = awaited
            self._trials.waiting[task] = self._now
        elif type(awaited) is ThreadCall:
            task.awaited = True
            # Either way, the thread's partials cannot overtake what is in the outbox.
            if task.in_bulk and all(_can_wait(event, task) for event in self._host.outbox):
                self._host.defer(self._now)
            else:
                self._host.flush()
            work = Work(link.THREAD, task.tenant, task.seq, awaited.fn, *awaited.args)
            self._watch(task, self._host.start(work))
        elif type(awaited) is Work:
            self._watch(task, awaited)
        else:
            raise TypeError(FOREIGN_AWAIT)


def _can_wait(event: link.Event, task: StreamTask) -> bool:
    return type(event) is link.BatchRan or (type(event) is link.FrameDone and event.key == task.key)
