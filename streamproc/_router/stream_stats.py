"""How one stream is doing, for the list of streams."""

import math
from typing import Any

from streamproc._protocol import wire
from streamproc._router.timing import StageMeans

#: Roughly how far back the rate looks.
_RATE_SECONDS = 3.0
_MAX_ERROR_LENGTH = 300
NO_ERRORS = {"errors": 0, "failing": False} | dict.fromkeys(
    ["last_error", "last_error_seq", "last_error_seconds"]
)


class StreamStats:
    """A frame only adds to totals. `tick` turns them into rates."""

    def __init__(self, now: float) -> None:
        self._results = self._dropped = self._errors = 0
        self._result_seconds, self._began = 0.0, now
        self.timing = StageMeans()
        #: When the latest frame arrived.
        self.frame_at: float | None = None
        #: The latest error, its time, and how many results came before it.
        self._last_error: tuple[wire.Failure, float, int] | None = None
        self._rate, self._weight = 0.0, 0.0
        self._latency: float | None = None
        #: The time, and the totals, at the last tick.
        self._then = now, 0, 0, 0.0

    @property
    def rate(self) -> float:
        return self._rate / (self._weight or 1)

    def rate_so_far(self, now: float) -> float:
        """As `rate`, but also for a stream that is too young to have had a tick."""
        if self._weight > 0.1:
            return self.rate
        return (self._results + self._dropped + self._errors) / max(now - self._began, 0.1)

    @property
    def has_failed(self) -> bool:
        return self._last_error is not None

    @property
    def failing(self) -> bool:
        """Whether it has had no result since its latest error."""
        return self._last_error is not None and self._last_error[2] == self._results

    def count_result(self, seconds: float) -> None:
        self._results += 1
        self._result_seconds += seconds

    def count_failure(self, outcome: wire.Failure | wire.FrameDropped, now: float) -> None:
        if isinstance(outcome, wire.FrameDropped):
            self._dropped += 1
        else:
            self._errors += 1
            if outcome.code != "cancelled":  # its own client asked for that
                self._last_error = outcome, now, self._results

    def tick(self, now: float) -> None:
        then, outcomes_then, results_then, seconds_then = self._then
        if now <= then:
            return
        outcomes = self._results + self._dropped + self._errors
        self._then = now, outcomes, self._results, self._result_seconds
        share = -math.expm1((then - now) / _RATE_SECONDS)
        # Dividing by the weight so far keeps a young stream's rate from starting near zero.
        self._weight += share * (1 - self._weight)
        self._rate += share * ((outcomes - outcomes_then) / (now - then) - self._rate)
        if self._results > results_then:
            self._latency = (self._result_seconds - seconds_then) / (self._results - results_then)

    def read(self, now: float) -> dict[str, Any]:
        return {
            "rate": round(self.rate, 2),
            "latency": self._latency and round(self._latency, 4),
            "timing": self.timing.read(),
            "idle_seconds": None if self.frame_at is None else round(now - self.frame_at, 1),
            "results": self._results,
            "dropped": self._dropped,
        } | self._read_errors(now)

    def _read_errors(self, now: float) -> dict[str, Any]:
        if self._last_error is None:
            return NO_ERRORS | {"errors": self._errors}
        error, at, _ = self._last_error
        return {
            "errors": self._errors,
            "failing": self.failing,
            "last_error": f"{error.code}: {error.message[:_MAX_ERROR_LENGTH]}",
            "last_error_seq": error.seq,
            "last_error_seconds": round(now - at, 1),
        }
