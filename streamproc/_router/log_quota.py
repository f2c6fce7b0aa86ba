"""How much of the memory for logs each API key has taken."""

from collections import Counter

from streamproc._router.limits import Limits
from streamproc._router.record import StreamName


class LogQuota:
    """The bytes in all logs. Once they pass the limit, it is held against the API keys that filled them."""

    def __init__(self, limits: Limits) -> None:
        self.total = 0
        self._by_space: Counter[str] = Counter()
        self._limit = limits.max_log_bytes
        #: Streams that are open go on growing. Up to here they are left alone.
        self._ceiling = limits.max_log_bytes + max(limits.max_log_bytes, limits.window_bytes)

    def are_full_for(self, space: str) -> bool:
        return self._is_past_its_share(space, self._limit)

    def weigh(self, sizes: dict[StreamName, int]) -> list[StreamName]:
        """Returns the streams that have to end, which are no longer counted."""
        self._by_space, self.total, ending = Counter(), sum(sizes.values()), []
        for name, size in sizes.items():
            self._by_space[name.space] += size
        if self.total > self._ceiling:
            for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if self._is_past_its_share(name.space, self._ceiling):
                    self._by_space[name.space] -= sizes[name]
                    self.total -= sizes[name]
                    ending.append(name)
        return ending

    def _is_past_its_share(self, space: str, limit: int) -> bool:
        return self.total > limit and self._by_space[space] * len(self._by_space) > limit
