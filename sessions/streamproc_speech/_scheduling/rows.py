"""Lends the decoder's cache rows: to live streams first, and otherwise in order of asking."""

import heapq
from collections.abc import Hashable, Iterable

# Beside live streams, files share this many rows or an eighth of all, so that every batch stays short.
_ROWS_FOR_FILES = 2


class CacheRows:
    def __init__(self, count: int) -> None:
        # The lowest free row goes first, which keeps a GPU's steps in their smallest graph.
        self._free = list(range(count))
        self._share = max(_ROWS_FOR_FILES, count // 8)
        self._sharing = False
        self._waiting: dict[Hashable, None] = {}
        #: The borrowers, waiting or not, that belong to files.
        self._files: set[Hashable] = set()
        self.held: dict[Hashable, int] = {}

    @property
    def contended(self) -> bool:
        return not self._free

    def share(self, sharing: bool) -> None:
        """Says whether there are live streams, which files must leave rows to."""
        self._sharing = sharing
        self._lend()

    def request(self, borrowers: Iterable[Hashable], file: bool) -> None:
        """Each borrower appears in `held` when its turn comes."""
        asking = dict.fromkeys(borrowers)
        self._waiting |= asking
        self._files.update(asking if file else ())
        self._lend()

    def release(self, borrowers: Iterable[Hashable]) -> None:
        """Give back rows, or places in the queue. Safe to repeat."""
        for borrower in borrowers:
            self._waiting.pop(borrower, None)
            self._files.discard(borrower)
            if borrower in self.held:
                heapq.heappush(self._free, self.held.pop(borrower))
        self._lend()

    def _lend(self) -> None:
        while self._free and self._waiting:
            file = next((each for each in self._waiting if each in self._files), None)
            live = next((each for each in self._waiting if each not in self._files), None)
            lent = len(self._files & self.held.keys())
            # Files always get one row, or a steady flow of live windows would stop them for good.
            borrower = file if live is None or (file is not None and not lent) else live
            if borrower is file and self._sharing and lent >= self._share:
                return
            del self._waiting[borrower]
            self.held[borrower] = heapq.heappop(self._free)
