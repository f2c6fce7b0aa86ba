"""The threads and the step loop around a `Worker`. Every kind of link runs its worker through this."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from streamproc._protocol import link
from streamproc._runtime import return_free_memory
from streamproc._worker import gradients, loading
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.command_source import CommandSource, Message, ReadAhead
from streamproc._worker.context import WorkerContext
from streamproc._worker.faults import HANDLER_FAULTS, locate, trace
from streamproc._worker.handover import check_traits, trial_failure
from streamproc._worker.pinning import WorkerCode
from streamproc._worker.thread_pool import ThreadPool
from streamproc._worker.work_queue import WorkQueue
from streamproc._worker.worker import Worker
from streamproc.handler import Handler

#: An idle loop still takes a step this often, so that the activity table shows it to be alive.
_HEARTBEAT_SECONDS = 0.5


class PoisonedDevice(BaseException):
    """Only a new process can use the GPU again."""


class Runner:
    """`run` takes over the calling thread. `send` may be called from others too."""

    def __init__(
        self,
        spec: link.Spec,
        source: CommandSource,
        send: Callable[[link.WorkerReport], None],
        activity_table: ActivityTable,
    ) -> None:
        self._spec, self._source, self._send_report, self._activity_table = spec, source, send, activity_table
        self.code = WorkerCode(spec)
        #: Until the worker is ready, its events go here and not to the router.
        self._trial_events: list[link.Event] | None = []
        self._read_ahead: ReadAhead | None = None
        self._pools = contextlib.ExitStack()
        self._stopping = False
        self._most_tasks_since_trim = 0
        #: An exception from a pool's thread, which the loop raises to end the worker.
        self._fatal: BaseException | None = None

    def run(self, on_loaded: Callable[[Handler], None] = lambda handler: None) -> None:
        try:
            handler = loading.load(self._spec, self.code)
            if self._spec.handover is not None:
                check_traits(handler, self._spec.handover)
        except HANDLER_FAULTS as error:
            return self._report([link.StartFailed(locate(error), trace(error))])
        on_loaded(handler)
        self._gradients = gradients.wanted_by(handler)
        with self._pools, gradients.mode(self._gradients):
            (row := self._activity_table.new_row()).own()
            context = WorkerContext(handler, self._spec, self._send, row, self._new_pool, self._check_device)
            self._worker = Worker(context, time.monotonic, lambda: self._source.wake())
            if context.decodes:
                self._source = self._read_ahead = ReadAhead(self._source, self._apply)
            if self._spec.handover is not None and (failure := self._try(self._spec.handover.trial)):
                return self._report([failure])
            traits = link.Traits(*(getattr(handler, name) for name in link.Traits.__struct_fields__))
            self.code.note_deployed()
            self._trial_events = None
            self._report([link.WorkerReady(os.getpid(), traits, self.code.digests, self.code.unreported())])
            while self._worker.tasks or not self._stopping:
                self._step(self._worker)

    def _try(self, trial: list[link.Command]) -> link.StartFailed | None:
        assert self._trial_events is not None
        self._worker.receive(trial)
        while self._worker.tasks:
            self._step(self._worker)
        failure = trial_failure(trial, self._trial_events)
        trial.clear()  # it holds a snapshot
        return failure

    def _step(self, worker: Worker) -> None:
        due, began = worker.seconds_until_due(), time.monotonic()
        messages = self._source.receive(_HEARTBEAT_SECONDS if due is None else min(due, _HEARTBEAT_SECONDS))
        if due != 0:
            worker.meter.waited += time.monotonic() - began
        if began >= worker.meter.due_at:
            self._report_usage(worker)
        for message in messages:
            self._apply(message)
        if self._fatal is not None:
            raise self._fatal
        if len(worker.tasks) >= self._most_tasks_since_trim:
            self._most_tasks_since_trim = len(worker.tasks)
        elif due is None and not messages and worker.is_idle:
            self._most_tasks_since_trim = len(worker.tasks)
            return_free_memory()
        gradients.apply_pending()
        if worker.advance() and (batch := worker.next_batch()):
            if self._read_ahead is None:
                worker.run(batch)
            else:
                with self._read_ahead:
                    worker.run(batch)
            worker.finish(batch)

    def _report_usage(self, worker: Worker) -> None:
        measured = worker.meter.report(time.monotonic(), time.process_time(), self._spec.device)
        if self._trial_events is None:
            self._report([measured])

    def _apply(self, message: Message) -> None:
        if message is None:
            self._stopping = True
            message = [link.Release(key) for key in self._worker.tasks]
        self._worker.receive(message)

    def _send(self, events: list[link.Event]) -> None:
        if self._trial_events is not None:
            self._trial_events += events
            return
        # The router has to know of a module before it hears of a result that the module took part in.
        if len(sys.modules) != self.code.module_count and (modules := self.code.unreported()):
            events.insert(0, link.ModulesImported(modules))
        self._send_report(link.WorkerReport(events, time.process_time()))

    def _report(self, events: list[link.Event]) -> None:
        self._send_report(link.WorkerReport(events, time.process_time()))

    def _new_pool(self, name: str, queue: WorkQueue) -> ThreadPool:
        pool = ThreadPool(self._activity_table, self._check_device, self._fail, name, queue, self._gradients)
        self._pools.callback(pool.close)
        return pool

    def _fail(self, error: BaseException) -> None:
        self._fatal = error
        self._source.wake()

    def _check_device(self) -> None:
        """Called after any exception in the handler, since a GPU error can leave CUDA unusable."""
        torch = sys.modules.get("torch")
        if torch is None or not self._spec.device.startswith("cuda"):
            return
        try:
            torch.zeros(1, device=self._spec.device).add_(1).item()
        except torch.OutOfMemoryError:
            pass
        except RuntimeError as error:
            raise PoisonedDevice(f"{self._spec.device} no longer works: {error}") from error
