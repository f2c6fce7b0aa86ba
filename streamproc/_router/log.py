"""A stream's latest snapshot and the frames since: all that is needed to rebuild its state."""

import itertools
from collections import deque
from collections.abc import Iterator

import msgspec

from streamproc._protocol import link, manifest, wire
from streamproc._protocol.framing import LARGE_BYTES
from streamproc._router.snapshot_parts import SnapshotParts

NO_DATA = b""
#: How long a worker has to answer a frame that was given up, before the router does.
GRACE_SECONDS = 0.5
#: The errors that say something about the handler or the frame. Others only mean that it was not run.
FAULTS = ("bad_frame", "handler_error", "too_large", "worker_crashed")
#: For an export, a log keeps each fault's frames until they reach this size.
_FAILED_BYTES = 4 * 2**20


class Entry(msgspec.Struct, eq=False, gc=False):
    """One frame. Opening and closing are entries too, because either can kill a worker."""

    seq: int
    data: bytes | memoryview = NO_DATA
    skipped: int = 0
    keep: bool = False
    received: float = 0.0
    #: The code that the frame was, or is to be, answered with in place of a result.
    abort: str = ""
    #: When its timeout passes. After it is aborted: when the router answers it, unless the worker has.
    deadline: float | None = None
    #: What the handler saw as `stream.backlog`, for a replay to see again.
    backlog: int = 0
    #: How often it has started over after sending partials, and whether it has sent any since.
    attempt: int = 0
    emitted: bool = False
    #: The crashes during which it may have been running. A strike is one during which it ran alone.
    crashes: int = 0
    strikes: int = 0
    #: What it did to a worker, once it has been blamed.
    fault: str = ""
    #: Whether its client has asked for it to finish early.
    stopped: bool = False
    sample: link.Sample | None = None
    #: For an export: whether it is the first to run on a restored state, its result if that was kept, and
    #: its error if that is one of `FAULTS`.
    restored: bool = False
    result: bytes | None = None
    failure: wire.Failure | None = None

    @property
    def size(self) -> int:
        return len(self.data) + len(self.result or b"")

    def give_up(self, code: str, now: float) -> None:
        self.abort, self.deadline = code, now + GRACE_SECONDS

    def succeeded(self, done: link.FrameDone) -> None:
        # A cancel may have come too late. So has a stop, if no snapshot follows.
        self.backlog, self.abort, self.stopped = done.backlog, "", self.stopped and done.checkpoint

    def note_partial(self) -> None:
        self.emitted = True

    def start_over(self) -> None:
        if self.emitted:
            self.attempt, self.emitted = self.attempt + 1, False

    def suspect(self, was_alone: bool) -> None:
        """Most crashes are nobody's fault, so the first is never a strike."""
        self.strikes += was_alone and self.crashes > 0
        self.crashes += 1

    def quarantine(self) -> None:
        self.crashes = max(self.crashes, link.QUARANTINE_CRASHES)

    def clear_suspicion(self) -> None:
        self.crashes = self.strikes = 0

    def command(self, key: int, replay: bool) -> link.RunFrame:
        backlog, sample = (self.backlog, None) if replay else (None, self.sample)
        data = memoryview(NO_DATA if self.abort else self.data)
        return link.RunFrame(
            key, self.seq, data, self.skipped, self.keep, self.abort, backlog, self.crashes, sample
        )


