"""The most streams that hold a rate and a latency."""

from collections.abc import Callable

from streamproc._bench.load import Measurement


def shortfall(measured: Measurement, latency_ms: float) -> str | None:
    """Why the streams did not hold the latency, or None if they did."""
    if measured.wrong or measured.errors:
        return "errors"
    if measured.dropped:
        return "drops"
    if measured.unanswered or measured.p99_ms is None or measured.p99_ms > latency_ms:
        return "too slow"
    return None


def most_streams(holds: Callable[[int], bool], start: int, limit: int) -> int:
    """Double from `start`, then bisect to within 5%. The answer was itself tried, unless it is 0."""
    good, count = 0, min(start, limit)
    while holds(count):
        if count == limit:
            return limit
        good, count = count, min(2 * count, limit)
    bad = count
    while bad - good > max(1, good // 20):
        count = (good + bad) // 2
        good, bad = (count, bad) if holds(count) else (good, count)
    return good
