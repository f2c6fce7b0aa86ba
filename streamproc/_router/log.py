"""A stream's latest snapshot and the frames since: all that is needed to rebuild its state."""

import itertools
from collections import deque
from collections.abc import Iterator

import msgspec

from streamproc._protocol import link

NO_DATA = memoryview(b"")


class Entry(msgspec.Struct, eq=False, gc=False):
    """One frame. Opening and closing are entries too, because either can kill a worker."""

    seq: int
    data: memoryview = NO_DATA
    skipped: int = 0
    keep: bool = False
    received: float = 0.0
    #: The code that the frame was, or is to be, answered with in place of a result.
    abort: str = ""
    deadline: float | None = None
    backlog: int = 0
    attempt: int = 0
    emitted: bool = False
    #: Crashes while it was in flight, and those among them while it ran alone.
    crashes: int = 0
    strikes: int = 0
    alone: bool = False

    def acquit(self) -> None:
        self.crashes = self.strikes = 0
        self.alone = False

    def command(self, key: int, replay: bool) -> link.Frame:
        backlog = self.backlog if replay else None
        data = NO_DATA if self.abort else self.data
        return link.Frame(key, self.seq, data, self.skipped, self.keep, self.abort, backlog, self.alone)


class Log:
    def __init__(self, snapshot: list[bytes], position: int, skipped: int) -> None:
        self.snapshot = snapshot
        #: The first frame that the snapshot lacks, and the drops that this frame is to be told of.
        self.position = position
        self.skipped = skipped
        self.next_seq = position
        self.frame_bytes = 0
        self._entries: deque[Entry] = deque()

    @property
    def size(self) -> int:
        return self.frame_bytes + sum(map(len, self.snapshot))

    def __getitem__(self, seq: int) -> Entry:
        return self._entries[seq - self.position]

    def since(self, seq: int) -> Iterator[Entry]:
        count = max(0, self.next_seq - seq)
        return reversed(list(itertools.islice(reversed(self._entries), count)))

    def append(self, entry: Entry) -> None:
        self._entries.append(entry)
        self.next_seq += 1
        self.frame_bytes += len(entry.data)

    def void(self, entry: Entry, code: str) -> None:
        """Keep the frame's place, but leave it out of every replay."""
        self.frame_bytes -= len(entry.data)
        entry.data, entry.abort = NO_DATA, code

    def cut(self, snapshot: list[bytes], position: int, skipped: int) -> None:
        for _ in range(position - self.position):
            self.frame_bytes -= len(self._entries.popleft().data)
        self.snapshot, self.position, self.skipped = snapshot, position, skipped
