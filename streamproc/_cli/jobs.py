"""Runs a job for each of a command's sources, several at once."""

import abc
import contextlib
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from streamproc._cli.screen import Screen
from streamproc.errors import BadOptions, Error, SetupError, Unauthorized, UnknownHandler

#: How long the jobs have to finish their files once they are told to stop.
_STOP_SECONDS = 5.0


class Job(abc.ABC):
    """The work on one source. `name` stands for it in messages."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: Set once the job should end.
        self.stopping = threading.Event()

    @abc.abstractmethod
    def run(self) -> None:
        """Do the work, on a thread of its own. A `streamproc.Error` or `OSError` fails this job alone."""

    def stop(self) -> None:
        """Called from another thread. Extend it to end a wait that does not watch `stopping`."""
        self.stopping.set()


def run_jobs(jobs: Sequence[Job], screen: Screen, *, at_once: int | None = None) -> int:
    """Run the jobs to their ends, and give the exit status: 1 if any failed.

    A job that fails gets a line, and the others go on. An error that all of them would meet, such as a
    refused option, stops them and is raised, as Ctrl-C and SIGTERM are.
    """
    waiting = list(reversed(jobs))
    running: set[Job] = set()
    ended: queue.SimpleQueue[tuple[Job, BaseException | None]] = queue.SimpleQueue()
    status = 0

    def work(job: Job) -> None:
        try:
            job.run()
        except BaseException as error:
            ended.put((job, error))
        else:
            ended.put((job, None))

    with _exiting_on_sigterm():
        try:
            while waiting or running:
                while waiting and len(running) < (at_once or len(jobs)):
                    running.add(job := waiting.pop())
                    # A daemon, because a read from a stalled pipe cannot be interrupted.
                    threading.Thread(target=work, args=(job,), daemon=True).start()
                job, error = ended.get()
                running.remove(job)
                if error is not None:
                    screen.say(f"streamproc: {_problem(job, error)}")
                    status = 1
        finally:
            for job in running:
                job.stop()
            deadline = time.monotonic() + _STOP_SECONDS
            with contextlib.suppress(queue.Empty):
                for _ in running:
                    ended.get(timeout=max(0.0, deadline - time.monotonic()))
    return status


def _problem(job: Job, error: BaseException) -> str:
    """The line to print for a job's error. An error that would hit every job is raised instead."""
    if isinstance(error, BadOptions | Unauthorized | UnknownHandler | BrokenPipeError):
        raise error
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, Error):
        return f"{job.name}: {error}"
    if isinstance(error, OSError):
        return f"{error.filename or job.name}: {error.strerror or error}"
    raise error


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield
