"""One stream's life on the server: its states, and every transition between them.

Only the router calls it, and follows its `state`. Its parts each keep one thing: `Ledger` the frames and
outcomes, `Assignment` the worker, `Attachment` the client, and `Persistence` what is in the store.
"""

import enum
import math
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from streamproc import errors
from streamproc._protocol import link, wire
from streamproc._router import blame
from streamproc._router.assignment import Assignment
from streamproc._router.attachment import AttachedClient, Attachment, Last
from streamproc._router.context import SessionContext
from streamproc._router.ledger import Ledger
from streamproc._router.log import GRACE_SECONDS, Entry
from streamproc._router.persistence import Persistence
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.record import Identity, Record
from streamproc._router.viewers import Viewer

_TOO_EARLY = "a client that adopts a stream must wait for `opened`, which says where its frames begin"
_UNREAD = wire.error("session_lost", "the session's last answers were not read in time")


class SessionState(enum.Enum):
    #: Read from the store, and not yet asked for.
    DORMANT = enum.auto()
    #: It needs a worker.
    WAITING = enum.auto()
    PLACED = enum.auto()
    #: Its worker has been asked to save it and let it go.
    LEAVING = enum.auto()
    #: Only its last answers are kept, until the client has them.
    ENDED = enum.auto()
    FORGOTTEN = enum.auto()


DORMANT, WAITING, PLACED, LEAVING, ENDED, FORGOTTEN = SessionState

#: docs/architecture.md draws these.
TRANSITIONS = {
    DORMANT: {WAITING, ENDED},
    WAITING: {PLACED, ENDED},
    PLACED: {LEAVING, WAITING, ENDED},
    LEAVING: {WAITING, ENDED},
    ENDED: {FORGOTTEN},
}


