"""What each thread of a worker is running, and for whom, in memory that another process can read.

The reader needs no help from the worker. So it can tell what hangs even while a call holds the GIL or the
process is stopped, and what was running when the worker died.
"""

import itertools
import mmap
from collections.abc import Iterator

from streamproc._protocol.link import IDLE

#: More than a worker has threads.
_ROWS = 4096
#: A row holds a count of the writes to it, and a `link.Step`'s kind, key and `seq`.
_FIELDS = 4
BYTES = _ROWS * _FIELDS * 8

Memory = mmap.mmap | bytearray


class ActivityRow:
    """The row of one thread. Only that thread writes it."""

    __slots__ = ("_fields",)

    def __init__(self, fields: memoryview) -> None:
        self._fields = fields
        self.clear()

    def show(self, kind: int, key: int, seq: int) -> None:
        fields = self._fields
        fields[0] += 1
        fields[2] = key
        fields[3] = seq
        fields[1] = kind

    def clear(self) -> None:
        """Do not call this in a `finally`: the step that ends the worker must remain in the table."""
        self._fields[0] += 1
        self._fields[1] = IDLE


class ActivityTable:
    def __init__(self, memory: Memory | None = None) -> None:
        self._fields = memoryview(bytearray(BYTES) if memory is None else memory).cast("q")
        self._starts = itertools.count(0, _FIELDS)

    def new_row(self) -> ActivityRow:
        """The first row is for the worker's loop, which takes it once the handler has loaded."""
        start = next(self._starts)
        return ActivityRow(self._fields[start : start + _FIELDS])

    def read(self) -> Iterator[list[int]]:
        """The fields of each row in use."""
        for start in range(0, len(self._fields), _FIELDS):
            if not self._fields[start]:
                return
            yield self._fields[start : start + _FIELDS].tolist()
