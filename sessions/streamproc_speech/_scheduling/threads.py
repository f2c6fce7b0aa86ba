"""How many of torch's threads a model call gets.

Idle threads spin between a call's many small operations, since waking them would slow live streams. Spinning
is cheap only while each thread has its own core: when one waits for a core, all the others spin meanwhile.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_COUNTERS = Path("/proc/stat")
# The kernel counts in hundredths of a second, so a shorter look would be mostly noise.
_REVIEW_S = 0.3


class FreeCores:
    """The cores that other processes have left to this one since the last look. Only Linux tells."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if os.access(_COUNTERS, os.R_OK) else set()
        self._at, self._others_s = time.monotonic(), self._others_so_far()

    def __call__(self) -> float:
        if not self._cores:
            return os.cpu_count() or 1
        then, before = self._at, self._others_s
        self._at, self._others_s = time.monotonic(), self._others_so_far()
        return len(self._cores) - (self._others_s - before) / (self._at - then)

    def _others_so_far(self) -> float:
        ours = {f"cpu{core}" for core in self._cores}
        rows = [line.split() for line in _COUNTERS.read_text().splitlines()] if ours else []
        # User and system time. Time at a lowered priority is left out, since such a process yields its core.
        ticks = sum(int(row[1]) + int(row[3]) for row in rows if row and row[0] in ours)
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


class ThreadBudget:
    """Gives a call as many threads as torch was given, or as there are free cores if that is fewer."""

    def __init__(self, free_cores: Callable[[], float], clock: Callable[[], float] = time.monotonic) -> None:
        self._free_cores, self._clock = free_cores, clock
        self._most = self._count = torch.get_num_threads()
        self._review_at = clock() + _REVIEW_S
        self._reviewing = threading.Lock()

    @contextlib.contextmanager
    def lent(self, small: bool = False) -> Iterator[None]:
        """Sets the threads for a call. A `small` call gets one, since it is over before more would help."""
        with self._reviewing:
            if (now := self._clock()) >= self._review_at:
                self._review_at = now + _REVIEW_S
                self._count = min(self._most, max(1, round(self._free_cores())))
        torch.set_num_threads(1 if small else self._count)
        try:
            yield
        finally:
            torch.set_num_threads(self._most)