class ServerSession:
    def __init__(self, record: Record, pool: WorkerPool, context: SessionContext) -> None:
        restored, last = record.stored, wire.from_server(record.last) if record.last else None
        self._identity, self._context = record.identity, context
        self._state = ENDED if last else DORMANT if restored else WAITING
        self._ledger = Ledger(record, pool.totals, context.clock())
        self._log, self._outcomes = self._ledger.log, self._ledger.outcomes
        self._persistence = Persistence(record, context.store)
        self._attachment = Attachment(
            self._log, self._outcomes, self._persistence, record.identity.window, context.limits
        )
        self._assignment: Assignment | None = None
        self._last_worker: str | None = None
        self._active_at = context.clock()
        self._opening = Entry(link.OPENING)
        self._closing: Entry | None = None
        self._last: Last | None = last if isinstance(last, Last) else None
        #: Whether the handler's `open` has made a state, and whether its worker takes snapshots.
        self._has_state, self._recoverable = restored, True
        self._blame = blame.Blame(context.limits)
        #: The worker that had no room to restore it. It waits for `retry`.
        self._refused_by: Slot | None = None

    @property
    def identity(self) -> Identity:
        return self._identity

    @property
    def state(self) -> SessionState:
        return self._state

    @property
    def worker(self) -> str | None:
        """The one that it is on, or was on last."""
        return self._last_worker

    @property
    def attached(self) -> bool:
        return self._attachment.client is not None

    @property
    def busy(self) -> bool:
        """Whether a worker owes it an answer."""
        owed = self._log.settled < self._log.next_seq or self._closing is not None or not self._has_state
        return owed and self._last is None

    @property
    def refused_by(self) -> Slot | None:
        return self._refused_by

    @property
    def epoch(self) -> int:
        return self._persistence.epoch

    @property
    def answered(self) -> int:
        return self._outcomes.count

    @property
    def movable(self) -> bool:
        """Whether another server could carry it on."""
        return self._recoverable

    @property
    def saved(self) -> bool:
        """Whether the store has the state after all its frames."""
        return not self.busy and self._persistence.durable == self._log.next_seq

    @property
    def waits_for_store(self) -> bool:
        unsaved = self._persistence.durable is None or self._outcomes.holds_back or self._attachment.adopting
        return (self._persistence.on and unsaved) or self._persistence.ending

    @property
    def snapshot(self) -> list[bytes]:
        return self._log.snapshot

    @property
    def log_bytes(self) -> int:
        return self._log.size + self._outcomes.size + len(self._identity.options)

    @property
    def held_bytes(self) -> int:
        """Of one that has ended."""
        final = len(self._last.data) if isinstance(self._last, wire.Closed) else 0
        return self.log_bytes + final

    @property
    def reachable(self) -> bool:
        """Whether a client is there, or could resume it."""
        return self._attachment.has_token or self.attached

    @property
    def adoptable(self) -> bool:
        return self._has_state and self._closing is None

    def describe(self) -> dict[str, Any]:
        identity = self._identity
        return {
            "handler": identity.name.handler,
            "id": identity.name.id,
            "uid": identity.uid,
            "state": self._state.name.lower(),
            "worker": self._assignment.slot.id if self._assignment else None,
            "attached": self.attached,
            "mode": "live" if identity.live else "lossless",
        } | self._ledger.describe(self._context.clock())

    @property
    def quiet_seconds(self) -> float:
        return self._context.clock() - self._active_at

    # Transitions

    def _become(self, state: SessionState) -> None:
        assert state in TRANSITIONS[self._state], f"a session cannot go from {self._state} to {state}"
        self._state = state

    def attach(self, client: AttachedClient, ack: int | None, store_error: str) -> None:
        """Send the client the outcomes from `ack` on. Raises a refusal, having disturbed nothing."""
        first, count = self._outcomes.first, self._outcomes.count
        ack = first if ack is None else ack
        if ack < first:
            raise errors.SessionLost(f"ack is {ack}, but the outcomes before {first} are no longer kept")
        # After a restart the client is ahead of the snapshot, and sends the frames between them again.
        if ack > count and self._state is not DORMANT:
            raise errors.BadMessage(f"ack is {ack}, but there have been only {count} outcomes")
        # With a shared store a client comes back because no other gateway is better off. It may wait here.
        trouble = self._persistence.error or ("" if self._persistence.shared else store_error)
        if trouble and self.waits_for_store:
            raise errors.Unavailable(trouble)
        self._attachment.attach(client, ack)
        self.keep_alive()
        if self._state is DORMANT:
            self._become(WAITING)

    def adopt(self, client: AttachedClient, token: str, nonce: bytes, live: bool) -> None:
        """Give the stream to a client that has none of its frames. The old token stops working."""
        self._identity = replace(self._identity, token=token, nonce=nonce, live=live, adopted=True)
        self._outcomes.rewind(self._log.next_seq)
        self._attachment.adopt(client)
        if self._persistence.on:
            self._persistence.start_over()
            self._write_record()
        self.keep_alive()
        if self._state is DORMANT:
            self._become(WAITING)
        else:
            self._hand_over()

    def _hand_over(self) -> None:
        """Once the old client's frames are applied, a move saves the state and brings in the new mode."""
        if not self.busy:
            self.leave()

    def place(self, slot: Slot) -> None:
        if self._has_state and not slot.recoverable:
            reason = wire.error("session_lost", "the handler's new code is not recoverable")
            return self.end(reason, keep_record=True)
        self._become(PLACED)
        self._assignment = Assignment(
            slot, self._identity, self._log, self._outcomes.count, self._opening.crashes
        )
        self._last_worker = slot.id
        self._recoverable = slot.recoverable
        self._persistence.set_recoverable(slot.recoverable)
        if self._closing is not None:
            self._assignment.close(self._closing)

    def leave(self) -> None:
        """Move off its worker, if it is on one and can."""
        if self._state is PLACED and self._assignment is not None and self._recoverable:
            self._become(LEAVING)
            self._assignment.leave()

    def _unplace(self, assignment: Assignment, worker_has_let_go: bool) -> None:
        """Start over from the snapshot."""
        self._become(WAITING)
        self._assignment = None
        assignment.end(worker_has_let_go)

    def leave_now(self) -> None:
        if self._state is LEAVING and self._assignment is not None:
            self._unplace(self._assignment, worker_has_let_go=False)

    def retry(self) -> None:
        self._refused_by = None

    def worker_crashed(self, running: list[link.Step]) -> None:
        assert self._assignment is not None
        consequence = self._blame.crash(self._progress(self._assignment), running, self._context.clock())
        self._unplace(self._assignment, worker_has_let_go=True)
        self._apply(consequence)

    def inspect(self, step: link.Step) -> bool:
        """Give up a step that has run too long. Returns whether anybody was still waiting for it."""
        assert self._assignment is not None
        if (progress := self._progress(self._assignment)).has_given_up(step):
            return False
        self._apply(self._blame.overrun(progress, step, self._context.clock()))
        return True

    def _progress(self, assignment: Assignment) -> blame.Progress:
        return blame.Progress(
            key=assignment.key,
            expected=assignment.expected,
            answered=self._outcomes.count,
            opening=self._opening,
            log=self._log,
            closing=self._closing,
            has_state=self._has_state,
            recoverable=self._recoverable,
        )

    def _apply(self, consequence: blame.Consequence) -> None:
        if isinstance(consequence, Entry):
            self.cancel(consequence.seq, "worker_crashed")
        elif consequence is not None:
            self.end(consequence)

    def end(self, last: Last, keep_record: bool = False) -> None:
        """`keep_record` leaves the snapshot in the store, for a later server or for code that can read it."""
        if self._last is None:
            self._stop(last, keep_record)
            # Until the store has the end, another gateway could carry the session on, and end it otherwise.
            if self._persistence.shared and self._attachment.has_token and not keep_record:
                self._write_record()
            self.deliver()

    def _stop(self, last: Last, keep_record: bool) -> None:
        self._become(ENDED)
        self._last = last
        if keep_record:
            self._persistence.keep()
        assignment, self._assignment = self._assignment, None
        if assignment is not None:
            assignment.end(worker_has_let_go=False)
        self._log.cut([], self._log.next_seq, 0)
        self.keep_alive()

    def discard(self, reason: wire.Failure, keep_record: bool = False) -> None:
        """End now, whatever the client has yet to read."""
        self.dismiss(reason)
        if self._last is None:
            self._stop(reason, keep_record)
            self.deliver()
        self.forget(reason)

    def forget(self, reason: wire.Failure = _UNREAD) -> None:
        if self._state is FORGOTTEN:
            return
        self._become(FORGOTTEN)
        self.dismiss(reason)
        assert self._last is not None
        self._ledger.viewers.dismiss(reason if self._persistence.ending else self._last)
        self._persistence.forget()

    # The client

    def submit(self, frame: wire.Frame, stopping: bool) -> float | None:
        """Returns the frame's deadline, if it has one."""
        if self._attachment.adopting:
            raise errors.BadMessage(_TOO_EARLY)
        self._attachment.acknowledge(frame.ack)
        if frame.seq < self._log.next_seq or self._last is not None or stopping:
            return None
        now = self._context.clock()
        entry, self._active_at = self._ledger.accept(frame, self._closing is not None, now), now
        if self._assignment is not None:
            self._assignment.send_frame(entry, frame.seq < self._outcomes.count)
        self._attachment.pace()
        return entry.deadline

    def cancel(self, seq: int, code: str = "cancelled") -> None:
        entry = self._ledger.give_up(seq, code, self._context.clock()) if self._last is None else None
        if entry is not None and self._assignment is not None:
            self._assignment.cancel(entry)

    def close(self) -> None:
        if self._last is not None or self._closing is not None:
            return
        if self._attachment.adopting:
            raise errors.BadMessage(_TOO_EARLY)
        self._closing = self._ledger.accept_close()
        if self._assignment is not None:
            self._assignment.close(self._closing)

    def acknowledge(self, ack: int) -> None:
        self._attachment.acknowledge(ack)

    def keep_alive(self) -> None:
        self._active_at = self._context.clock()

    def detach(self) -> None:
        self._attachment.detach()
        self.keep_alive()

    def dismiss(self, reason: wire.Failure) -> None:
        """Send the client away, if there is one. The session stays, for a resume."""
        if self.attached:
            self._attachment.dismiss(reason)
            self.keep_alive()

    def deliver(self) -> None:
        """Send the viewers and the client whatever may go now."""
        if self._persistence.shared and self._persistence.in_doubt(self._context.clock()):
            return
        last = None if self._persistence.ending else self._last
        if self._ledger.viewers.viewers:
            self._ledger.viewers.show(last)
        attachment = self._attachment
        if attachment.client is None:
            return
        if not attachment.greeted:
            if not self._may_greet():
                return self.dismiss(last) if isinstance(last, wire.Failure) else None
            attachment.greet(self._identity, self._assignment.slot.id if self._assignment else None)
        attachment.send_outcomes()
        if last is not None and not attachment.cursor.behind:
            attachment.dismiss(last, finished=True)
            self.keep_alive()

    def _may_greet(self) -> bool:
        # A token is given out only for a session that a restart would find again.
        if not self._has_state or (self._persistence.on and self._persistence.durable is None):
            return False
        if not self._attachment.adopting:
            return True
        # An adopter could not send the earlier frames again, so they have to be in the snapshot.
        return self._state is PLACED and (self.saved if self._persistence.on else not self.busy)

    # Viewers

    def watch(self, viewer: Viewer) -> None:
        self._ledger.viewers.add(viewer)

    def unwatch(self, viewer: Viewer) -> None:
        self._ledger.viewers.remove(viewer)

    # The worker

    def hear(self, event: link.StreamEvent, now: float) -> None:
        assignment = self._assignment
        assert assignment is not None
        # By far the most frequent event, so it goes first and by the shortest way.
        if type(event) is link.FrameDone:
            return self._done(assignment, event, now)
        match event:
            case link.FramePartial():
                if event.seq >= self._outcomes.count:
                    self._attachment.send_partial(self._ledger.partial(event))
            case link.FrameFailed():
                self._failed(assignment, event, now)
            case link.SnapshotPiece():
                assignment.add_piece(event.data)
            case link.SnapshotTaken():
                self._saved(assignment, event)
            case link.StreamOpened():
                self._has_state, self._active_at = True, now
                assignment.expect(self._log.position)
                self._opening.clear_suspicion()
                self.deliver()
            case link.Released():
                self._unplace(assignment, worker_has_let_go=True)
            case link.StateInUse():
                self._unplace(assignment, worker_has_let_go=False)
            case link.StreamClosed():
                self.end(wire.Closed(Raw(event.data)))
            case link.StreamLost(code="overloaded") if self._has_state:
                self._refused_by = assignment.slot
            case link.StreamLost(code="overloaded"):
                self.end(wire.error(event.code, event.message, retry_after=1.0))
            case link.StreamLost():
                self.end(wire.error(event.code, self._explain(event)), event.code == "session_lost")

    def _done(self, assignment: Assignment, event: link.FrameDone, now: float) -> None:
        assignment.expect(event.seq + 1)
        self._active_at = now
        if not self._ledger.succeed(event, self._persistence.on, now):
            self._unplace(assignment, worker_has_let_go=False)
        self._answered()

    def _failed(self, assignment: Assignment, event: link.FrameFailed, now: float) -> None:
        seq, code = event.seq, event.code
        entry, message, cause = self._log.settle(seq), self._explain(event), event.message or code
        assignment.expect(seq + 1)
        self._active_at = now
        if seq >= self._outcomes.count:
            self._ledger.fail(entry, code, message)
        elif not entry.abort:  # it had a result the first time, so the state cannot be rebuilt
            return self.end(wire.error("session_lost", f"frame {seq} failed in a replay: {cause}"))
        if event.spoiled and not self._recoverable:
            reason = f"frame {seq} failed, and the handler is not recoverable: {cause}"
            return self.end(wire.error("session_lost", reason))
        if event.spoiled:
            self._unplace(assignment, worker_has_let_go=True)
        elif code == "dropped" != entry.abort:  # the router has answered otherwise, so `skipped` is one off
            self._unplace(assignment, worker_has_let_go=False)
        self._answered()

    def _answered(self) -> None:
        if not self._recoverable:
            self._log.cut([], self._log.settled, 0)
        if self._attachment.adopting:
            self._hand_over()
        self.deliver()
        if self._attachment.has_left_too_much_unread:
            limit = self._context.limits.max_unread_bytes
            self.discard(wire.error("too_large", f"unread results passed the limit of {limit} bytes"))

    def _explain(self, event: link.FrameFailed | link.StreamLost) -> str:
        return self._context.explain(self._identity.name, self._last_worker, event)

    # The store, and time

    def _saved(self, assignment: Assignment, event: link.SnapshotTaken) -> None:
        self._log.cut(assignment.take_snapshot(), event.position, event.skipped)
        if event.waits:
            assignment.wait_at(event.position)
        if self._persistence.on:
            self._write_record()
        else:
            assignment.proceed(event.position)

    def _write_record(self) -> None:
        log, last = self._log, b"" if self._last is None else wire.encode(self._last)
        position = self._outcomes.count if last else log.position
        unread = [] if self._attachment.adopting else self._outcomes.encoded_before(position)
        self._persistence.save(
            Record(self._identity, position, log.skipped, unread, log.snapshot, self.epoch, last)
        )

    def committed(self, record: Record) -> None:
        self._persistence.committed(record)
        self._outcomes.release(record.position)
        if self._assignment is not None:
            self._assignment.proceed(record.position)
        self.deliver()

    def not_committed(self, message: str) -> None:
        """Its record does not fit in a store that works."""
        self._persistence.not_committed(message)
        if self.waits_for_store:
            self.dismiss(wire.error("unavailable", message))

    def send_away(self, reason: wire.Failure) -> None:
        """Dismiss the client, unless that would lose it the session."""
        if self._attachment.can_be_sent_away:
            self.dismiss(reason)

    def tick(self, now: float) -> None:
        self._ledger.stats.tick(now)

    def enforce_deadlines(self, now: float) -> float:
        """Give up the frames that are overdue, answer those that the worker has not, and return when next."""
        following = math.inf
        for entry in self._log.since(self._outcomes.count):
            if entry.deadline is None or self._last is not None:
                continue
            if entry.deadline <= now and not entry.abort:
                self.cancel(entry.seq, "deadline")
            # Only a roll-back can make good the answer, if the frame turns out to have run.
            elif entry.deadline <= now and entry.seq == self._outcomes.count and self._recoverable:
                self._answer_for_the_worker(entry)
                continue
            following = min(following, entry.deadline if entry.deadline > now else now + GRACE_SECONDS)
        return following

    def _answer_for_the_worker(self, entry: Entry) -> None:
        self._ledger.fail(entry, entry.abort)
        if self._assignment is not None:
            self._assignment.cancel(entry, answered=True)
        self.deliver()

    def wind_down(self, force: bool, store_works: bool) -> None:
        """Step aside for a server that stops: once all is answered, read and saved, or else by `force`."""
        stored = self._persistence.on
        if stored and not self.busy:
            self.leave()
        unsaved = stored and (self._assignment is not None or self._persistence.durable != self._log.position)
        unread = self.attached and self._attachment.cursor.behind
        if force or not (self.busy or unread or (unsaved and store_works and not self._persistence.error)):
            self.discard(wire.error("shutting_down", "the server is stopping"), keep_record=True)
