"""How much of the memory for logs each API key has taken."""

from collections import Counter

from streamproc._router.limits import Limits
from streamproc._router.record import StreamName


def is_over_quota(bytes_by_space: Counter[str], space: str, limit: int) -> bool:
    """Whether all keys together are past the limit, and this one has more than an even share of it."""
    return bytes_by_space[space] * len(bytes_by_space) > limit and bytes_by_space.total() > limit


class LogQuota:
    """The bytes in all logs. Past the limit, the API keys that filled them are refused new streams."""

    def __init__(self, limits: Limits) -> None:
        self._by_space: Counter[str] = Counter()
        self._limit = limits.max_log_bytes
        #: Open streams can grow past the limit. Only past this size are the largest of them ended.
        self._ceiling = limits.max_log_bytes + max(limits.max_log_bytes, limits.window_bytes)

    @property
    def total(self) -> int:
        return self._by_space.total()

    def are_full_for(self, space: str) -> bool:
        return is_over_quota(self._by_space, space, self._limit)

    def weigh(self, sizes: dict[StreamName, int]) -> list[StreamName]:
        """Take the size of every stream's log. Returns the streams that must end, and leaves those out."""
        self._by_space, ending = Counter(), []
        for name, size in sizes.items():
            self._by_space[name.space] += size
        if self.total > self._ceiling:
            for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if is_over_quota(self._by_space, name.space, self._ceiling):
                    self._by_space[name.space] -= sizes[name]
                    ending.append(name)
        return ending
