"""A session's time on one worker, and the commands that it sends there."""

from streamproc._protocol import link, manifest
from streamproc._router.log import Entry, Log
from streamproc._router.placement import Slot
from streamproc._router.record import Identity


def open_command(
    key: int, identity: Identity, snapshot: list[bytes], position: int, skipped: int, answered: int
) -> link.OpenStream:
    return link.OpenStream(
        key=key,
        stream_id=identity.name.id,
        uid=identity.uid,
        options=identity.options,
        options_are_text=identity.options_are_text,
        live=identity.live,
        snapshot=snapshot,
        position=position,
        skipped=skipped,
        save_at=answered,
        crashes=0,
        space=identity.name.space,
    )


class Assignment:
    """Each assignment has a new key, so that late events from an earlier one are ignored."""

    __slots__ = (
        "_parts",
        "_pieces",
        "_restored_before",
        "_waits_at",
        "answered_before",
        "expected",
        "key",
        "slot",
    )

    def __init__(
        self,
        slot: Slot,
        key: int,
        identity: Identity,
        log: Log,
        answered: int,
        crashes: int,
        write_through: bool,
    ) -> None:
        """Restore the snapshot and replay the log. Opening is restoring nothing."""
        self.slot, self.key = slot, key
        self.answered_before = answered
        self._restored_before = answered if log.snapshot else None
        #: The step that the worker is to finish next.
        self.expected = link.OPENING
        #: Of a snapshot that is on its way.
        self._pieces: list[bytes] = []
        self._parts: dict[bytes, bytes] = {}
        #: The position of the snapshot whose commit the worker waits for.
        self._waits_at: int | None = None
        pieces = manifest.pieces(log.snapshot, log.parts.data)
        command = open_command(self.key, identity, pieces, log.position, log.skipped, answered)
        command.crashes, command.write_through = crashes, write_through
        command.known_parts = list(manifest.sizes(log.snapshot))
        slot.send(command)
        for entry in log.since(log.position):
            entry.start_over()
            self.send_frame(entry, replay=entry.seq < answered)

    def send_frame(self, entry: Entry, replay: bool) -> None:
        self.slot.send(entry.command(self.key, replay))
        if entry.stopped and not replay:
            self.stop(entry)
        if entry.seq == self._restored_before:
            entry.restored = True

    def cancel(self, entry: Entry, answered: bool = False) -> None:
        self.slot.send(link.CancelFrame(self.key, entry.seq, entry.abort, answered=answered))

    def stop(self, entry: Entry) -> None:
        self.slot.send(link.StopFrame(self.key, entry.seq))

    def close(self, closing: Entry) -> None:
        self.slot.send(link.CloseStream(self.key, closing.seq, closing.crashes))

    def leave(self, position: int) -> None:
        self.slot.send(link.SaveAndRelease(self.key, position))

    def change_mode(self, live: bool) -> None:
        self.slot.send(link.ChangeMode(self.key, live))

    def expect(self, seq: int) -> None:
        self.expected = seq

    def add_piece(self, piece: link.SnapshotPiece) -> None:
        if piece.digest:
            self._parts[piece.digest] = piece.data
        else:
            self._pieces.append(piece.data)

    def take_snapshot(self) -> tuple[list[bytes], dict[bytes, bytes]]:
        """The pieces of a whole one, or the new parts of another."""
        taken, self._pieces, self._parts = (self._pieces, self._parts), [], {}
        return taken

    def wait_at(self, position: int) -> None:
        self._waits_at = position

    def proceed(self, durable: int) -> None:
        if self._waits_at is not None and durable >= self._waits_at:
            self._waits_at = None
            self.slot.send(link.Proceed(self.key))

    def end(self, worker_has_let_go: bool) -> None:
        if worker_has_let_go:
            self.slot.exit(self.key)
        else:
            self.slot.evict(self.key)
