"""Each stream's growing state as a sequence of pages in one table on the device."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from streamproc.errors import Overloaded


class PageTable:
    """Sequences of different lengths, whose entries have one shape and dtype. Growing moves no entry.

        def __init__(self, device):
            self.table = PageTable((256,), capacity=100_000, device=device)

        def open(self):
            return self.table.add()

        def release(self, history):
            self.table.remove(history)

        async def process(self, stream, features):
            stream.state.append(features)
            stream.state.trim(-1000)  # keep the newest
            return await self.step(stream.state)

        @streamproc.batched
        def step(self, histories):
            return list(self.model(*self.table.gather(histories)))

    The table has room for `capacity` entries in all, in pages of `page_size`, and raises `Overloaded` beyond
    that. Its memory is allocated at once, though a CPU's is not resident until it is used.

    The default snapshot saves a sequence's pages, and restores them into the restoring worker's table. For
    that, the table must be an attribute of the handler, set in `__init__`. Different sequences may be used
    on different threads.
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        capacity: int,
        page_size: int = 16,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
    ) -> None:
        if capacity < 1 or page_size < 1:
            raise ValueError(
                f"a table needs capacity >= 1 and page_size >= 1, not {capacity} and {page_size}"
            )
        self.shape, self.page_size = tuple(shape), page_size
        self._page_count = count = math.ceil(capacity / page_size)
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._tensor = torch.empty((1 + count, *self._page_shape()), dtype=dtype, device=device)
        # Page 0 belongs to no stream. Padding reads its zeros, and so never another stream's NaN.
        self._tensor[0] = 0
        self._free = deque(range(count, 0, -1))
        # Only taking pages needs the lock. A finalizer, which can run anywhere, must not wait for it.
        self._taking = threading.Lock()

    @property
    def free(self) -> int:
        """How many entries fit in the pages that no sequence holds."""
        return len(self._free) * self.page_size

    def add(self, values: Any = None) -> PagedSequence:
        """Return a new sequence, which is empty or holds `values`. Raises `Overloaded` if no page is free."""
        if not self._free:
            raise self._overloaded(1)
        sequence = PagedSequence(self)
        if values is not None:
            sequence.append(values)
        return sequence

    def remove(self, sequence: PagedSequence) -> None:
        """Free a sequence's pages for other streams. Call this from the handler's `release`."""
        self._check([sequence])
        sequence._release()

    def gather(self, sequences: Sequence[PagedSequence]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a copy of the sequences as one batch, padded with zeros at the end, and its mask.

        Their shapes are `(batch, longest, *shape)` and `(batch, longest)`. The mask is true for real entries.
        """
        self._check(sequences)
        slots = np.zeros((len(sequences), max(map(len, sequences), default=0)), np.int64)
        for row, sequence in zip(slots, sequences, strict=True):
            row[: len(sequence)] = sequence._slots(0, len(sequence))
        on_device = self._to_device(slots)
        return self._read(on_device), on_device > 0

    # A slot is an entry's place in the table: its page's number times the page size, plus its offset there.
    # These four methods are all that knows how a page is laid out.

    def _page_shape(self) -> tuple[int, ...]:
        return self.page_size, *self.shape

    def _read(self, slots: torch.Tensor) -> torch.Tensor:
        return self._tensor.flatten(0, 1)[slots]

    def _write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        self._tensor.flatten(0, 1)[slots] = values

    def _entries(self, page: torch.Tensor) -> torch.Tensor:
        """A saved page's entries. It may come from a table with another page size."""
        return page

    def _take(self, count: int) -> list[int]:
        with self._taking:
            if count > len(self._free):
                raise self._overloaded(count)
            pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._tensor[page] = 0  # a snapshot has whole pages, and must hold nothing of an earlier stream
        return pages

    def _overloaded(self, wanted: int) -> Overloaded:
        return Overloaded(
            f"the table has {len(self._free)} of its {self._page_count} pages free, and {wanted} are needed"
        )

    def _check(self, sequences: Sequence[PagedSequence]) -> None:
        # Checked on the host: a removed sequence's pages may be another stream's by now.
        if not all(each._table is self and each._release.alive for each in sequences):
            raise ValueError("the sequence was removed, or belongs to another table")

    def _to_device(self, array: np.ndarray[Any, Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self._tensor.device, non_blocking=True)

    # Stored snapshots name this method, so it keeps its name and arguments.
    def _restore(self, pages: list[torch.Tensor], dropped: int, start: int, length: int) -> PagedSequence:
        sequence = PagedSequence(self)
        sequence.dropped = dropped
        try:
            sequence._hold(length)
            for page in pages:
                sequence.append(self._entries(page)[start : start + length - len(sequence)])
                start = 0
        except BaseException:
            sequence._release()
            raise
        return sequence

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a snapshot cannot hold a whole {type(self).__name__}: make it an attribute of the handler "
            "in __init__, so that its sequences refer to it"
        )


class PagedSequence:
    """One stream's entries in a `PageTable`, from `PageTable.add`. Keep it in the stream's state."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self._pages: list[int] = []
        self._length = 0
        #: How many entries have been trimmed from the front.
        self.dropped = 0
        # Also runs if the sequence is dropped, as when a restore fails halfway and `release` gets no state.
        self._release = weakref.finalize(self, table._free.extend, self._pages)

    def __len__(self) -> int:
        return self._length

    def append(self, values: Any) -> None:
        """Add entries, given as a tensor or an array of shape `(count, *shape)`. A failure adds none."""
        table = self._table
        table._check([self])
        tensor = values.detach() if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
        if not tensor.ndim or tensor.shape[1:] != table.shape:
            raise ValueError(f"the values have shape {tuple(tensor.shape)}, not a count and {table.shape}")
        length = self._length + len(tensor)
        try:
            self._hold(length)
            table._write(table._to_device(self._slots(self._length, length)), tensor.to(table._tensor))
            self._length = length
        finally:
            self._hold(self._length)

    def trim(self, start: int | None = None, stop: int | None = None) -> None:
        """Keep only the entries `[start:stop]`, as a slice would, and free the pages of the rest."""
        self._table._check([self])
        kept = range(self._length)[start:stop]
        emptied = (self._start + kept.start) // self._table.page_size
        freed, self._pages[:emptied] = self._pages[:emptied], []
        self._table._free.extend(freed)
        self.dropped += kept.start
        self._length = len(kept)
        self._hold(self._length)

    def read(self) -> torch.Tensor:
        """Return a copy of the entries. `table.add(values)` is the way back."""
        return self._table.gather([self])[0][0]

    @property
    def _start(self) -> int:
        """The first entry's offset in its page. A restore keeps it, so that the pages stay the same."""
        return self.dropped % self._table.page_size

    def _hold(self, length: int) -> None:
        """Take or free pages at the end, to have just those that `length` entries need."""
        count = math.ceil((self._start + length) / self._table.page_size) if length else 0
        if count > len(self._pages):
            self._pages += self._table._take(count - len(self._pages))
        while count < len(self._pages):
            self._table._free.append(self._pages.pop())

    def _slots(self, start: int, stop: int) -> np.ndarray[Any, Any]:
        size = self._table.page_size
        indices, offsets = np.divmod(np.arange(self._start + start, self._start + stop), size)
        slots: np.ndarray[Any, Any] = np.array(self._pages, np.int64)[indices] * size + offsets
        return slots

    def __reduce__(self) -> tuple[Any, ...]:
        table = self._table
        table._check([self])
        # Views, so nothing is copied here, and a full page has the same bytes in every snapshot.
        pages = [table._tensor[page] for page in self._pages]
        return table._restore, (pages, self.dropped, self._start, self._length)
