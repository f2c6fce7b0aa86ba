"""The threads and the step loop around a `Worker`. Every kind of link runs its worker through this."""

import contextlib
import faulthandler
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from streamproc._protocol import link
from streamproc._worker import loading
from streamproc._worker.faults import HANDLER_FAULTS, locate, trace
from streamproc._worker.host import Host
from streamproc._worker.worker import Worker

#: For `run_in_thread`, whose work mostly waits.
_THREADS = 32


class PoisonedDevice(BaseException):
    """Only a new process can use the GPU again."""


class Runner:
    """`run` takes over the calling thread. `deliver` and `stop` are for any other."""

    def __init__(self, spec: link.Spec, send: Callable[[link.Report], None]) -> None:
        self._spec = spec
        self._send_report = send
        self._inbox: deque[list[link.Command]] = deque()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        # Set, and free to take, only while a batch runs for a handler that decodes.
        self._decoding_worker: Worker | None = None
        self._busy = threading.Lock()
        self._busy.acquire()

    def deliver(self, commands: list[link.Command]) -> None:
        self._inbox.append(commands)
        # So that the next frames are decoded while the model runs.
        if self._decoding_worker is not None and self._busy.acquire(blocking=False):
            try:
                self._read_inbox(self._decoding_worker)
            finally:
                self._busy.release()
        self._wake()

    def stop(self) -> None:
        """Make `run` release every state and return."""
        self._stopping = True
        self._wake()

    def run(self) -> None:
        try:
            handler = loading.load(self._spec)
        except HANDLER_FAULTS as error:
            return self._send([link.StartFailed(locate(error), trace(error))])
        with (
            ThreadPoolExecutor(self._spec.threads or os.cpu_count(), "decode") as decoders,
            ThreadPoolExecutor(_THREADS, "handler") as threads,
        ):
            host = Host(handler, self._spec, self._send, decoders, threads)
            worker = Worker(host, time.monotonic, self._wake)
            self._decoding_worker = worker if host.decodes else None
            traits = link.Traits(handler.window, handler.max_streams, handler.lossless, handler.recoverable)
            self._send([link.Ready(os.getpid(), traits)])
            while not self._stopping:
                self._step(worker)
            while worker.tasks:
                worker.receive([link.Drop(key) for key in worker.tasks])
                self._step(worker)

    def _step(self, worker: Worker) -> None:
        self._limit_time(self._spec.max_call_seconds)
        self._read_inbox(worker)
        if not worker.advance():
            return
        if batch := worker.next_batch():
            self._limit_time(self._spec.max_call_seconds)
            self._busy.release()
            batch.run(time.monotonic, self._check_device)
            self._busy.acquire()
            worker.finish(batch)
        elif (seconds := worker.seconds_until_due()) != 0 and (worker.tasks or not self._stopping):
            self._limit_time(None)
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=seconds)

    def _read_inbox(self, worker: Worker) -> None:
        while self._inbox:
            worker.receive(self._inbox.popleft())

    def _wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def _send(self, events: list[link.Event]) -> None:
        self._send_report(link.Report(events, time.process_time()))

    def _limit_time(self, seconds: float | None) -> None:
        # faulthandler's watchdog needs no GIL, and prints where the worker hung before it exits.
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
        elif self._spec.max_call_seconds:
            faulthandler.cancel_dump_traceback_later()

    def _check_device(self) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not self._spec.device.startswith("cuda"):
            return
        try:
            torch.zeros(1, device=self._spec.device).add_(1).item()
        except torch.OutOfMemoryError:
            pass
        except RuntimeError as error:
            raise PoisonedDevice(f"{self._spec.device} no longer works: {error}") from error