class Log:
    def __init__(self, snapshot: list[bytes], position: int, skipped: int) -> None:
        #: Its pieces, or the list of its parts.
        self.snapshot = snapshot
        self.parts = SnapshotParts()
        #: The first frame that the snapshot lacks, and how many frames were dropped just before that one.
        self.position = position
        self.skipped = skipped
        #: Frames below this have been through a worker in this run of the server.
        self.settled = position
        self.next_seq = position
        self.frame_bytes = 0
        self.unsettled_bytes = 0
        self._entries: deque[Entry] = deque()
        #: Of the results that are kept for an export. They count towards the history, and not towards `size`.
        self.result_bytes = 0
        #: By the code of their fault, the bytes of the failed frames that are kept.
        self._failed_bytes: dict[str, int] = {}

    @property
    def size(self) -> int:
        return self.frame_bytes + sum(map(len, self.snapshot)) + self.parts.size

    def missing_parts(self) -> list[bytes]:
        return manifest.missing(self.snapshot, self.parts.data)

    def drop_snapshot(self) -> None:
        self.snapshot, self.parts = [], SnapshotParts()

    def __getitem__(self, seq: int) -> Entry:
        return self._entries[seq - self.position]

    def since(self, seq: int) -> Iterator[Entry]:
        count = max(0, self.next_seq - seq)
        return reversed(list(itertools.islice(reversed(self._entries), count)))

    def between(self, start: int, end: int) -> Iterator[Entry]:
        return itertools.islice(self.since(start), max(0, end - start))

    def has_results_below(self, seq: int) -> bool:
        """Whether a replay up to `seq` would run the handler."""
        return any(not entry.abort for entry in self.between(self.position, seq))

    def append(self, frame: wire.Frame, now: float, answered: bool) -> Entry:
        """An `answered` frame is one that the client sends again after a restart."""
        # A view keeps four objects alive, which for a small frame costs more than a copy.
        data = bytes(frame.data) if len(frame.data) < LARGE_BYTES else memoryview(frame.data)
        entry = Entry(frame.seq, data, frame.skipped, frame.keep, now)
        if answered:
            entry.backlog = frame.backlog
            if frame.void:
                entry.data, entry.abort = NO_DATA, "dropped" if frame.dropped else "void"
        elif frame.timeout == 0:
            entry.abort, entry.deadline = "deadline", now + GRACE_SECONDS
        elif frame.timeout is not None:
            entry.deadline = now + frame.timeout
        self._entries.append(entry)
        self.next_seq += 1
        self.frame_bytes += (size := len(entry.data))
        self.unsettled_bytes += size
        return entry

    def settle(self, seq: int) -> Entry:
        """A worker has finished with the frame, and survived it."""
        entry = self._entries[seq - self.position]
        if seq == self.settled:
            self.settled += 1
            self.unsettled_bytes -= len(entry.data)
        if entry.crashes:
            entry.clear_suspicion()
        return entry

    def keep_result(self, entry: Entry, result: bytes, most_bytes: float) -> None:
        if self.result_bytes + len(result) <= most_bytes:
            entry.result = result
            self.result_bytes += len(result)

    def void(self, entry: Entry, code: str, failure: wire.Failure | None = None) -> None:
        """Keep a frame's place, but leave it out of every replay. One with a `failure` is kept for export."""
        entry.abort = code
        if failure is not None and (kept := self._failed_bytes.get(code, 0)) < _FAILED_BYTES:
            entry.failure, self._failed_bytes[code] = failure, kept + len(entry.data) + len(failure.message)
            return
        self.frame_bytes -= len(entry.data)
        if entry.seq >= self.settled:
            self.unsettled_bytes -= len(entry.data)
        entry.data = NO_DATA

    def cut(
        self, snapshot: list[bytes], position: int, skipped: int, new_parts: manifest.Parts | None = None
    ) -> None:
        self.parts.replace(snapshot, new_parts or {}, position)
        for _ in range(position - self.position):
            entry = self._entries.popleft()
            self.frame_bytes -= len(entry.data)
            if entry.result is not None:
                self.result_bytes -= len(entry.result)
            elif entry.failure is not None:
                self._failed_bytes[entry.failure.code] -= len(entry.data) + len(entry.failure.message)
        self.snapshot, self.position, self.skipped = snapshot, position, skipped

    def restart_at(self, seq: int) -> None:
        """Drop every frame. The snapshot is now the state before frame `seq`."""
        self._entries.clear()
        self._failed_bytes.clear()
        self.position = self.settled = self.next_seq = seq
        self.frame_bytes = self.unsettled_bytes = self.result_bytes = 0
