"""A worker in a child process of the server."""

import asyncio
import functools
import itertools
from typing import cast

from streamproc._links import LinkListener, Placement, arena, pipe
from streamproc._links.spawn import WorkerProcess
from streamproc._links.watchdog import POLL_SECONDS
from streamproc._protocol import link
from streamproc._protocol.framing import LARGE_BYTES

#: A worker that has closed its socket gets this long to exit by itself, so that we learn its status.
_EXIT_SECONDS = 0.05


def placement(devices: list[str], cores: int) -> Placement:
    shared = arena.create()
    launch = functools.partial(ProcessLink, shared)
    return Placement(launch, devices, cores, shared.allocate if shared else None)


class ProcessLink(asyncio.Protocol):
    node: str | None = None

    def __init__(self, shared: arena.Arena | None, spec: link.Spec, listener: LinkListener) -> None:
        self._listener = listener
        self._transport: asyncio.Transport | None = None
        self._reports = pipe.ReportReader()
        self._unsent = [pipe.framed(spec)]
        self._arena = shared
        #: The frames that the worker reads from the arena. Holding them keeps their blocks from being reused.
        self._loans: dict[int, memoryview] = {}
        self._loan_numbers = itertools.count()
        self._process = WorkerProcess(spec, fds=[shared.fd] if shared else [])
        self._loop = loop = asyncio.get_running_loop()
        self._poll_timer = loop.call_later(POLL_SECONDS, self._poll)
        self._task: asyncio.Task[object] = loop.create_task(
            loop.create_unix_connection(lambda: self, sock=self._process.socket)
        )

    def send(self, commands: list[link.Command]) -> None:
        for command in commands:
            if type(command) is link.RunFrame and len(command.data) >= LARGE_BYTES:
                self._lend(command)
        self._write(pipe.framed(commands))

    def _lend(self, frame: link.RunFrame) -> None:
        if self._arena is not None and (offset := self._arena.find(frame.data)) is not None:
            number = next(self._loan_numbers)
            self._loans[number] = frame.data
            frame.loan, frame.data = (number, offset, len(frame.data)), memoryview(b"")

    def stop(self) -> None:
        self._write(pipe.STOP)

    def ask_for_stacks(self) -> None:
        self._process.ask_for_stacks()

    def kill(self) -> None:
        self._process.kill()

    def _poll(self) -> None:
        self._poll_timer = self._loop.call_later(POLL_SECONDS, self._poll)
        if not self._process.must_be_killed:
            self._listener.on_activity(self._process.poll())
        elif self._transport is not None:
            self._transport.abort()  # the worker has had one poll's time to print its stacks

    def _write(self, *parts: bytes) -> None:
        if self._transport is None:
            self._unsent += parts
        elif not self._transport.is_closing():
            self._transport.writelines(parts)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._write(*self._unsent)
        self._unsent = []

    def data_received(self, data: bytes) -> None:
        for report in self._reports.feed(data):
            for number in report.returned:
                del self._loans[number]
            self._listener.on_report(report)

    def connection_lost(self, exc: Exception | None) -> None:
        self._poll_timer.cancel()
        self._task = self._loop.create_task(self._reap())

    async def _reap(self) -> None:
        reason, running = await asyncio.to_thread(self._process.reap, _EXIT_SECONDS)
        self._loans.clear()
        self._listener.on_gone(reason, running)
