"""How one stream is doing, for the list of streams."""

import math
from typing import Any

from streamproc._protocol import wire

#: Roughly how far back the rate looks.
_RATE_SECONDS = 3.0
_MAX_ERROR_LENGTH = 300


class StreamStats:
    """A frame only adds to totals. `tick` turns them into rates."""

    def __init__(self, now: float) -> None:
        self._results = self._dropped = self._errors = 0
        self._result_seconds = 0.0
        self._last_error: str | None = None
        self._rate, self._weight = 0.0, 0.0
        self._latency: float | None = None
        #: The time, and the totals, at the last tick.
        self._then = now, 0, 0, 0.0

    def count_result(self, seconds: float) -> None:
        self._results += 1
        self._result_seconds += seconds

    def count_failure(self, outcome: wire.Failure | wire.FrameDropped) -> None:
        if isinstance(outcome, wire.FrameDropped):
            self._dropped += 1
        else:
            self._errors += 1
            self._last_error = f"{outcome.code}: {outcome.message[:_MAX_ERROR_LENGTH]}"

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

    def read(self) -> dict[str, Any]:
        return {
            "rate": round(self._rate / (self._weight or 1), 2),
            "latency": self._latency and round(self._latency, 4),
            "results": self._results,
            "dropped": self._dropped,
            "errors": self._errors,
            "last_error": self._last_error,
        }
