"""What the store has of one session, and what is on its way there."""

import math

from msgspec.structs import replace

from streamproc._router.record import CodeVersion, Gap, Record, Store, Unsaved

#: A session takes no frame that is this far past its last commit. So after a crash, numbers from there on
#: are known to be unused, although the frames since the commit were never written down.
MAX_UNSAVED_FRAMES = 1_000_000


class Persistence:
    def __init__(self, record: Record, store: Store) -> None:
        self.epoch, self.shared = record.epoch, store.shared
        #: Whether each snapshot goes to the store, and the position of the last one that is committed.
        self.on = record.stored and store.durable
        self.durable = record.position if self.on else None
        #: The first `seq` that has to wait for another commit.
        self.seq_limit = record.position + MAX_UNSAVED_FRAMES if store.durable else math.inf
        self.unsaved = record.unsaved
        if record.stored and not record.asleep:
            limit = int(self.seq_limit)
            self.note_unsaved(used_below=limit, answered_below=0 if record.identity.write_through else limit)
        #: Whether the store has it as asleep, and knows as much of its unsaved frames as this does.
        self.asleep = record.asleep
        #: The `ack` of a client that has resumed it and has not yet sent a frame, if `unsaved` is in doubt.
        self.resumed_at: int | None = None
        #: The latest record, until it is committed, and why it did not fit.
        self.pending: Record | None = None
        self.error = ""
        self._uid, self._store = record.identity.uid, store
        # A shared store has a row for every session, which holds its name.
        self._has_record = record.stored or store.shared
        self.record_is_kept = False
        #: Whether parts of its snapshot are on their way from the store.
        self.loading = False

    @property
    def ending(self) -> bool:
        """Whether the session's end has yet to be committed."""
        return self.pending is not None and bool(self.pending.last)

    def set_recoverable(self, recoverable: bool) -> None:
        self.on = recoverable and self._store.durable
        if not recoverable:
            self.seq_limit = math.inf

    def in_doubt(self, now: float) -> bool:
        """Whether another gateway may have taken the session while this process stood still."""
        return self.on and now > self._store.sure_until

    # Frames that the snapshot lacks

    def note_unsaved(self, used_below: int, answered_below: int) -> None:
        old = self.unsaved
        self.unsaved = Unsaved(
            max(old.used_below, used_below), max(old.answered_below, answered_below), old.code
        )

    def rule_out_unsaved(self, used_below: int, answered_below: int) -> None:
        """The client has shown how far it had come."""
        old, self.resumed_at = self.unsaved, None
        self.unsaved = Unsaved(
            min(old.used_below, used_below), min(old.answered_below, answered_below), old.code
        )
        self.asleep = self.asleep and self.unsaved == old

    def adopters_start(self, position: int, gap: Gap | None) -> tuple[int, Gap | None]:
        """The first `seq` for an adopter of the snapshot at `position`, and the gap that it is told of."""
        start = max(position, self.unsaved.used_below)
        if gap is not None and gap[1] == position:  # the previous adopter may not have been told
            return start, (gap[0], start)
        return start, (position, start) if self.unsaved.answered_below > position else None

    def note_code(self, code: CodeVersion | None) -> bool:
        """Returns whether the store has to be told."""
        old, self.unsaved = self.unsaved.code, replace(self.unsaved, code=code)
        return self.on and code is not None and not (old is not None and old.is_same_code(code))

    # The store

    def save(self, record: Record) -> None:
        self.pending, self.asleep, self._has_record = record, False, True
        self._store.save(record)

    def committed(self, record: Record) -> None:
        self.error = ""
        if self.on:
            self.durable, self.seq_limit = record.position, record.position + MAX_UNSAVED_FRAMES
        if record is self.pending:
            self.pending, self.asleep = None, record.asleep and record.unsaved == self.unsaved

    def not_committed(self, message: str) -> None:
        self.error = message

    def wake(self, read: bool) -> None:
        self.asleep = False
        self._store.wake(self._uid, self.epoch, self.unsaved, read)

    def load(self, digests: list[bytes]) -> None:
        if not self.loading:
            self.loading = True
            self._store.load(self._uid, self.epoch, digests)

    def loaded(self) -> None:
        self.loading = False

    def release(self) -> None:
        self._store.release(self._uid, self.epoch)

    def keep_record(self) -> None:
        """Leave the record in the store, whatever becomes of the session here."""
        self._has_record, self.record_is_kept = False, self.durable is not None

    def delete(self, even_if_kept: bool = False) -> None:
        if self._has_record or even_if_kept:
            self._store.delete(self._uid, self.epoch)
            self._has_record, self.pending, self.error = False, None, ""
