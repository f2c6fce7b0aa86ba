"""Starts a worker process, polls its watchdog and ends it, on this machine or on a Ray node."""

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

from msgspec.structs import replace

from streamproc import _children
from streamproc._links.pipe import BUFFER_BYTES
from streamproc._links.watchdog import Watchdog, running_on
from streamproc._protocol import link
from streamproc._worker import activity_table

#: On this signal the worker prints the stack of each of its threads, and exits.
SHOW_STACKS = signal.SIGUSR2
#: On this one it adds the stacks to the file of its activity table, and goes on.
RECORD_STACKS = signal.SIGURG
_MAX_STACK_BYTES = 2**16
#: A process that is stuck in the kernel outlasts a kill. It will never run again, so it is left behind.
_REAP_SECONDS = 2.0
#: Threads that spin while they wait for work take the cores from whatever they are waiting for.
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}


class WorkerProcess:
    """The worker waits for its spec on `socket`. It and its children end when this process does."""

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
            file = self._file = ours.enter_context(_nameless_file())
            file.truncate(activity_table.BYTES)
            self._activity_table = activity_table.ActivityTable(
                mmap.mmap(file.fileno(), activity_table.BYTES)
            )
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
        self._watchdog = Watchdog(self._activity_table, self._process.pid, spec)
        #: Set once the watchdog has found that the worker must be killed.
        self._kill_reason: str | None = None
        self._reaped = False
        self._stacks_at = activity_table.BYTES

    @property
    def must_be_killed(self) -> bool:
        return self._kill_reason is not None

    def poll(self) -> link.Activity:
        """Call every `POLL_SECONDS`. Once `must_be_killed` is true, call `reap`."""
        activity = self._watchdog.poll()
        if self._kill_reason is None and (reason := self._watchdog.reason_to_kill(activity)):
            self._kill_reason = reason
            self._process.send_signal(SHOW_STACKS)
        if (end := os.fstat(self._file.fileno()).st_size) > self._stacks_at:
            stacks = os.pread(
                self._file.fileno(), min(end - self._stacks_at, _MAX_STACK_BYTES), self._stacks_at
            )
            self._stacks_at, activity = end, replace(activity, stacks=stacks.decode(errors="replace"))
        return activity

    def ask_for_stacks(self) -> None:
        self._process.send_signal(RECORD_STACKS)

    def kill(self) -> None:
        if not self._reaped:  # afterwards, its ID may belong to another process
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self, seconds: float) -> tuple[str, list[link.Step]]:
        """Wait `seconds` for the worker to exit, then kill it. Returns why it ended and what was running."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.kill()
        self._reaped = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_SECONDS)
        os.close(self._lifeline)
        self._file.close()
        return self._kill_reason or _exit_reason(self._process.returncode), running_on(self._activity_table)


def _nameless_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("streamproc-activity"), "r+b")
    return tempfile.TemporaryFile()


def _kill_on_hang_up(pipe: int, group: int) -> None:
    """Have the kernel kill the group when the pipe's other end closes, as it does when this process dies.

    The worker sees its socket close too, but not while a model call holds the GIL.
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
