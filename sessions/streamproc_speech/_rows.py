"""Lends the decoder's cache rows, first come first served."""

import heapq
from collections.abc import Hashable, Iterable


class Rows:
    def __init__(self, count: int) -> None:
        # The lowest free row goes first, which keeps a GPU's steps in their smallest graph.
        self._free = list(range(count))
        self._waiting: dict[Hashable, None] = {}
        self.held: dict[Hashable, int] = {}

    @property
    def contended(self) -> bool:
        return not self._free

    def request(self, borrowers: Iterable[Hashable]) -> None:
        """Each borrower appears in `held` when its turn comes."""
        self._waiting.update(dict.fromkeys(borrowers))
        self._lend()

    def release(self, borrowers: Iterable[Hashable]) -> None:
        """Give back rows, or places in the queue. Safe to repeat."""
        for borrower in borrowers:
            self._waiting.pop(borrower, None)
            if borrower in self.held:
                heapq.heappush(self._free, self.held.pop(borrower))
        self._lend()

    def _lend(self) -> None:
        while self._free and self._waiting:
            borrower = next(iter(self._waiting))
            del self._waiting[borrower]
            self.held[borrower] = heapq.heappop(self._free)
