"""The program that a worker process runs."""

import contextlib
import faulthandler
import functools
import gc
import mmap
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections import deque
from typing import NoReturn

from streamproc._links import arena
from streamproc._links.pipe import LENGTH, framed
from streamproc._links.spawn import RECORD_STACKS, SHOW_STACKS
from streamproc._protocol import link
from streamproc._runtime import keep_large_buffers, take_turns
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.command_source import Message
from streamproc._worker.loading import has_background_calls
from streamproc._worker.runner import Runner
from streamproc.handler import Handler

_READ_BYTES = 2**20
#: How long a background call waits for the GIL each time that it needs it, in place of Python's 5 ms.
_SWITCH_SECONDS = 0.0002


class ServerPipe:
    """The worker's end of the socket. The process ends when the server's end closes."""

    def __init__(self, fd: int, arena_fd: int | None = None) -> None:
        if arena_fd is not None:
            self._shared = mmap.mmap(arena_fd, 0, access=mmap.ACCESS_READ)
            os.close(arena_fd)
        self._returned: deque[int] = deque()
        # `dup` gives the low descriptor that `select` needs. `poll` cannot wait for less than a millisecond.
        self._socket = socket.socket(fileno=os.dup(fd))
        os.close(fd)
        self._fd = self._socket.fileno()
        self._sending = threading.Lock()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        # A handler's forked child must not keep the socket open after the worker has died.
        os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_RDWR), self._fd))
        threading.Thread(target=self._exit_with_server, name="server-exit", daemon=True).start()

    def _exit_with_server(self) -> None:
        """This needs its own thread, since nothing reads the socket while a handler loads or a model runs."""
        hung_up = select.poll()
        hung_up.register(self._socket, select.POLLHUP)
        hung_up.poll()
        _exit(None)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b"!")

    def receive(self, seconds: float | None) -> list[Message]:
        ready, _, _ = select.select((self._fd, self._wake_reader), (), (), seconds and min(seconds, 3600))
        if self._wake_reader in ready:
            os.read(self._wake_reader, 4096)
        if self._fd not in ready:
            return []
        return list(map(self._commands, self.read()))

    def read(self) -> list[memoryview]:
        """The messages that have begun to arrive; at least one."""
        data, at, messages = memoryview(self._read(_READ_BYTES, 0)), 0, []

        def take(size: int) -> memoryview:
            nonlocal at
            part, at = data[at : at + size], at + size
            while len(part) < size:
                part = memoryview(b"".join((part, self._read(size - len(part), socket.MSG_WAITALL))))
            return part

        while at < len(data):
            messages.append(take(LENGTH.unpack(take(LENGTH.size))[0]))
        return messages

    def _read(self, size: int, flags: int) -> bytes:
        try:
            return self._socket.recv(size, flags) or _exit(None)
        except OSError:
            _exit(None)

    def _commands(self, message: memoryview) -> Message:
        if not message:
            return None
        commands: list[link.Command] = link.decode_commands(message)
        for command in commands:
            if type(command) is link.RunFrame and command.loan is not None:
                number, offset, length = command.loan
                give_back = functools.partial(self._returned.append, number)
                command.data = arena.view(self._shared, offset, length, give_back)
        return commands

    def send(self, report: link.WorkerReport) -> None:
        try:
            with self._sending:
                while self._returned:
                    report.returned.append(self._returned.popleft())
                self._socket.sendall(framed(report))
        except OSError:
            _exit(None)


def _exit(status: int | None) -> NoReturn:
    """A status of None means that the server is gone, so the handler's child processes are killed too."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    if status is None:
        os.killpg(0, signal.SIGKILL)
    # Threads that a handler left running must not keep the process alive.
    os._exit(status or 0)


def _tune_interpreter(handler: Handler) -> None:
    # Libraries and the model are never freed, and a garbage collection that walked them would stall streams.
    gc.collect()
    gc.freeze()
    if has_background_calls(handler):
        sys.setswitchinterval(_SWITCH_SECONDS)


def main() -> None:
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS, chain=True)
    keep_large_buffers()
    take_turns()
    # The working folder comes last, so that a handler's module is found there but shadows no library.
    sys.path.append(os.getcwd())
    socket_fd, table_fd, *arena_fd = map(int, sys.argv[1:])
    server, table = ServerPipe(socket_fd, *arena_fd), ActivityTable(mmap.mmap(table_fd, 0))
    os.set_inheritable(table_fd, False)
    os.lseek(table_fd, 0, os.SEEK_END)
    faulthandler.register(RECORD_STACKS, table_fd)
    # Nothing follows the spec until the worker has said that it is ready.
    runner = Runner(link.decode_spec(server.read()[0]), server, server.send, table)
    runner.code.install()
    try:
        runner.run(on_loaded=_tune_interpreter)
    except BaseException:
        traceback.print_exc()
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main()
