"""A worker process from outside, here or on a Ray node: its start, its watch and its end."""

import contextlib
import fcntl
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from streamproc import _children
from streamproc._links.pipe import BUFFER_BYTES
from streamproc._links.watchdog import Watchdog, running_on
from streamproc._protocol import link
from streamproc._worker import activity_table

#: The worker prints where each of its threads is, and ends.
SHOW_STACKS = signal.SIGUSR2
#: A process that is stuck in the kernel outlasts a kill. It will never run again, so it is left behind.
_REAP_SECONDS = 2.0
#: Threads that spin while they wait for work take the cores from whatever they are waiting for.
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}


class WorkerProcess:
    """It waits for its spec on `socket`. It and the processes that it starts end when this process does."""

    def __init__(
        self, spec: link.Spec, *, env: Mapping[str, str] = {}, fds: Sequence[int] = (), cwd: str | None = None
    ) -> None:
        threads = {"OMP_NUM_THREADS": str(spec.threads)} if spec.threads else {}
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.socket, far_socket = socket.socketpair()
            for stack, end in ((ours, self.socket), (theirs, far_socket)):
                stack.enter_context(end).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
            far_lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, far_lifeline)
            ours.callback(os.close, self._lifeline)
            file = theirs.enter_context(_nameless_file())
            file.truncate(activity_table.BYTES)
            self._board = activity_table.ActivityTable(mmap.mmap(file.fileno(), activity_table.BYTES))
            named = [far_socket.fileno(), file.fileno(), *fds]
            # Never a fork, which CUDA does not survive. A session of its own keeps the terminal's Ctrl-C
            # from it, and makes it and its children one group that can be killed together.
            self._process = subprocess.Popen(
                _children.command("streamproc._links.child", *named),
                stdin=subprocess.DEVNULL,
                pass_fds=[*named, far_lifeline],
                cwd=cwd if cwd and os.access(cwd, os.X_OK) else None,
                env={**_NO_SPINNING, **threads, **_children.environment(), **env},
                start_new_session=True,
            )
            _kill_on_hang_up(far_lifeline, self._process.pid)
            ours.pop_all()
        self._watch = Watchdog(self._board, self._process.pid, spec)
        #: Why the watch is ending it.
        self._sentence: str | None = None
        self._reaped = False

    @property
    def sentenced(self) -> bool:
        return self._sentence is not None

    def look(self) -> link.Activity:
        """Call every `LOOK_SECONDS`. Once it is `sentenced`, `reap` it."""
        activity = self._watch.look()
        if self._sentence is None and (reason := self._watch.reason_to_kill(activity)):
            self._sentence = reason
            self._process.send_signal(SHOW_STACKS)
        return activity

    def kill(self) -> None:
        if not self._reaped:  # after that, its number may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self, seconds: float) -> tuple[str, list[link.Step]]:
        """Give it this long to exit by itself, and end it. Blocks. Returns why it ended, and what it ran."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.kill()
        self._reaped = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_SECONDS)
        os.close(self._lifeline)
        return self._sentence or _exit_reason(self._process.returncode), running_on(self._board)


def _nameless_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("streamproc-board"), "r+b")
    return tempfile.TemporaryFile()


def _kill_on_hang_up(pipe: int, group: int) -> None:
    """Have the kernel kill the group when the pipe's other end closes, as it does when this process dies.

    The worker sees its socket close too, but not while a model call holds the interpreter.
    """
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _exit_reason(status: int | None) -> str:
    if status is None:
        return "it is stuck in the kernel"
    if status < 0:
        return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}"
