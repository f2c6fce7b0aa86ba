"""Tells from outside a worker what it is running, for how long, and whether it has to be killed."""

import os
from pathlib import Path

from streamproc._protocol import link
from streamproc._worker.activity_table import ActivityTable

#: Time is counted in polls and not by the clock, so that a stall of this process is not blamed on a worker.
POLL_SECONDS = 0.25
#: The least time without progress that counts as a stall, since an idle loop writes its row only rarely.
LEAST_STILL_SECONDS = 2.0
#: Hundredths of a second of CPU between two polls. A worker that is blocked uses less.
_COMPUTING_TICKS = 3


def running_on(activity_table: ActivityTable) -> list[link.Step]:
    return [link.Step(kind, key, seq) for _, kind, key, seq, *_ in activity_table.read() if kind != link.IDLE]


class Watchdog:
    def __init__(self, activity_table: ActivityTable, pid: int, spec: link.Spec) -> None:
        self._activity_table, self._pid, self._spec = activity_table, pid, spec
        #: For each row, its counts of writes and partials at the last poll, the age of its step,
        #: and that age at the last partial.
        self._rows: dict[int, tuple[int, int, float, float]] = {}
        self._cpu_ticks, self._computing = 0, True
        self._frozen_seconds = self._stalled_seconds = 0.0

    def poll(self) -> link.Activity:
        """Call every `POLL_SECONDS`."""
        steps, loop_is_still, loop_is_in_handler = [], False, False
        stopped, rows = self._is_stopped(), list(self._activity_table.read())
        # With more `decode` threads than cores, each is charged only its share of the time.
        cores = self._spec.threads or os.cpu_count() or 1
        decode_share = cores / max(cores, sum(kind == link.DECODE for _, kind, *_ in rows))
        for number, (writes, kind, key, seq, method, partials) in enumerate(rows):
            earlier_writes, earlier_partials, seconds, progress_at = self._rows.get(number, (0, 0, 0.0, 0.0))
            if writes != earlier_writes:
                seconds = 0.0
            # A call on the loop may hold the GIL, so the other threads are not charged for that time.
            elif not (stopped or loop_is_in_handler):
                seconds += POLL_SECONDS * (decode_share if kind == link.DECODE else 1)
            if writes != earlier_writes or partials != earlier_partials:
                progress_at = seconds
            self._rows[number] = writes, partials, seconds, progress_at
            if number == 0:
                loop_is_still = writes == earlier_writes
                loop_is_in_handler = loop_is_still and kind != link.IDLE
            if kind != link.IDLE:
                steps.append(link.Step(kind, key, seq, seconds, seconds - progress_at, method))
        stalled = loop_is_still and not (loop_is_in_handler or stopped)
        # A model call may hold the GIL for long, but `decode` or a snapshot that does so counts as frozen.
        frozen = stopped or (stalled and all(step.kind in (link.DECODE, link.SNAPSHOT) for step in steps))
        self._stalled_seconds = self._stalled_seconds + POLL_SECONDS if stalled else 0.0
        self._frozen_seconds = self._frozen_seconds + POLL_SECONDS if frozen else 0.0
        return link.Activity(steps, self._frozen_seconds, self._stalled_seconds, self._computing)

    def reason_to_kill(self, activity: link.Activity) -> str | None:
        spec, frozen_limit = self._spec, self._spec.frozen_seconds
        if spec.max_call_seconds is not None:
            if any(s.kind in link.BLOCKING and s.seconds >= spec.max_call_seconds for s in activity.steps):
                return f"a call ran for over {spec.max_call_seconds:g} s (--max-call-seconds)"
            frozen_limit = min(frozen_limit, spec.max_call_seconds)
            if activity.steps and activity.stalled_seconds >= max(spec.max_call_seconds, LEAST_STILL_SECONDS):
                return f"a thread kept the GIL for over {spec.max_call_seconds:g} s (--max-call-seconds)"
        if activity.frozen_seconds >= max(frozen_limit, LEAST_STILL_SECONDS):
            return f"it was frozen for {activity.frozen_seconds:g} s (--frozen-seconds)"
        return None

    def _is_stopped(self) -> bool:
        """Whether a signal or a debugger stopped the worker, or it is stuck in the kernel. Linux only."""
        try:
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return False
        earlier, self._cpu_ticks = self._cpu_ticks, sum(map(int, fields[11:13]))
        self._computing = self._cpu_ticks - earlier >= _COMPUTING_TICKS
        # While the handler loads there are no rows yet, and a long wait for the disk is normal.
        stuck = fields[:1] == [b"D"] and self._cpu_ticks == earlier and bool(self._rows)
        return stuck or fields[:1] in ([b"T"], [b"t"])
