"""The threads and the step loop around a `Worker`. Every kind of link runs its worker through this."""

import contextlib
import faulthandler
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from streamproc._protocol import link
from streamproc._worker import loading
from streamproc._worker.faults import HANDLER_FAULTS, locate, trace
from streamproc._worker.host import Host
from streamproc._worker.sources import Message, ReadAhead, Source
from streamproc._worker.worker import Worker

#: For `run_in_thread`, whose work mostly waits.
_THREADS = 32


class PoisonedDevice(BaseException):
    """Only a new process can use the GPU again."""


class Runner:
    """`run` takes over the calling thread. `send` may be called from others too."""

    def __init__(self, spec: link.Spec, source: Source, send: Callable[[link.Report], None]) -> None:
        self._spec = spec
        self._source = source
        self._send_report = send
        self._model_call: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self._stopping = False

    def run(self, on_loaded: Callable[[], None] = lambda: None) -> None:
        try:
            handler = loading.load(self._spec)
        except HANDLER_FAULTS as error:
            return self._send([link.StartFailed(locate(error), trace(error))])
        on_loaded()
        with (
            ThreadPoolExecutor(self._spec.threads or os.cpu_count(), "decode") as decoders,
            ThreadPoolExecutor(_THREADS, "handler") as threads,
        ):
            host = Host(handler, self._spec, self._send, decoders, threads)
            self._worker = Worker(host, time.monotonic, lambda: self._source.wake())
            if host.decodes:
                self._source = self._model_call = ReadAhead(self._source, self._take)
            traits = link.Traits(handler.window, handler.max_streams, handler.lossless, handler.recoverable)
            self._send([link.Ready(os.getpid(), traits)])
            while self._worker.tasks or not self._stopping:
                self._step(self._worker)

    def _step(self, worker: Worker) -> None:
        self._limit_time(None)
        for message in self._source.receive(worker.seconds_until_due()):
            self._take(message)
        self._limit_time(self._spec.max_call_seconds)
        if worker.advance() and (batch := worker.next_batch()):
            self._limit_time(self._spec.max_call_seconds)
            with self._model_call:
                batch.run(time.monotonic, self._check_device)
            worker.finish(batch)

    def _take(self, message: Message) -> None:
        if message is None:
            self._stopping = True
            message = [link.Drop(key) for key in self._worker.tasks]
        self._worker.receive(message)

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
