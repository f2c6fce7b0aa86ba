"""Measures how busy the worker is, which decides how much time interims and files may take."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

_MEMORY_S = 2.0
_IDLE_INTERVAL_S, _LONGEST_INTERVAL_S = 0.3, 2.5


class WhisperLoad:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._busy = 0.0
        self._at = clock()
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
        self._advance(0)
        return _IDLE_INTERVAL_S / max(1 - self._busy, _IDLE_INTERVAL_S / _LONGEST_INTERVAL_S)

    def _advance(self, more_calls: int) -> None:
        """Move the average share of busy time towards 1 (working) or 0 (idle), for the time since."""
        with self._counting:
            now, towards = self._clock(), float(self._calls > 0)
            self._busy = towards + (self._busy - towards) * math.exp((self._at - now) / _MEMORY_S)
            self._at, self._calls = now, self._calls + more_calls
