"""Measures how busy the worker is, which decides how much time interims and files may take."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

_MEMORY_S, _REVIEW_S = 2.0, 0.1
_IDLE_INTERVAL_S, _LONGEST_INTERVAL_S = 0.3, 6.0
#: Interims stop at this share of the time, since final text queues more and more as a worker fills up.
_FULL = 0.85


class WhisperLoad:
    def __init__(
        self, clock: Callable[[], float] = time.monotonic, cpu_clock: Callable[[], float] = time.thread_time
    ) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        # A new worker may have streams that are behind, whose replays need no interims.
        self._busy = 1.0
        self._at = self._reviewed_at = clock()
        #: The share of time that the worker's loop computes. Beside a fast device, that runs out first.
        self._loop_busy, self._loop_cpu_s = 0.0, cpu_clock()
        self._interval_s = _LONGEST_INTERVAL_S
        #: Model calls that are running, on whichever threads.
        self._calls = 0
        self._counting = threading.Lock()
        self._live_at = -math.inf
        #: How many streams are decoding final text that somebody is waiting for.
        self.urgent = 0

    @property
    def live(self) -> bool:
        """Whether a live stream has sent anything lately."""
        return self._clock() - self._live_at < _MEMORY_S

    def hear_live_stream(self) -> None:
        self._live_at = self._clock()

    @contextlib.contextmanager
    def finalising(self, urgent: bool) -> Iterator[None]:
        self.urgent += urgent
        try:
            yield
        finally:
            self.urgent -= urgent

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._advance(1)
        try:
            yield
        finally:
            self._advance(-1)

    def interim_interval_s(self) -> float:
        """The time between a stream's interims. It grows with the load, so interims use only spare time."""
        if (elapsed_s := self._clock() - self._reviewed_at) >= _REVIEW_S:
            self._advance(0)
            before_s, self._loop_cpu_s = self._loop_cpu_s, self._cpu_clock()
            share = min(1.0, max(0.0, self._loop_cpu_s - before_s) / elapsed_s)
            self._loop_busy = _averaged(self._loop_busy, share, elapsed_s)
            spare = max(1 - max(self._busy, self._loop_busy) / _FULL, _IDLE_INTERVAL_S / _LONGEST_INTERVAL_S)
            self._interval_s, self._reviewed_at = _IDLE_INTERVAL_S / spare, self._reviewed_at + elapsed_s
        return self._interval_s

    def _advance(self, more_calls: int) -> None:
        """Move the average share of busy time towards 1 (working) or 0 (idle), for the time since."""
        with self._counting:
            now = self._clock()
            self._busy = _averaged(self._busy, float(self._calls > 0), now - self._at)
            self._at, self._calls = now, self._calls + more_calls


def _averaged(average: float, lately: float, seconds: float) -> float:
    return lately + (average - lately) * math.exp(-seconds / _MEMORY_S)
