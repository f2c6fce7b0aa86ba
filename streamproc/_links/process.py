"""A worker in a child process, over a socket pair. Each message is a length and msgpack."""

import asyncio
import itertools
import os
import signal
import socket
import struct
import subprocess
import sys
from typing import cast

from streamproc._links import Owner, arena
from streamproc._protocol import link
from streamproc._protocol.framing import LARGE_BYTES

LENGTH = struct.Struct("<Q")
#: An empty message asks the worker to stop.
STOP = LENGTH.pack(0)
_SOCKET_BUFFER_BYTES = 4 * 2**20
#: A worker that has closed its socket gets this long to exit by itself, so that we learn its status.
_EXIT_SECONDS = 0.05


class ProcessLink(asyncio.Protocol):
    node: str | None = None

    def __init__(self, spec: link.Spec, owner: Owner) -> None:
        self._owner = owner
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._unsent = [LENGTH.pack(len(message := link.encode(spec))), message]
        self._arena = arena.shared()
        #: Kept alive here, so that a block is not reused while the worker may still read it.
        self._loans: dict[int, memoryview] = {}
        self._loan_numbers = itertools.count()
        ours, theirs = socket.socketpair()
        with theirs:
            fds = [theirs.fileno(), *([self._arena.fd] if self._arena else [])]
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            threads = {"OMP_NUM_THREADS": str(spec.threads)} if spec.threads else {}
            # Never a fork, which CUDA does not survive. Its own session keeps Ctrl-C from it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "streamproc._links.child", *map(str, fds)],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=threads | os.environ,
                start_new_session=True,
            )
        loop = asyncio.get_running_loop()
        self._task: asyncio.Task[object] = loop.create_task(
            loop.create_unix_connection(lambda: self, sock=ours)
        )

    def send(self, commands: list[link.Command]) -> None:
        for command in commands:
            if type(command) is link.Frame and len(command.data) >= LARGE_BYTES:
                self._lend(command)
        message = link.encode(commands)
        self._write(LENGTH.pack(len(message)), message)

    def _lend(self, frame: link.Frame) -> None:
        if self._arena is not None and (offset := self._arena.find(frame.data)) is not None:
            number = next(self._loan_numbers)
            self._loans[number] = frame.data
            frame.loan, frame.data = (number, offset, len(frame.data)), memoryview(b"")

    def stop(self) -> None:
        self._write(STOP)

    def kill(self) -> None:
        self._process.kill()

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
        received = self._received
        received += data
        while len(received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            with memoryview(received) as view:
                report = link.decode_report(view[LENGTH.size : end])
            del received[:end]
            for number in report.returned:
                del self._loans[number]
            self._owner.on_report(report)

    def connection_lost(self, exc: Exception | None) -> None:
        self._task = asyncio.get_running_loop().create_task(self._reap())

    async def _reap(self) -> None:
        loop = asyncio.get_running_loop()
        exited = loop.run_in_executor(None, self._process.wait)
        await asyncio.wait([exited], timeout=_EXIT_SECONDS)
        self.kill()
        status = await exited
        self._loans.clear()
        self._owner.on_gone(
            f"it was killed by signal {-status} ({signal.strsignal(-status)})"
            if status < 0
            else f"it exited with status {status}"
        )
