"""What each thread of a worker is running, and for whom, in memory that another process can read.

The reader needs no help from the worker. So it can tell what hangs even while a call holds the GIL or the
process is stopped, and what was running when the worker died.
"""

import itertools
import mmap
import threading
from collections.abc import Iterator

from streamproc._protocol.link import IDLE, method_number

#: More than a worker has threads.
_ROWS = 4096
#: A row holds a count of its writes, a `link.Step`'s kind, key, `seq` and method, and a count of partials.
_FIELDS = 6
BYTES = _ROWS * _FIELDS * 8

Memory = mmap.mmap | bytearray

_this_thread = threading.local()


class ActivityRow:
    """The row of one thread. Only that thread writes it."""

    __slots__ = ("_fields",)

    def __init__(self, fields: memoryview) -> None:
        self._fields = fields
        self.clear()

    def own(self) -> None:
        """Make this the row of the calling thread."""
        _this_thread.fields = self._fields

    def name_method(self, name: str) -> None:
        """Call before showing a batch."""
        self._fields[4] = method_number(name)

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


def note_partial() -> None:
    """Show that the calling thread's step is making progress, however long it runs."""
    if (fields := getattr(_this_thread, "fields", None)) is not None:
        fields[5] += 1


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
