"""A worker on a thread of this process, for the embedded client."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any

from streamproc._links import LinkListener
from streamproc._links.watchdog import running_on
from streamproc._protocol import link
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.command_source import Mailbox
from streamproc._worker.faults import describe
from streamproc._worker.runner import Runner

#: Past this the worker waits for the event loop, as one in a process waits for its socket.
_REPORTS_IN_FLIGHT = 64


class ThreadLink:
    node: str | None = None

    def __init__(self, spec: link.Spec, listener: LinkListener) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener: LinkListener | None = listener
        self._mailbox = Mailbox()
        self._activity_table = ActivityTable()
        self._room = threading.Semaphore(_REPORTS_IN_FLIGHT)
        self._runner = Runner(spec, self._mailbox, self._send_report, self._activity_table)
        threading.Thread(target=self._run, name=f"streamproc-{spec.name}", daemon=True).start()

    def send(self, commands: list[link.Command]) -> None:
        self._mailbox.put([commands])

    def stop(self) -> None:
        self._mailbox.put([None])

    def ask_for_stacks(self) -> None:
        """Nothing watches a worker on a thread, so nothing asks."""

    def kill(self) -> None:
        """A thread cannot be killed, so it is told to stop and no longer listened to."""
        self._mailbox.put([None])
        self._call(self._gone, "it was abandoned")

    def _run(self) -> None:
        reason = "it stopped"
        try:
            self._runner.run()
        except BaseException as error:
            reason = describe(error)
        self.stop()  # ends the thread that reads ahead
        self._call(self._gone, reason)

    def _call(self, fn: Callable[[Any], None], argument: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(fn, argument)

    def _send_report(self, report: link.WorkerReport) -> None:
        while not self._room.acquire(timeout=1):
            if self._loop.is_closed():
                return
        self._call(self._report, report)

    def _report(self, report: link.WorkerReport) -> None:
        self._room.release()
        if self._listener is not None:
            self._listener.on_report(report)

    def _gone(self, reason: str) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.on_gone(reason, running_on(self._activity_table))
