"""Keeps streams that answer each result with a frame from all moving together.

Once they share a batch they stay together, and then the worker, the gateway and the client each wait for
the other two. In several groups, the worker runs one while the others travel.
"""

_REVIEW_SECONDS = 0.1
#: A longer rest is the streams' own pace, or a long way, and smaller batches would not shorten it.
_LONGEST_REST_SECONDS = 0.01
_MOST_GROUPS = 4
#: Fewer streams than this do not repay a call and a message of their own.
_SMALLEST_GROUP = 16


class Groups:
    """Twice the groups take at most twice the time in calls, so it is only spent where the worker has it."""

    def __init__(self) -> None:
        self._count = 1
        self._rest_seconds = self._call_seconds = self._review_at = 0.0

    def size(self, streams: int) -> int | None:
        """The most streams for one batch, out of this many on the worker. None for no limit."""
        return None if self._count == 1 else max(_SMALLEST_GROUP, -(-streams // self._count))

    def note_rest(self, seconds: float) -> None:
        if seconds < _LONGEST_REST_SECONDS:
            self._rest_seconds += seconds

    def note_call(self, seconds: float, now: float) -> None:
        self._call_seconds += seconds
        if now < self._review_at:
            return
        if self._rest_seconds > self._call_seconds:
            self._count = min(2 * self._count, _MOST_GROUPS)
        elif self._rest_seconds < self._call_seconds / 4:
            self._count = max(self._count // 2, 1)
        self._rest_seconds, self._call_seconds, self._review_at = 0.0, 0.0, now + _REVIEW_SECONDS
