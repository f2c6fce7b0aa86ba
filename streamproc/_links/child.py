"""The program that a worker process runs."""

import contextlib
import ctypes
import faulthandler
import functools
import mmap
import os
import signal
import socket
import sys
import threading
import traceback
from collections import deque
from typing import NoReturn

from streamproc._links import arena
from streamproc._links.process import LENGTH
from streamproc._protocol import link
from streamproc._runtime import keep_large_buffers
from streamproc._worker.runner import Runner

_PR_SET_PDEATHSIG = 1


class Channel:
    """The worker's end of the socket. The process ends when the server's end closes."""

    def __init__(self, fd: int, arena_fd: int | None = None) -> None:
        if arena_fd is not None:
            self._shared = mmap.mmap(arena_fd, 0, access=mmap.ACCESS_READ)
            os.close(arena_fd)
        self._returned: deque[int] = deque()
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._reader = open(fd, "rb", buffering=2**17, closefd=False)  # noqa: SIM115
        self._sending = threading.Lock()
        # A handler's forked child must not keep the socket open after the worker has died.
        os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_RDWR), fd))

    def receive(self) -> bytes:
        return self._read(LENGTH.unpack(self._read(LENGTH.size))[0])

    def commands(self, message: bytes) -> list[link.Command]:
        commands: list[link.Command] = link.decode_commands(message)
        for command in commands:
            if type(command) is link.Frame and command.loan is not None:
                number, offset, length = command.loan
                give_back = functools.partial(self._returned.append, number)
                command.data = arena.view(self._shared, offset, length, give_back)
        return commands

    def _read(self, size: int) -> bytes:
        with contextlib.suppress(OSError):
            if len(data := self._reader.read(size)) == size:
                return data
        _exit(1)

    def send(self, report: link.Report) -> None:
        try:
            with self._sending:
                while self._returned:
                    report.returned.append(self._returned.popleft())
                message = link.encode(report)
                self._socket.sendall(LENGTH.pack(len(message)) + message)
        except OSError:
            _exit(1)


def _listen(channel: Channel, runner: Runner) -> None:
    while True:
        if message := channel.receive():
            runner.deliver(channel.commands(message))
        else:
            runner.stop()


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    # Threads that a handler left running must not keep the process alive.
    os._exit(status)


def main() -> None:
    if sys.platform == "linux":
        # The listener sees the server go too, but not while a model call holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    keep_large_buffers()
    # Last, so that a handler's module is found there but shadows no library.
    sys.path.append(os.getcwd())
    channel = Channel(*map(int, sys.argv[1:]))
    runner = Runner(link.decode_spec(channel.receive()), channel.send)
    threading.Thread(target=_listen, args=(channel, runner), name="link", daemon=True).start()
    try:
        runner.run()
    except BaseException:
        traceback.print_exc()
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main()
