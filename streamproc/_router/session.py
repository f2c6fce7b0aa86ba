"""One stream's life on the server: its states, and every transition between them.

Only the router calls it, and follows its `state`. Its parts each keep one thing: `Ledger` the frames and
outcomes, `Stay` the worker, `Sender` the client, and `Saving` what is in the store.
"""

import enum
import math
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from streamproc import errors
from streamproc._protocol import link, wire
from streamproc._router import blame
from streamproc._router.audience import Viewer
from streamproc._router.context import Context
from streamproc._router.ledger import Ledger
from streamproc._router.log import GRACE_SECONDS, Entry
from streamproc._router.placement import Pool, Slot
from streamproc._router.record import Identity, Record
from streamproc._router.saving import Saving
from streamproc._router.sender import Client, Last, Sender
from streamproc._router.stay import Stay

_TOO_EARLY = "a client that adopts a stream must wait for `opened`, which says where its frames begin"
_UNREAD = wire.error("session_lost", "the session's last answers were not read in time")


class State(enum.Enum):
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


DORMANT, WAITING, PLACED, LEAVING, ENDED, FORGOTTEN = State

#: docs/architecture.md draws these.
TRANSITIONS = {
    DORMANT: {WAITING, ENDED},
    WAITING: {PLACED, ENDED},
    PLACED: {LEAVING, WAITING, ENDED},
    LEAVING: {WAITING, ENDED},
    ENDED: {FORGOTTEN},
}


