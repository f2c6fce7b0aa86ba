"""A stretch of a stream's past that can be run again: a snapshot, and the frames after it."""

from typing import Self

import msgspec

from streamproc._protocol import export, link, manifest, wire
from streamproc._router.assignment import open_command
from streamproc._router.log import Entry, Log
from streamproc._router.record import CodeVersion, Identity, Record

#: No assignment has this key, since theirs count up from 1.
_TRIAL_KEY = -1
#: About what an entry takes besides its data.
_ENTRY_BYTES = 400


class Segment(msgspec.Struct, eq=False):
    """It shares its snapshot and entries with the log that it came from."""

    identity: Identity
    code: CodeVersion | None
    snapshot: list[bytes]
    position: int
    skipped: int
    entries: list[Entry]
    size: int
    #: The frames below this had their outcome.
    answered: int = 0
    #: Those of the snapshot's parts that are in memory.
    parts: dict[bytes, bytes] = {}
    #: The fault that ended the session after these frames, and whether its client had closed it by then.
    end: wire.Failure | None = None
    closing: bool = False

    @classmethod
    def of(cls, identity: Identity, code: CodeVersion | None, log: Log, until: int, answered: int) -> Self:
        entries = list(log.between(log.position, until))
        size = sum(map(len, log.snapshot)) + len(identity.options) + _ENTRY_BYTES * (len(entries) + 1)
        size += sum([entry.size for entry in entries]) + log.parts.size
        return cls(
            identity,
            code,
            log.snapshot,
            log.position,
            log.skipped,
            entries,
            size,
            answered,
            log.parts.data.copy(),
        )

    @classmethod
    def stored(cls, record: Record) -> Self:
        return cls(
            record.identity, record.unsaved.code, record.snapshot, record.position, record.skipped, [], 0
        )

    @property
    def faults(self) -> set[str]:
        return {each.code for each in (self.end, *[entry.failure for entry in self.entries]) if each}

    @property
    def has_results(self) -> bool:
        return any(not entry.abort for entry in self.entries)

    def follows(self, earlier: "Segment") -> bool:
        return self.identity.uid == earlier.identity.uid and (
            self.position == earlier.position + len(earlier.entries)
        )

    def trial(self, parts: manifest.Parts) -> list[link.Command]:
        """A recovery of the stream, for new code to try on a copy. `parts` are all of its snapshot's."""
        end, pieces = self.position + len(self.entries), manifest.pieces(self.snapshot, parts)
        opening = open_command(_TRIAL_KEY, self.identity, pieces, self.position, self.skipped, end)
        frames = [entry.command(_TRIAL_KEY, replay=True) for entry in self.entries]
        return [opening, *frames, link.SaveAndRelease(_TRIAL_KEY, end)]

    def export(self) -> export.ExportedSegment:
        identity = self.identity
        return export.ExportedSegment(
            uid=identity.uid,
            options=identity.options,
            options_are_text=identity.options_are_text,
            live=identity.live,
            version=str(self.code or ""),
            snapshot=self.snapshot,
            position=self.position,
            skipped=self.skipped,
            frames=[_exported(entry, self.answered) for entry in self.entries],
            end=_fault(self.end),
            closing=self.closing,
        )


def _fault(failure: wire.Failure | None) -> export.Fault | None:
    return export.Fault(failure.code, failure.message) if failure else None


def _exported(entry: Entry, answered: int) -> export.ExportedFrame:
    fault = _fault(entry.failure)
    if fault is None and entry.fault:  # it was blamed, and the session ended before it had an outcome
        fault = export.Fault("worker_crashed", f"the frame {entry.fault}")
    if fault is None and entry.abort:
        return export.ExportedFrame(
            entry.seq, b"", entry.skipped, left_out=entry.abort, restored=entry.restored
        )
    # A large frame stays a view, which encodes as bytes do.
    data: bytes = entry.data  # type: ignore[assignment]
    return export.ExportedFrame(
        seq=entry.seq,
        data=data,
        skipped=entry.skipped,
        backlog=entry.backlog,
        result=entry.result,
        fault=fault,
        unanswered=fault is None and entry.seq >= answered,
        stopped=entry.stopped,
        restored=entry.restored,
    )
