"""What of a session is in the store, and what is on its way there."""

from streamproc._router.record import Record, Store


class Persistence:
    def __init__(self, record: Record, store: Store | None) -> None:
        self.epoch = record.epoch
        self.shared = store is not None and store.shared
        #: Whether its snapshots go to the store, and the position of the last one that is committed.
        self.on = record.stored
        self.durable = record.position if record.stored else None
        #: Whether its end has yet to be committed.
        self.ending = False
        #: Why its last record did not fit.
        self.error = ""
        self._uid, self._store = record.identity.uid, store
        self._keep = False

    def set_recoverable(self, recoverable: bool) -> None:
        self.on = recoverable and self._store is not None

    def in_doubt(self, now: float) -> bool:
        return self.on and self._store is not None and now > self._store.sure_until

    def save(self, record: Record) -> None:
        assert self._store is not None
        self.ending = bool(record.last)
        self._store.save(record)

    def start_over(self) -> None:
        """What is committed so far has another token."""
        self.durable = None

    def committed(self, record: Record) -> None:
        self.durable, self.error = record.position, ""
        self.ending = self.ending and not record.last

    def not_committed(self, message: str) -> None:
        self.error = message

    def keep(self) -> None:
        """Leave the record in the store when the session is forgotten."""
        self._keep = True

    def forget(self) -> None:
        # A shared store has a row for every session, which holds its name.
        if self._store is not None and (self.on or self.shared) and not self._keep:
            self._store.delete(self._uid, self.epoch)
