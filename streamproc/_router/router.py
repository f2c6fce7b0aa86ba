"""Which sessions exist and which worker holds each, through crashes, drains and the passing of time."""

import itertools
import math
import uuid
from collections import Counter
from collections.abc import Callable, Iterator

from streamproc._protocol import link, wire
from streamproc._router.admission import Admission
from streamproc._router.limits import Limits
from streamproc._router.pool import Pool, Slot
from streamproc._router.record import Identity, Record, Store, StreamName
from streamproc._router.session import Session

#: Room for a frame's attempts in one run of the server, so that a later run's are all higher.
_ATTEMPTS_PER_RUN = 1000


class Router:
    """`wake` is called when `take_commands` has something, or `next_deadline` has moved closer."""

    def __init__(
        self,
        limits: Limits,
        clock: Callable[[], float],
        wake: Callable[[], None],
        store: Store | None = None,
        debug: bool = False,
    ) -> None:
        self.limits = limits
        self.clock = clock
        self.store = store
        self.debug = debug
        self.admission = Admission(self)
        self.on_batch: Callable[[Slot, link.Ran], None] = lambda slot, ran: None
        self.new_uid: Callable[[], str] = lambda: uuid.uuid4().hex
        self.pools: dict[str, Pool] = {}
        self.sessions: dict[StreamName, Session] = {}
        #: By token, oldest first: sessions whose last answers the client may still come back for.
        self.ended: dict[str, Session] = {}
        self.streams_by_space: Counter[str] = Counter()
        #: As of the last sweep.
        self.log_bytes = 0
        self.next_deadline = math.inf
        self.store_error = ""
        self.stopping = False
        self._wake = wake
        self._keys = itertools.count(1)
        self._with_commands: list[Slot] = []
        self._with_deadlines: dict[Session, None] = {}

    # Workers

    def add_slot(self, handler: str, id: str, device: str) -> Slot:
        pool = self.pools.setdefault(handler, Pool(handler, self.limits.max_streams))
        pool.slots.append(Slot(id, pool, device, self._note_commands))
        return pool.slots[-1]

    def _note_commands(self, slot: Slot) -> None:
        self._with_commands.append(slot)
        self._wake()

    def take_commands(self) -> Iterator[tuple[Slot, list[link.Command]]]:
        while self._with_commands:
            slot = self._with_commands.pop()
            commands, slot.outbox = slot.outbox, []
            if commands:
                yield slot, commands

    def worker_ready(self, slot: Slot, ready: link.Ready) -> None:
        pool = slot.pool
        if pool.traits is None:
            # Restored sessions could not be resumed until now.
            for session in self.sessions.values():
                if session.pool is pool:
                    session.active_at = self.clock()
        slot.ready, slot.pid, pool.traits, pool.failed_starts = True, ready.pid, ready.traits, 0
        slot.recoverable = ready.traits.recoverable
        self._place_waiting(pool)

    def worker_gone(self, slot: Slot) -> None:
        """Its process has ended, whether by a crash or after a drain."""
        trying, slot.trying = slot.trying, None
        slot.ready, slot.pid, slot.outbox = False, None, []
        slot.vacating.clear()
        for session in list(slot.sessions.values()):
            session.unplace()
            if reason := session.worker_crashed(trying):
                self.end(session, reason)
            else:
                self.place(session)

    def worker_failed_to_start(self, slot: Slot, message: str) -> None:
        slot.pool.failed_starts += 1
        slot.pool.start_error = message
        self._refuse_waiting(slot.pool)

    def drain(self, slot: Slot) -> None:
        """Move its streams away. It is empty once those that cannot move have ended."""
        slot.draining = True
        for session in slot.sessions.values():
            session.leave()

    def balance(self, pool: Pool) -> None:
        serving = [slot for slot in pool.slots if slot.serving]
        staying = {slot: [s for s in slot.sessions.values() if not s.leaving] for slot in serving}
        total = sum(map(len, staying.values()))
        # The fullest workers get the larger shares, so that the fewest streams move.
        for rank, slot in enumerate(sorted(serving, key=lambda slot: -len(staying[slot]))):
            for session in staying[slot][total // len(serving) + (rank < total % len(serving)) :]:
                session.leave()

    # Sessions

    def add(self, session: Session) -> None:
        self.sessions[session.identity.name] = session
        self.streams_by_space[session.identity.name.space] += 1
        session.pool.streams += 1

    def restore(self, record: Record) -> None:
        """Take a stored session back, oldest first. It gets a worker when its client returns."""
        assert self.store is not None
        if (pool := self.pools.get(record.identity.name.handler)) is None:
            return
        if older := self.sessions.get(record.identity.name):
            self.discard(older, wire.error("session_lost", "a new session took the stream's ID"))
        self.add(Session(record, pool, self.store.run * _ATTEMPTS_PER_RUN, self.clock()))

    def place(self, session: Session, preferred: Slot | None = None) -> None:
        if self.stopping and not session.busy:
            return
        if (slot := session.pool.choose(preferred)) is None:
            session.pool.waiting[session] = None
        elif session.opened and not slot.recoverable:
            session.keep_record = True
            self.end(session, wire.error("session_lost", "the handler's new code is not recoverable"))
        else:
            session.recoverable = slot.recoverable
            session.stored = slot.recoverable and self.store is not None
            session.place(slot, next(self._keys))

    def vacated(self, slot: Slot, key: int) -> None:
        slot.vacating.discard(key)
        self._place_waiting(slot.pool)

    def _place_waiting(self, pool: Pool) -> None:
        while pool.waiting and pool.choose(None):
            session = next(iter(pool.waiting))
            del pool.waiting[session]
            self.place(session)

    def _refuse_waiting(self, pool: Pool) -> None:
        if pool.broken:
            reason = wire.error("unavailable", f"no worker for {pool.name!r} can start: {pool.start_error}")
            for session in pool.waiting:
                if session.connection is not None:
                    session.connection.fail(reason)

    def end(self, session: Session, final: wire.Closed | wire.Error) -> None:
        """Free the session's place. Its outcomes and `final` are kept until the client has them."""
        if session.final is not None:
            return
        session.final, session.active_at = final, self.clock()
        name, pool = session.identity.name, session.pool
        del self.sessions[name]
        self.streams_by_space[name.space] -= 1
        pool.streams -= 1
        pool.waiting.pop(session, None)
        self._with_deadlines.pop(session, None)
        if slot := session.unplace():
            slot.send(link.Drop(session.key))
            slot.vacating.add(session.key)
        session.log.cut([], session.log.next_seq, 0)
        self.ended[session.identity.token] = session
        if len(self.ended) > self.limits.max_ended:
            self.forget(next(iter(self.ended.values())))
        if session.connection is not None:
            session.connection.deliver()

    def forget(self, session: Session) -> None:
        """Remove the last trace of an ended session."""
        if self.ended.pop(session.identity.token, None) is None:
            return
        if session.connection is not None:
            session.connection.fail(
                wire.error("session_lost", "the session's last answers were not read in time")
            )
        if session.stored and not session.keep_record and self.store is not None:
            self.store.delete(session.identity.uid)

    def discard(self, session: Session, reason: wire.Error) -> None:
        """End the session now, whatever its client has yet to read."""
        if session.connection is not None:
            session.connection.fail(reason)
        self.end(session, reason)
        self.forget(session)

    # The store

    def committed(self, identity: Identity, position: int) -> None:
        session = self.ended.get(identity.token) or self.sessions.get(identity.name)
        if session is not None and session.identity.uid == identity.uid:
            session.durable = position
            session.outcomes.release(position)
            if session.connection is not None:
                session.connection.deliver()

    def waits_for_store(self, session: Session) -> bool:
        return session.stored and (session.durable is None or bool(session.outcomes.held))

    def store_failed(self, message: str) -> None:
        """The store keeps trying. Clear `store_error` once it succeeds."""
        self.store_error = message
        for session in [*self.sessions.values(), *self.ended.values()]:
            if session.connection is not None and self.waits_for_store(session):
                session.connection.fail(wire.error("unavailable", message))

    # Time

    def watch_deadline(self, session: Session, deadline: float) -> None:
        self._with_deadlines[session] = None
        if deadline < self.next_deadline:
            self.next_deadline = deadline
            self._wake()

    def enforce_deadlines(self) -> None:
        now, self.next_deadline = self.clock(), math.inf
        sessions, self._with_deadlines = self._with_deadlines, {}
        for session in sessions:
            for entry in session.log.since(session.outcomes.count):
                if entry.deadline is not None and entry.deadline <= now:
                    session.cancel(entry.seq, "deadline")
                elif entry.deadline is not None:
                    self.watch_deadline(session, entry.deadline)

    def sweep(self) -> None:
        """Expire what has waited too long. Call about once a second."""
        now, limits = self.clock(), self.limits
        for pool in self.pools.values():
            self._refuse_waiting(pool)
        for session in list(self.sessions.values()):
            if session.pool.traits is None or (session.busy and not session.pool.broken):
                continue
            quiet = now - session.active_at
            if session.connection is None and quiet > limits.detached_seconds:
                self.discard(session, wire.error("session_lost", "the client did not come back in time"))
            elif session.connection is not None and quiet > limits.idle_seconds:
                self.discard(session, wire.error("idle", f"no frame came for {limits.idle_seconds:g} s"))
        for session in list(self.ended.values()):
            patience = limits.detached_seconds if session.connection is None else limits.idle_seconds
            if now - session.active_at > patience:
                self.forget(session)
        self.log_bytes = sum(session.log.size for session in self.sessions.values())

    def wind_down(self, force: bool = False) -> bool:
        """Take no more frames, finish those accepted, and save. Call until it returns True."""
        self.stopping = True
        for session in list(self.sessions.values()):
            if session.stored and not session.busy:
                session.leave()
            unsaved = session.stored and (session.slot is not None or session.durable != session.log.position)
            unread = session.connection is not None and session.outcomes.sent < session.outcomes.count
            if force or not (session.busy or unread or (unsaved and not self.store_error)):
                session.keep_record = True
                self.discard(session, wire.error("shutting_down", "the server is stopping"))
        return not self.sessions and (force or all(s.connection is None for s in self.ended.values()))
