"""One stream's life on the server: frames in, commands to its worker, events back, outcomes out."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Raw

from streamproc._protocol import link, wire
from streamproc._router.log import Entry, Log
from streamproc._router.outcomes import Outcomes
from streamproc._router.pool import Pool, Slot
from streamproc._router.record import Identity, Record

if TYPE_CHECKING:
    from streamproc._router.connection import Connection

#: Crashes, while run alone, after which a frame is given up.
MAX_STRIKES = 2

_ABORTS = {
    "cancelled": "the frame was cancelled",
    "deadline": "the frame's timeout passed",
    "worker_crashed": "run alone, the frame killed a worker twice",
}


class Session:
    def __init__(self, record: Record, pool: Pool, first_attempt: int, now: float) -> None:
        self.identity: Identity = record.identity
        self.pool = pool
        self.log = Log(record.snapshot, record.position, record.skipped)
        kept = [wire.from_server(outcome) for outcome in record.outcomes]
        self.outcomes = Outcomes(record.position, [each for each in kept if isinstance(each, wire.Outcome)])
        self.connection: Connection | None = None
        self.active_at = now
        #: Whether a state has been made.
        self.opened = bool(record.snapshot)
        #: Read from the store, and not yet asked for.
        self.dormant = self.opened
        #: Whether the worker that made the state takes snapshots.
        self.recoverable = True
        #: Whether snapshots go to the store, and the position of the last one committed.
        self.stored = self.opened
        self.durable = record.position if self.opened else None
        self.first_attempt = first_attempt
        self.closing: Entry | None = None
        #: The last message, once the session has ended.
        self.final: wire.Closed | wire.Error | None = None
        #: A snapshot that this code cannot read stays in the store, for code that can.
        self.keep_record = False

        #: Frames below this have been through a worker in this run of the server.
        self.settled = record.position
        self.unsettled_bytes = 0

        # The current stay on a worker.
        self.slot: Slot | None = None
        self.key = 0
        self.leaving = False
        self.pieces: list[bytes] = []
        self._opening = Entry(link.OPENING)
        self._expected = link.OPENING

    @property
    def busy(self) -> bool:
        """Whether a worker owes it an answer."""
        if self.final is not None:
            return False
        return self.settled < self.log.next_seq or self.closing is not None or not self.opened

    def accept(self, frame: wire.Frame, now: float) -> Entry:
        entry = Entry(frame.seq, memoryview(frame.data), frame.skipped, frame.keep, now)
        self.log.append(entry)
        if replay := frame.seq < self.outcomes.count:
            entry.backlog = frame.backlog
            if frame.void:
                self.log.void(entry, "dropped" if frame.dropped else "void")
        elif frame.timeout == 0:
            entry.abort = "deadline"
        elif frame.timeout is not None:
            entry.deadline = now + frame.timeout
        self.unsettled_bytes += len(entry.data)
        self.active_at = now
        if self.slot is not None:
            self.slot.send(entry.command(self.key, replay))
        return entry

    def cancel(self, seq: int, code: str) -> None:
        if self.outcomes.count <= seq < self.log.next_seq and not self.log[seq].abort:
            self.log[seq].abort = code
            if self.slot is not None:
                self.slot.send(link.Cancel(self.key, seq, code))

    def close(self) -> None:
        if self.closing is None:
            self.closing = Entry(self.log.next_seq)
            if self.slot is not None:
                self.slot.send(link.Close(self.key, self.closing.seq, False))

    def place(self, slot: Slot, key: int) -> None:
        """Restore the snapshot on a worker and replay the log. Opening is restoring nothing."""
        self.slot, self.key, self._expected = slot, key, link.OPENING
        slot.sessions[key] = self
        log, identity, answered = self.log, self.identity, self.outcomes.count
        slot.send(
            link.Open(
                *(
                    key,
                    identity.name.id,
                    identity.uid,
                    identity.options,
                    identity.options_are_text,
                    identity.live,
                ),
                *(log.snapshot, log.position, log.skipped, answered, self._opening.alone),
            )
        )
        for entry in log.since(log.position):
            if entry.emitted:
                entry.attempt, entry.emitted = entry.attempt + 1, False
            slot.send(entry.command(key, replay=entry.seq < answered))
        if self.closing is not None:
            slot.send(link.Close(key, self.closing.seq, self.closing.alone))

    def unplace(self) -> Slot | None:
        slot, self.slot, self.leaving, self.pieces = self.slot, None, False, []
        if slot is not None:
            del slot.sessions[self.key]
        return slot

    def leave(self) -> None:
        if self.slot is not None and not self.leaving and self.recoverable:
            self.leaving = True
            self.slot.send(link.Leave(self.key))

    def worker_opened(self) -> None:
        self.opened, self._expected = True, self.log.position
        self._opening.acquit()

    def partial(self, event: link.Partial) -> wire.Partial:
        entry = self.log[event.seq]
        entry.emitted = True
        return wire.Partial(event.seq, event.index, self.first_attempt + entry.attempt, Raw(event.data))

    def done(self, event: link.Done, now: float) -> None:
        entry = self._settle(event.seq, now)
        if event.seq < self.outcomes.count:
            self.pool.replayed_frames += 1
            return
        entry.backlog = event.backlog
        if entry.abort:
            entry.abort = ""  # the cancel came too late
        self.pool.outcomes["result"] += 1
        self.pool.result_seconds += now - entry.received
        # The client sends `backlog` back if it ever has to feed a replay.
        result = wire.Result(event.seq, Raw(event.data), None, event.backlog if self.stored else 0)
        self.outcomes.add(result, hold=event.checkpoint and self.stored)

    def failed(self, event: link.Failed, now: float) -> bool:
        """False if the frame had a result the first time, so that the state cannot be rebuilt."""
        entry = self._settle(event.seq, now)
        if event.seq < self.outcomes.count:
            return bool(entry.abort)
        self.log.void(entry, event.code)
        self.pool.outcomes[event.code] += 1
        if event.code == "dropped":
            self.outcomes.add(wire.Dropped(event.seq), hold=False)
        else:
            message = event.message or _ABORTS.get(event.code, event.code)
            self.outcomes.add(wire.error(event.code, message, event.seq), hold=False)
        return True

    def _settle(self, seq: int, now: float) -> Entry:
        entry = self.log[seq]
        self._expected, self.active_at = seq + 1, now
        if seq == self.settled:
            self.settled += 1
            self.unsettled_bytes -= len(entry.data)
        if entry.crashes:
            entry.acquit()
        return entry

    def saved(self, event: link.Saved) -> None:
        self.log.cut(self.pieces, event.position, event.skipped)
        self.pieces = []

    def record(self) -> Record:
        log = self.log
        return Record(
            self.identity, log.position, log.skipped, self.outcomes.encoded_before(log.position), log.snapshot
        )

    def worker_crashed(self, trying: tuple[int, int] | None) -> wire.Error | None:
        """Mark the suspects among what was in flight. Returns why the session cannot go on, if so."""
        if self.opened and not self.recoverable:
            return wire.error("session_lost", "its worker died, and the handler is not recoverable")
        flying = [self._opening] if self._expected == link.OPENING else []
        flying += self.log.since(max(self._expected, self.log.position))
        flying += [self.closing] if self.closing else []
        # Most crashes are nobody's fault, so at first only the likeliest suspect loses its batching.
        likeliest = next((entry for entry in flying if not entry.abort), None)
        for entry in flying:
            entry.crashes += 1
            entry.alone = entry.alone or entry is likeliest or entry.crashes > 1
            if trying == (self.key, entry.seq):
                entry.strikes += 1
                if entry.strikes >= MAX_STRIKES:
                    return self._convict(entry)
        return None

    def _convict(self, entry: Entry) -> wire.Error | None:
        if entry is self.closing or (entry is self._opening and not self.opened):
            step = "close" if entry is self.closing else "open"
            return wire.error("handler_error", f"run alone, the handler's {step} killed a worker twice")
        # Strikes past the limit come from a frame that no longer runs: the snapshot after it is to blame.
        if entry.seq < self.outcomes.count or entry.strikes >= 2 * MAX_STRIKES:
            return wire.error("session_lost", "rebuilding the stream's state killed a worker twice")
        entry.abort = entry.abort or "worker_crashed"
        return None