class Session:
    def __init__(self, record: Record, pool: Pool, context: Context) -> None:
        restored, last = record.stored, wire.from_server(record.last) if record.last else None
        self._identity, self._context = record.identity, context
        self._state = ENDED if last else DORMANT if restored else WAITING
        self._ledger = Ledger(record, pool.totals, context.clock())
        self._log, self._outcomes = self._ledger.log, self._ledger.outcomes
        self._saving = Saving(record, context.store)
        self._sender = Sender(self._log, self._outcomes, self._saving, record.identity.window, context.limits)
        self._stay: Stay | None = None
        self._last_worker: str | None = None
        self._active_at = context.clock()
        self._opening = Entry(link.OPENING)
        self._closing: Entry | None = None
        self._last: Last | None = last if isinstance(last, Last) else None
        #: Whether the handler's `open` has made a state, and whether its worker takes snapshots.
        self._has_state, self._recoverable = restored, True
        self._judge = blame.Judge(context.limits)
        #: The worker that had no room to restore it. It waits for `retry`.
        self._refused_by: Slot | None = None

    @property
    def identity(self) -> Identity:
        return self._identity

    @property
    def state(self) -> State:
        return self._state

    @property
    def worker(self) -> str | None:
        """The one that it is on, or was on last."""
        return self._last_worker

    @property
    def attached(self) -> bool:
        return self._sender.client is not None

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
        return self._saving.epoch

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
        return not self.busy and self._saving.durable == self._log.next_seq

    @property
    def waits_for_store(self) -> bool:
        unsaved = self._saving.durable is None or self._outcomes.holds_back or self._sender.adopting
        return (self._saving.on and unsaved) or self._saving.ending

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
        return self._sender.has_token or self.attached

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
            "worker": self._stay.slot.id if self._stay else None,
            "attached": self.attached,
            "mode": "live" if identity.live else "lossless",
        } | self._ledger.describe(self._context.clock())

    @property
    def quiet_seconds(self) -> float:
        return self._context.clock() - self._active_at

    # Transitions

    def _become(self, state: State) -> None:
        assert state in TRANSITIONS[self._state], f"a session cannot go from {self._state} to {state}"
        self._state = state

    def attach(self, client: Client, ack: int | None, store_error: str) -> None:
        """Send the client the outcomes from `ack` on. Raises a refusal, having disturbed nothing."""
        first, count = self._outcomes.first, self._outcomes.count
        ack = first if ack is None else ack
        if ack < first:
            raise errors.SessionLost(f"ack is {ack}, but the outcomes before {first} are no longer kept")
        # After a restart the client is ahead of the snapshot, and sends the frames between them again.
        if ack > count and self._state is not DORMANT:
            raise errors.BadMessage(f"ack is {ack}, but there have been only {count} outcomes")
        # With a shared store a client comes back because no other gateway is better off. It may wait here.
        trouble = self._saving.error or ("" if self._saving.shared else store_error)
        if trouble and self.waits_for_store:
            raise errors.Unavailable(trouble)
        self._sender.attach(client, ack)
        self.keep_alive()
        if self._state is DORMANT:
            self._become(WAITING)

    def adopt(self, client: Client, token: str, nonce: bytes, live: bool) -> None:
        """Give the stream to a client that has none of its frames. The old token stops working."""
        self._identity = replace(self._identity, token=token, nonce=nonce, live=live, adopted=True)
        self._outcomes.rewind(self._log.next_seq)
        self._sender.adopt(client)
        if self._saving.on:
            self._saving.start_over()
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
        self._stay = Stay(slot, self._identity, self._log, self._outcomes.count, self._opening.crashes)
        self._last_worker = slot.id
        self._recoverable = slot.recoverable
        self._saving.set_recoverable(slot.recoverable)
        if self._closing is not None:
            self._stay.close(self._closing)

    def leave(self) -> None:
        """Move off its worker, if it is on one and can."""
        if self._state is PLACED and self._stay is not None and self._recoverable:
            self._become(LEAVING)
            self._stay.leave()

    def _unplace(self, stay: Stay, worker_has_let_go: bool) -> None:
        """Start over from the snapshot."""
        self._become(WAITING)
        self._stay = None
        stay.end(worker_has_let_go)

    def leave_now(self) -> None:
        if self._state is LEAVING and self._stay is not None:
            self._unplace(self._stay, worker_has_let_go=False)

    def retry(self) -> None:
        self._refused_by = None

    def worker_crashed(self, running: list[link.Step]) -> None:
        assert self._stay is not None
        ruling = self._judge.crash(self._case(self._stay), running, self._context.clock())
        self._unplace(self._stay, worker_has_let_go=True)
        self._obey(ruling)

    def inspect(self, step: link.Step) -> bool:
        """Give up a step that has run too long. Returns whether anybody was still waiting for it."""
        assert self._stay is not None
        if (case := self._case(self._stay)).has_given_up(step):
            return False
        self._obey(self._judge.overrun(case, step, self._context.clock()))
        return True

    def _case(self, stay: Stay) -> blame.Case:
        return blame.Case(
            key=stay.key,
            expected=stay.expected,
            answered=self._outcomes.count,
            opening=self._opening,
            log=self._log,
            closing=self._closing,
            has_state=self._has_state,
            recoverable=self._recoverable,
        )

    def _obey(self, ruling: blame.Ruling) -> None:
        if isinstance(ruling, Entry):
            self.cancel(ruling.seq, "worker_crashed")
        elif ruling is not None:
            self.end(ruling)

    def end(self, last: Last, keep_record: bool = False) -> None:
        """`keep_record` leaves the snapshot in the store, for a later server or for code that can read it."""
        if self._last is None:
            self._stop(last, keep_record)
            # Until the store has the end, another gateway could carry the session on, and end it otherwise.
            if self._saving.shared and self._sender.has_token and not keep_record:
                self._write_record()
            self.deliver()

    def _stop(self, last: Last, keep_record: bool) -> None:
        self._become(ENDED)
        self._last = last
        if keep_record:
            self._saving.keep()
        stay, self._stay = self._stay, None
        if stay is not None:
            stay.end(worker_has_let_go=False)
        self._log.cut([], self._log.next_seq, 0)
        self.keep_alive()

    def discard(self, reason: wire.Error, keep_record: bool = False) -> None:
        """End now, whatever the client has yet to read."""
        self.dismiss(reason)
        if self._last is None:
            self._stop(reason, keep_record)
            self.deliver()
        self.forget(reason)

    def forget(self, reason: wire.Error = _UNREAD) -> None:
        if self._state is FORGOTTEN:
            return
        self._become(FORGOTTEN)
        self.dismiss(reason)
        assert self._last is not None
        self._ledger.audience.dismiss(reason if self._saving.ending else self._last)
        self._saving.forget()

    # The client

    def submit(self, frame: wire.Frame, stopping: bool) -> float | None:
        """Returns the frame's deadline, if it has one."""
        if self._sender.adopting:
            raise errors.BadMessage(_TOO_EARLY)
        self._sender.acknowledge(frame.ack)
        if frame.seq < self._log.next_seq or self._last is not None or stopping:
            return None
        now = self._context.clock()
        entry, self._active_at = self._ledger.accept(frame, self._closing is not None, now), now
        if self._stay is not None:
            self._stay.send_frame(entry, frame.seq < self._outcomes.count)
        self._sender.pace()
        return entry.deadline

    def cancel(self, seq: int, code: str = "cancelled") -> None:
        entry = self._ledger.give_up(seq, code, self._context.clock()) if self._last is None else None
        if entry is not None and self._stay is not None:
            self._stay.cancel(entry)

    def close(self) -> None:
        if self._last is not None or self._closing is not None:
            return
        if self._sender.adopting:
            raise errors.BadMessage(_TOO_EARLY)
        self._closing = self._ledger.accept_close()
        if self._stay is not None:
            self._stay.close(self._closing)

    def acknowledge(self, ack: int) -> None:
        self._sender.acknowledge(ack)

    def keep_alive(self) -> None:
        self._active_at = self._context.clock()

    def detach(self) -> None:
        self._sender.detach()
        self.keep_alive()

    def dismiss(self, reason: wire.Error) -> None:
        """Send the client away, if there is one. The session stays, for a resume."""
        if self.attached:
            self._sender.dismiss(reason)
            self.keep_alive()

    def deliver(self) -> None:
        """Send the viewers and the client whatever may go now."""
        if self._saving.shared and self._saving.in_doubt(self._context.clock()):
            return
        last = None if self._saving.ending else self._last
        if self._ledger.audience.viewers:
            self._ledger.audience.show(last)
        sender = self._sender
        if sender.client is None:
            return
        if not sender.greeted:
            if not self._may_greet():
                return self.dismiss(last) if isinstance(last, wire.Error) else None
            sender.greet(self._identity, self._stay.slot.id if self._stay else None)
        sender.send_outcomes()
        if last is not None and not sender.cursor.behind:
            sender.dismiss(last, finished=True)
            self.keep_alive()

    def _may_greet(self) -> bool:
        # A token is given out only for a session that a restart would find again.
        if not self._has_state or (self._saving.on and self._saving.durable is None):
            return False
        if not self._sender.adopting:
            return True
        # An adopter could not send the earlier frames again, so they have to be in the snapshot.
        return self._state is PLACED and (self.saved if self._saving.on else not self.busy)

    # Viewers

    def watch(self, viewer: Viewer) -> None:
        self._ledger.audience.add(viewer)

    def unwatch(self, viewer: Viewer) -> None:
        self._ledger.audience.remove(viewer)

    # The worker

    def hear(self, event: link.StreamEvent, now: float) -> None:
        stay = self._stay
        assert stay is not None
        # By far the most frequent event, so it goes first and by the shortest way.
        if type(event) is link.Done:
            return self._done(stay, event, now)
        match event:
            case link.Partial():
                if event.seq >= self._outcomes.count:
                    self._sender.send_partial(self._ledger.partial(event))
            case link.Failed():
                self._failed(stay, event, now)
            case link.Piece():
                stay.add_piece(event.data)
            case link.Saved():
                self._saved(stay, event)
            case link.Opened():
                self._has_state, self._active_at = True, now
                stay.expect(self._log.position)
                self._opening.acquit()
                self.deliver()
            case link.Left():
                self._unplace(stay, worker_has_let_go=True)
            case link.Stuck():
                self._unplace(stay, worker_has_let_go=False)
            case link.Closed():
                self.end(wire.Closed(Raw(event.data)))
            case link.Lost(code="overloaded") if self._has_state:
                self._refused_by = stay.slot
            case link.Lost(code="overloaded"):
                self.end(wire.error(event.code, event.message, retry_after=1.0))
            case link.Lost():
                self.end(wire.error(event.code, self._explain(event)), event.code == "session_lost")

    def _done(self, stay: Stay, event: link.Done, now: float) -> None:
        stay.expect(event.seq + 1)
        self._active_at = now
        if not self._ledger.succeed(event, self._saving.on, now):
            self._unplace(stay, worker_has_let_go=False)
        self._answered()

    def _failed(self, stay: Stay, event: link.Failed, now: float) -> None:
        seq, code = event.seq, event.code
        entry, message, cause = self._log.settle(seq), self._explain(event), event.message or code
        stay.expect(seq + 1)
        self._active_at = now
        if seq >= self._outcomes.count:
            self._ledger.fail(entry, code, message)
        elif not entry.abort:  # it had a result the first time, so the state cannot be rebuilt
            return self.end(wire.error("session_lost", f"frame {seq} failed in a replay: {cause}"))
        if event.spoiled and not self._recoverable:
            reason = f"frame {seq} failed, and the handler is not recoverable: {cause}"
            return self.end(wire.error("session_lost", reason))
        if event.spoiled:
            self._unplace(stay, worker_has_let_go=True)
        elif code == "dropped" != entry.abort:  # the router has answered otherwise, so `skipped` is one off
            self._unplace(stay, worker_has_let_go=False)
        self._answered()

    def _answered(self) -> None:
        if not self._recoverable:
            self._log.cut([], self._log.settled, 0)
        if self._sender.adopting:
            self._hand_over()
        self.deliver()
        if self._sender.has_left_too_much_unread:
            limit = self._context.limits.max_unread_bytes
            self.discard(wire.error("too_large", f"unread results passed the limit of {limit} bytes"))

    def _explain(self, event: link.Failed | link.Lost) -> str:
        return self._context.explain(self._identity.name, self._last_worker, event)

    # The store, and time

    def _saved(self, stay: Stay, event: link.Saved) -> None:
        self._log.cut(stay.take_snapshot(), event.position, event.skipped)
        if event.waits:
            stay.wait_at(event.position)
        if self._saving.on:
            self._write_record()
        else:
            stay.proceed(event.position)

    def _write_record(self) -> None:
        log, last = self._log, b"" if self._last is None else wire.encode(self._last)
        position = self._outcomes.count if last else log.position
        unread = [] if self._sender.adopting else self._outcomes.encoded_before(position)
        self._saving.save(
            Record(self._identity, position, log.skipped, unread, log.snapshot, self.epoch, last)
        )

    def committed(self, record: Record) -> None:
        self._saving.committed(record)
        self._outcomes.release(record.position)
        if self._stay is not None:
            self._stay.proceed(record.position)
        self.deliver()

    def not_committed(self, message: str) -> None:
        """Its record does not fit in a store that works."""
        self._saving.not_committed(message)
        if self.waits_for_store:
            self.dismiss(wire.error("unavailable", message))

    def send_away(self, reason: wire.Error) -> None:
        """Dismiss the client, unless that would lose it the session."""
        if self._sender.can_be_sent_away:
            self.dismiss(reason)

    def tick(self, now: float) -> None:
        self._ledger.meter.tick(now)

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
        if self._stay is not None:
            self._stay.cancel(entry, answered=True)
        self.deliver()

    def wind_down(self, force: bool, store_works: bool) -> None:
        """Step aside for a server that stops: once all is answered, read and saved, or else by `force`."""
        stored = self._saving.on
        if stored and not self.busy:
            self.leave()
        unsaved = stored and (self._stay is not None or self._saving.durable != self._log.position)
        unread = self.attached and self._sender.cursor.behind
        if force or not (self.busy or unread or (unsaved and store_works and not self._saving.error)):
            self.discard(wire.error("shutting_down", "the server is stopping"), keep_record=True)
