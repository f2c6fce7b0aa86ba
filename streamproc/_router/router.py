"""Moves sessions along: on what clients, workers and the store say, and with time. Their only caller."""

import math
import uuid
from collections.abc import Callable, Iterator

from streamproc import errors
from streamproc._protocol import link, wire
from streamproc._router import admission
from streamproc._router.attachment import AttachedClient
from streamproc._router.context import SessionContext
from streamproc._router.limits import Limits
from streamproc._router.log import GRACE_SECONDS
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.record import Caller, Identity, Record, Store, StreamName
from streamproc._router.registry import Registry
from streamproc._router.session import ENDED, FORGOTTEN, LEAVING, PLACED, WAITING, ServerSession
from streamproc._router.viewers import Viewer

REPLACED = wire.error("session_lost", "a new session took the stream's ID")
_LOGS_ARE_FULL = wire.error(
    "too_large", "the logs are far past --max-log-bytes, and this stream's is too large"
)


class Router:
    """`wake` is called when `take_commands` has something, or `next_deadline` has moved closer."""

    def __init__(
        self,
        limits: Limits,
        clock: Callable[[], float],
        wake: Callable[[], None],
        store: Store | None = None,
        debug: bool = False,
        new_uid: Callable[[], str] = lambda: uuid.uuid4().hex,
    ) -> None:
        self.limits = limits
        self.pools: dict[str, WorkerPool] = {}
        self.registry = Registry(limits)
        self.admission = admission.Admission(
            limits, self.pools, self.registry, lambda: self.stopping, new_uid
        )
        self.next_deadline = math.inf
        self.store_error = ""
        self.stopping = False
        self._context = SessionContext(limits, clock, store, debug)
        self._clock, self._wake = clock, wake
        self._with_commands: list[Slot] = []
        self._with_deadlines: dict[ServerSession, None] = {}
        self._batch_observers: list[Callable[[Slot, link.BatchRan], None]] = []

    def _add(self, record: Record, pool: WorkerPool) -> ServerSession:
        if not record.last and (older := self.registry.named(record.identity.name)):
            self.discard(older, REPLACED)
        self.registry.add(session := ServerSession(record, pool, self._context))
        return session

    def _follow(self, session: ServerSession, preferred: Slot | None = None) -> None:
        """Call after anything that may have changed the session's state."""
        name = session.identity.name
        pool = self.pools[name.handler]
        if session.state is WAITING and (session.busy or not self.stopping) and not session.refused_by:
            if (slot := pool.choose(preferred)) is None:
                return pool.wait(name)
            pool.stop_waiting(name)
            session.place(slot)
        if session.state in (ENDED, FORGOTTEN) and self.registry.named(name) is session:
            self.registry.note_ended(session)
            pool.stop_waiting(name)
            self._with_deadlines.pop(session, None)
        if session.state is ENDED and not session.reachable:
            session.forget()
        if session.state is FORGOTTEN:
            self.registry.remove(session)
        while (surplus := self.registry.surplus(name.space)) is not None:
            surplus.forget()
            self.registry.remove(surplus)

    def discard(self, session: ServerSession, reason: wire.Failure) -> None:
        session.discard(reason)
        self._follow(session)

    def forget(self, session: ServerSession) -> None:
        """Remove the last trace of an ended session."""
        session.forget()
        self._follow(session)

    # Clients

    def open(
        self,
        caller: Caller,
        name: StreamName,
        request: wire.Open,
        client: AttachedClient,
        options_are_text: bool,
    ) -> ServerSession:
        """A new, resumed or adopted session; call `deliver` next. A refusal is raised, and disturbs none."""
        self.admission.check_caller(caller, name)
        if (session := self.registry.find(name, request)) is not None:
            session.attach(client, request.ack, self.store_error)
        elif request.token is not None:
            raise errors.SessionLost(admission.NO_SESSION)
        else:
            identity = self.admission.new_identity(caller, name, request, options_are_text)
            if self.store_error and self.admission.recoverable(name.handler):
                raise errors.Unavailable(self.store_error)
            self.admission.check_free(name)
            if (session := self._adopt(identity, request, client)) is None:
                return self.begin(identity, client)
        self._follow(session)
        return session

    def _adopt(self, new: Identity, request: wire.Open, client: AttachedClient) -> ServerSession | None:
        session = self.registry.named(new.name)
        if not request.adopt or session is None or not session.adoptable:
            return None
        session.adopt(client, new.token, new.nonce, new.live)
        return session

    def begin(self, identity: Identity, client: AttachedClient, epoch: int = 0) -> ServerSession:
        session = self._add(Record(identity, 0, 0, [], [], epoch), self.pools[identity.name.handler])
        session.attach(client, 0, self.store_error)
        self._follow(session)
        return session

    # A client's messages

    def submit(self, session: ServerSession, frame: wire.Frame) -> None:
        if (deadline := session.submit(frame, self.stopping)) is not None:
            self._watch_deadline(session, deadline)

    def cancel(self, session: ServerSession, seq: int) -> None:
        session.cancel(seq)
        self._expect_an_answer(session)

    def close(self, session: ServerSession) -> None:
        # A server that is stopping ignores frames, so it must ignore the close behind them too.
        if not self.stopping:
            session.close()

    def acknowledge(self, session: ServerSession, ack: int) -> None:
        session.acknowledge(ack)

    def keep_alive(self, session: ServerSession) -> None:
        session.keep_alive()

    def deliver(self, session: ServerSession) -> None:
        session.deliver()

    def detach(self, session: ServerSession) -> None:
        session.detach()

    def watch(self, name: StreamName, viewer: Viewer) -> ServerSession:
        admission.check_handler(self.pools, name.handler, self.stopping)
        if (session := self.registry.named(name)) is None:
            raise admission.unknown_stream(name)
        session.watch(viewer)
        return session

    def unwatch(self, session: ServerSession, viewer: Viewer) -> None:
        session.unwatch(viewer)

    # Workers

    def add_slot(self, handler: str, id: str, device: str) -> Slot:
        pool = self.pools.setdefault(handler, WorkerPool(handler, self.limits.max_streams))
        return pool.add_slot(id, device, self._note_commands)

    def _note_commands(self, slot: Slot) -> None:
        self._with_commands.append(slot)
        self._wake()

    def take_commands(self) -> Iterator[tuple[Slot, list[link.Command]]]:
        while self._with_commands:
            slot = self._with_commands.pop()
            if commands := slot.take_commands():
                yield slot, commands

    def observe_batches(self, observer: Callable[[Slot, link.BatchRan], None]) -> None:
        self._batch_observers.append(observer)

    def hear(self, slot: Slot, report: link.WorkerReport) -> None:
        now = self._clock()
        slot.note_report(report)
        for event in report.events:
            if type(event) is link.FrameDone or isinstance(event, link.StreamEvent):
                if (name := slot.streams.get(event.key)) is not None:
                    session = self.registry[name]
                    session.hear(event, now)
                    if session.state is not PLACED:
                        # A roll-back stays on its worker, and a stream that was asked to leave does not.
                        self._follow(session, preferred=None if type(event) is link.Released else slot)
                elif type(event) is link.Released:
                    slot.vacated(event.key)
                    self._place_waiting(slot.pool)
            elif type(event) is link.BatchRan:
                slot.note_batch(event)
                for observer in self._batch_observers:
                    observer(slot, event)
            elif type(event) is link.WorkerReady:
                self._worker_ready(slot, event)

    def _worker_ready(self, slot: Slot, ready: link.WorkerReady) -> None:
        if slot.pool.traits is None:
            # Restored sessions could not be resumed until now.
            for session in self.registry.open_sessions():
                if session.identity.name.handler == slot.pool.name:
                    session.keep_alive()
        slot.started(ready)
        self._place_waiting(slot.pool)

    def inspect(self, slot: Slot, activity: link.Activity) -> list[link.Step]:
        """Give up what has run too long on a thread. Returns the steps that nobody waits for."""
        slot.note_activity(activity)
        self._place_waiting(slot.pool)
        abandoned = []
        for step in activity.steps:
            if step.key == link.SEVERAL:
                continue
            session = self.registry[name] if (name := slot.streams.get(step.key)) else None
            if session is None or not session.inspect(step):
                abandoned.append(step)
            else:
                self._expect_an_answer(session)
                self._follow(session)
        return abandoned

    def worker_gone(self, slot: Slot, running: list[link.Step]) -> None:
        """Its process has ended, whether by a crash or after a drain."""
        slot.emptied()
        for session in self._on(slot):
            session.worker_crashed(running)
            self._follow(session)

    def worker_failed_to_start(self, slot: Slot, message: str) -> None:
        slot.pool.worker_failed_to_start(message)
        self._refuse_waiting(slot.pool)

    def drain(self, slot: Slot) -> None:
        """Move its streams away. It is empty once those that cannot move have ended."""
        slot.drain()
        for session in self._on(slot):
            session.leave()

    def hurry(self, slot: Slot) -> None:
        """Move the streams that were asked to leave, without waiting for their frames."""
        for session in self._on(slot):
            session.leave_now()
            self._follow(session)

    def balance(self, pool: WorkerPool) -> None:
        for name in pool.surplus(lambda name: self.registry[name].state is PLACED):
            self.registry[name].leave()

    def count_leaving(self, slot: Slot) -> int:
        return sum(session.state is LEAVING for session in self._on(slot))

    def _on(self, slot: Slot) -> list[ServerSession]:
        return [self.registry[name] for name in slot.streams.values()]

    def _place_waiting(self, pool: WorkerPool) -> None:
        while pool.waiting and pool.choose():
            name = next(iter(pool.waiting))
            pool.stop_waiting(name)
            self._follow(self.registry[name])

    def _refuse_waiting(self, pool: WorkerPool) -> None:
        if pool.broken:
            reason = wire.error("unavailable", f"no worker for {pool.name!r} can start: {pool.start_error}")
            for name in pool.waiting:
                self.registry[name].dismiss(reason)

    # The store

    def restore(self, record: Record) -> None:
        """Take a stored session back, oldest first. It gets a worker when its client returns."""
        if (pool := self.pools.get(record.identity.name.handler)) is not None:
            self._add(record, pool)

    def committed(self, record: Record) -> None:
        if session := self._writer_of(record):
            session.committed(record)

    def not_committed(self, record: Record, message: str) -> None:
        if session := self._writer_of(record):
            session.not_committed(message)

    def _writer_of(self, record: Record) -> ServerSession | None:
        session = self.registry.session(record.identity.uid)
        if session and (session.epoch, session.identity.token) == (record.epoch, record.identity.token):
            return session
        return None

    def store_failed(self, message: str) -> None:
        """The store keeps trying."""
        self.store_error = message

    def store_recovered(self) -> None:
        self.store_error = ""

    def send_away(self, reason: wire.Failure, everyone: bool) -> None:
        """Dismiss the clients that wait for the store, or all, as far as they can come back."""
        for session in self.registry.sessions():
            if everyone or session.waits_for_store:
                session.send_away(reason)

    def dismiss(self, session: ServerSession, reason: wire.Failure) -> None:
        """Send its client away, if that one can come back."""
        session.send_away(reason)

    def deliver_all(self) -> None:
        for session in self.registry.sessions():
            session.deliver()

    def save_soon(self, session: ServerSession) -> None:
        if not session.busy:
            session.leave()  # a move saves the state

    def give_up(self, session: ServerSession, reason: wire.Failure) -> None:
        """Forget it here, and leave its record for whoever carries it on."""
        session.discard(reason, keep_record=True)
        self._follow(session)

    # Time

    def _watch_deadline(self, session: ServerSession, deadline: float) -> None:
        self._with_deadlines[session] = None
        if deadline < self.next_deadline:
            self.next_deadline = deadline
            self._wake()

    def _expect_an_answer(self, session: ServerSession) -> None:
        if session.busy:
            self._watch_deadline(session, self._clock() + GRACE_SECONDS)

    def enforce_deadlines(self) -> None:
        now, self.next_deadline = self._clock(), math.inf
        sessions, self._with_deadlines = self._with_deadlines, {}
        for session in sessions:
            if (deadline := session.enforce_deadlines(now)) < math.inf:
                self._watch_deadline(session, deadline)

    def excuse_silence(self) -> None:
        """This process was held up, so clients' frames may be waiting unread."""
        for session in self.registry.sessions():
            session.keep_alive()

    def sweep(self) -> None:
        """Expire what has waited too long. Call about once a second."""
        limits = self.limits
        for pool in self.pools.values():
            self._refuse_waiting(pool)
        for session in self.registry.sessions():
            if session.state is WAITING and (slot := session.refused_by) is not None:
                session.retry()
                self._follow(session, preferred=slot.pool.after(slot))
            if session.quiet_seconds <= (
                limits.idle_seconds if session.attached else limits.detached_seconds
            ):
                continue
            pool = self.pools[session.identity.name.handler]
            if session.state in (ENDED, FORGOTTEN):
                self.forget(session)
            elif pool.traits is None or (session.busy and not pool.broken and not self._is_deserted(session)):
                continue  # the wait is the server's doing
            elif session.attached:
                self.discard(session, wire.error("idle", f"no frame came for {limits.idle_seconds:g} s"))
            else:
                self.discard(session, wire.error("session_lost", "the client did not come back in time"))
        now, sessions = self._clock(), self.registry.open_sessions()
        for session in sessions:
            session.tick(now)
        for name in self.admission.logs.weigh({each.identity.name: each.log_bytes for each in sessions}):
            self.discard(self.registry[name], _LOGS_ARE_FULL)

    def _is_deserted(self, session: ServerSession) -> bool:
        """A frame that never ends must not keep a session for ever after its client has gone."""
        limits = self.limits
        patience = limits.detached_seconds + min(limits.abandoned_seconds, limits.idle_seconds)
        return not session.attached and session.quiet_seconds > patience

    def wind_down(self, force: bool = False) -> bool:
        """Take no more frames, finish those accepted, and save. Call until it returns True."""
        self.stopping = True
        for session in self.registry.open_sessions():
            session.wind_down(force, store_works=not self.store_error)
            self._follow(session)
        unread = any(each.attached for each in self.registry.sessions())
        return not self.registry.names() and (force or not unread)
