"""Drives the streams' coroutines and turns their awaits into batches. No I/O."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from streamproc._calls import BatchCall, ThreadCall
from streamproc._protocol import link
from streamproc._worker.batch_outputs import Ambiguous
from streamproc._worker.batcher import Batch, Batcher, Call, Method
from streamproc._worker.context import WorkerContext
from streamproc._worker.faults import FOREIGN_AWAIT, HANDLER_FAULTS
from streamproc._worker.quarantine import Quarantine
from streamproc._worker.scheduler import Scheduler
from streamproc._worker.task import IDLE, QUARANTINE, SLICE, StreamTask
from streamproc._worker.throttle import FileThrottle
from streamproc._worker.usage import UsageMeter
from streamproc._worker.work_queue import Executor, Tenant, Work

#: Handler code runs for about this long before results leave and commands are read.
SLICE_SECONDS = 0.005


class Worker:
    """A step is `advance`, `next_batch`, `run` and `finish`.

    `receive` runs none of the handler's code, so it may also be called during `run`.
    """

    def __init__(
        self,
        context: WorkerContext,
        clock: Callable[[], float],
        wake: Callable[[], None],
        has_router: bool = True,
    ) -> None:
        self.tasks: dict[int, StreamTask] = {}
        self._context, self._clock, self._wake = context, clock, wake
        self._batcher: Batcher[StreamTask] = Batcher(can_run_again=has_router and context.handler.recoverable)
        self._scheduler = Scheduler()
        self._quarantine = Quarantine(self.tasks, context.pools, self._schedule)
        self._throttle = FileThrottle(self._schedule)
        self.meter = UsageMeter(self.tasks, clock())
        #: One thread for each background method.
        self._background_pools: dict[Method, Executor] = {}
        #: Appended to by other threads.
        self._work_done: deque[tuple[StreamTask, Work]] = deque()
        self._batches_done: deque[Batch[StreamTask]] = deque()
        #: How many tasks are awaiting a batched call.
        self._waiting_for_batch = 0
        self._now = self._slice_ends = 0.0

    def receive(self, commands: list[link.Command]) -> None:
        self._now = self._clock()
        for command in commands:
            if type(command) is link.OpenStream:
                self.tasks[command.key] = StreamTask(self._context, command, self._clock)
                self._schedule(self.tasks[command.key])
            elif isinstance(command, link.LimitFiles):
                self._throttle.set_rate(command.rate, self._now)
            elif (task := self.tasks.get(command.key)) is not None and task.receive(command):
                self._scheduler.add(task, self._now)

    def advance(self) -> bool:
        """Resume the streams that can go on. Returns False if the time slice ended first."""
        scheduler, quarantine, row = self._scheduler, self._quarantine, self._context.row
        throttle = self._throttle
        self._now = self._clock()
        if self._work_done or self._batches_done:
            self._collect_from_threads()
        if quarantine.isolated or quarantine.waiting:
            quarantine.update(self._now)
        if throttle.rate is not None:
            throttle.update(self._now, self.meter.efficient_size)
        if not scheduler.round:
            scheduler.begin_round(self._now)
        now = self._now = self._clock()
        self._slice_ends = now + SLICE_SECONDS
        while scheduler.round and (task := scheduler.take(now)):
            if quarantine.isolated and quarantine.holds_back(task):
                continue
            if throttle.rate is not None and throttle.holds_back(task, now):
                continue
            if task.cost > SLICE_SECONDS:
                self._context.flush()  # so that finished results do not wait for this long turn
            row.show(link.TURN, task.key, task.seq)
            self._resume(task)
            started = now
            now = self._now = self._clock()
            scheduler.note_turn(task, now - started, now)
            if scheduler.round and (now >= self._slice_ends or self._batches_done):
                break
        row.clear()
        if self._context.outbox or now >= (self._context.flush_at or math.inf):
            self._context.flush()
        if self._background_pools and scheduler.round:
            self._start_in_background(full_only=True)
        return not scheduler.round

    def next_batch(self) -> Batch[StreamTask] | None:
        """The batch for this thread to run. Those of background methods are started here."""
        if not self._waiting_for_batch:
            return None
        if self._background_pools:
            self._start_in_background(full_only=False)
        return self._batcher.take(self._now, self._everyone_waits, only=self._quarantine.isolated)

    def run(self, batch: Batch[StreamTask]) -> None:
        self._context.flush()
        task = batch.sole_owner
        self._context.row.name_method(batch.method.name)
        self._context.row.show(
            link.BATCH, *((task.key, task.seq) if task else (link.SEVERAL, len(batch.calls)))
        )
        batch.run(self._clock, self._context.check_device)
        self._context.row.clear()

    def finish(self, batch: Batch[StreamTask]) -> None:
        self._batcher.finished(batch)
        self._context.outbox += batch.ran
        self.meter.note_batch(batch)
        now, share = self._clock(), batch.seconds / len(batch.slots)
        for call, _ in batch.slots:
            call.task.work += share
            if call.task.stream._optional:
                call.task.optional_work += share
        for call in batch.calls:
            task = call.task
            task.seconds += batch.seconds
            if task.stopwatch is not None:
                task.stopwatch.note_batch(batch.method.name, len(batch.slots), batch.started, batch.ended)
            if type(call.error) is Ambiguous:
                task.give_back()
            if not call.missing:
                self._scheduler.add(task, now)
            elif call.error is not None or task.interrupted:
                # Withdraw its other items now, or a background batch could take them before its next turn.
                self._batcher.withdraw(call)
                self._scheduler.add(task, now)

    def seconds_until_due(self) -> float | None:
        """How long there is nothing to do, unless a command arrives or a thread returns."""
        if self._scheduler.ready or self._scheduler.round or self._work_done or self._batches_done:
            return 0.0
        now, quarantine = self._clock(), self._quarantine
        times = [self._context.flush_at]
        if self._waiting_for_batch:
            times.append(self._batcher.due_at(self._everyone_waits, only=quarantine.isolated))
        if self._throttle.held:
            times.append(self._throttle.due_at())
        if quarantine.isolated or quarantine.waiting:
            times.append(quarantine.due_at(now))
        return min([max(0.0, due - now) for due in times if due is not None], default=None)

    @property
    def is_idle(self) -> bool:
        return all(task.waits_for is IDLE for task in self.tasks.values())

    @property
    def _everyone_waits(self) -> bool:
        return self._waiting_for_batch == len(self.tasks)

    def _schedule(self, task: StreamTask) -> None:
        self._scheduler.add(task, self._now)

    # Threads

    def _collect_from_threads(self) -> None:
        while self._work_done:
            task, work = self._work_done.popleft()
            if task.waits_for is work:
                self._schedule(task)
        while self._batches_done:
            self.finish(batch := self._batches_done.popleft())
            # Start the device's next batch before resuming any stream. If more items are about to come, start
            # only a full one, or the streams would split into two halves that alternate in small batches.
            calls_again = any(call.task.will_call_again for call in batch.calls)
            self._start_in_background(full_only=calls_again or bool(self._scheduler.round))

    def _start_in_background(self, full_only: bool) -> None:
        while batch := self._batcher.take(
            self._now,
            self._everyone_waits,
            only=self._quarantine.isolated,
            background=True,
            full_only=full_only,
        ):
            self._start_batch(batch)

    def _start_batch(self, batch: Batch[StreamTask]) -> None:
        def done(_: object) -> None:
            self._batches_done.append(batch)
            self._wake()

        task = batch.sole_owner
        tenant, seq = (task.tenant, task.seq) if task else (Tenant(link.SEVERAL, ""), len(batch.calls))
        work = Work(link.BATCH, tenant, seq, batch.run, self._clock, self._context.check_device)
        work.method = batch.method.name
        work.add_done_callback(done)
        self._background_pools[batch.method].submit(work)

    def _wait_for_work(self, task: StreamTask, work: Work) -> None:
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
                self.meter.note_ended(task)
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
            if method.background and method not in self._background_pools:
                self._background_pools[method] = self._context.add_pool(method.name, size=1, spare=0)
            task.awaited = True
            task.calls += 1
            task.waits_for = self._batcher.add(
                task, task.space, method, awaited.items, self._now, task.crashes > 0 and task.needs_own_batch
            )
            self._waiting_for_batch += 1
        elif awaited is IDLE:
            task.waits_for = awaited
        elif awaited is SLICE:
            self._schedule(task)
        elif awaited is QUARANTINE:
            task.waits_for = awaited
            self._quarantine.waiting[task] = self._now
        elif type(awaited) is ThreadCall:
            task.awaited = True
            # The outbox is deferred or sent first, so that the thread's partials cannot overtake it.
            if task.in_bulk and all(_can_wait(event, task) for event in self._context.outbox):
                self._context.defer(self._now)
            else:
                self._context.flush()
            work = Work(link.THREAD, task.tenant, task.seq, awaited.fn, *awaited.args)
            self._wait_for_work(task, self._context.start(work))
        elif type(awaited) is Work:
            self._wait_for_work(task, awaited)
        else:
            raise TypeError(FOREIGN_AWAIT)


def _can_wait(event: link.Event, task: StreamTask) -> bool:
    is_own = isinstance(event, link.FrameDone | link.FrameTimed) and event.key == task.key
    return is_own or type(event) is link.BatchRan
