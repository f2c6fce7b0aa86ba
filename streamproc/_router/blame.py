"""After a crash or a hang: which of a stream's steps are suspects, which is to blame, and what follows."""

from typing import NamedTuple

from streamproc._protocol import link, wire
from streamproc._router.limits import Limits
from streamproc._router.log import Entry, Log

#: Crashes, as a suspect and with nothing else running, after which a step is given up.
MAX_STRIKES = 2
#: A stream's fatal frames are forgotten after this long without another.
_MEMORY_SECONDS = 600

#: The error that ends the session, the one frame to give up, or nothing.
Consequence = wire.Failure | Entry | None


class Progress(NamedTuple):
    """How a session stands on its worker."""

    key: int
    #: The step that the worker is to finish next, and how many frames have had their outcome.
    expected: int
    answered: int
    opening: Entry
    log: Log
    closing: Entry | None
    has_state: bool
    recoverable: bool

    def in_flight(self) -> list[Entry]:
        entries = [self.opening] if self.expected == link.OPENING else []
        entries += self.log.since(max(self.expected, self.log.position))
        return [*entries, self.closing] if self.closing else entries

    def has_given_up(self, step: link.Step) -> bool:
        """Whether the step runs for a frame that has had its outcome without it."""
        if step.kind == link.DECODE and step.seq < self.expected:
            return True
        answered = self.log.position <= step.seq < min(self.answered, self.log.next_seq)
        return answered and step.kind != link.SNAPSHOT and bool(self.log[step.seq].abort)


class Blame:
    """Each stream has one, which counts the stream's frames that have lately killed or hung a worker."""

    __slots__ = ("_fatal_frames", "_latest", "_limits")

    def __init__(self, limits: Limits) -> None:
        self._limits, self._fatal_frames, self._latest = limits, 0, 0.0

    def crash(self, progress: Progress, running: list[link.Step], now: float) -> Consequence:
        """Marks the steps that may have been running when the worker died."""
        if progress.has_state and not progress.recoverable:
            return wire.error("session_lost", "its worker died, and the handler is not recoverable")
        steps, in_flight = {(step.key, step.seq) for step in running}, progress.in_flight()
        shared_batch = any(step.key == link.SEVERAL for step in running)
        oldest = next((entry for entry in in_flight if not entry.abort), None)
        for entry in in_flight:
            if (progress.key, entry.seq) in steps or (shared_batch and entry is oldest):
                entry.suspect(was_alone=steps == {(progress.key, entry.seq)})
                if entry.strikes >= MAX_STRIKES:
                    # The frames behind it are likely to be of its kind.
                    for later in progress.log.since(max(entry.seq + 1, progress.answered)):
                        later.quarantine()
                    return self._blame_step(
                        progress, entry, "killed a worker twice, with nothing else running", now
                    )
        return None

    def overrun(self, progress: Progress, step: link.Step, now: float) -> Consequence:
        """For a step on a thread. One that hangs holds up nobody else, so the worker is spared."""
        if step.kind == link.THREAD:
            limit, flag = self._limits.max_thread_seconds, "--max-thread-seconds"
        else:
            limit, flag = self._limits.max_call_seconds, "--max-call-seconds"
        if step.kind in link.BLOCKING or limit is None or step.seconds < limit:
            return None
        fault = f"ran for over {limit:g} s ({flag})"
        if step.kind == link.SNAPSHOT:
            return wire.error(
                "session_lost" if progress.has_state else "handler_error", f"a snapshot {fault}"
            )
        if step.kind == link.THREAD and not progress.recoverable:
            return wire.error("session_lost", f"a thread {fault}, and the handler is not recoverable")
        culprit = next(
            (each for each in progress.in_flight() if each.seq == step.seq and not each.abort), None
        )
        return culprit and self._blame_step(progress, culprit, fault, now)

    def _blame_step(self, progress: Progress, culprit: Entry, fault: str, now: float) -> Consequence:
        if culprit is progress.closing:
            return wire.error("handler_error", f"the handler's close {fault}")
        if culprit is progress.opening and not progress.has_state:
            return wire.error("handler_error", f"the handler's open {fault}")
        # A frame that was given up no longer runs, so what is left to blame is the snapshot after it.
        if culprit.seq < progress.answered or culprit.strikes >= 2 * MAX_STRIKES:
            return wire.error("session_lost", f"rebuilding the stream's state {fault}")
        if culprit.abort:
            return None
        self._fatal_frames = self._fatal_frames + 1 if now - self._latest < _MEMORY_SECONDS else 1
        self._latest, culprit.fault = now, fault
        if self._fatal_frames < self._limits.max_fatal_frames:
            return culprit
        what = f"{self._fatal_frames} of the stream's frames killed or hung a worker (--max-fatal-frames)"
        return wire.error("worker_crashed", f"{what}; the last {fault}")
