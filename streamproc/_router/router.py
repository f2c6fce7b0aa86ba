"""Moves sessions along, on what clients, workers and the store say, and with time."""

import math
import uuid
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from streamproc import errors
from streamproc._protocol import link, wire
from streamproc._router import admission
from streamproc._router.attachment import AttachedClient
from streamproc._router.balance import Placed, Weights, plan_moves
from streamproc._router.context import SessionContext
from streamproc._router.hangs import BusyStream, HangDetector, oldest_blocking
from streamproc._router.history import History
from streamproc._router.limits import Limits
from streamproc._router.log import GRACE_SECONDS
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.record import Caller, Identity, Record, Store, StreamName
from streamproc._router.registry import Registry
from streamproc._router.segment import Segment
from streamproc._router.session import ServerSession
from streamproc._router.sleep import IdleAction, IdleSearch, idle_action
from streamproc._router.states import ASLEEP, ENDED, FORGOTTEN, LEAVING, PLACED, WAITING
from streamproc._router.timing import Sampler
from streamproc._router.viewers import Viewer

REPLACED = wire.error("session_lost", "a new session took the stream's ID")
_EXPIRED = wire.error("session_lost", "the client did not come back in time")
_LOGS_ARE_FULL = wire.error(
    "too_large", "the logs are far past --max-log-bytes, and this stream's is too large"
)


def _ran_out_of_memory(event: link.StreamEvent) -> bool:
    failure = event.cause if type(event) is link.SaveFailed else event
    return isinstance(failure, link.FrameFailed | link.StreamLost) and failure.out_of_memory


class Router:
    """`wake` is called when `take_commands` has something, or `next_deadline` has moved closer."""

    def __init__(
        self,
        limits: Limits,
        clock: Callable[[], float],
        wake: Callable[[], None],
        store: Store,
        debug: bool = False,
        new_uid: Callable[[], str] = lambda: uuid.uuid4().hex,
    ) -> None:
        self.limits = limits
        self.pools: dict[str, WorkerPool] = {}
        self.registry = Registry(limits)
        self.store = store
        self._idle = IdleSearch(clock)
        self.admission = admission.Admission(
            limits, self.pools, self.registry, store, self._idle, clock, lambda: self.stopping, new_uid
        )
        self.next_deadline = math.inf
        self.store_error = ""
        self.stopping = False
        #: The cores that all the workers share, if they are on this machine.
        self.cores: int | None = None
        #: Told of a worker that ran out of memory. Returns whether some will be freed, so that a retry helps.
        self.on_out_of_memory: Callable[[Slot], bool] = lambda slot: False
        #: The sessions whose answered frames a shutdown could not save.
        self.unsaved_at_stop = 0
        self.history, self.sampler = History(limits.max_history_bytes, clock), Sampler()
        self._context = SessionContext(limits, clock, store, debug, self.history, self.sampler)
        self.clock, self._wake = clock, wake
        self._hangs: dict[str, HangDetector] = {}
        self._with_commands: list[Slot] = []
        self._with_deadlines: dict[ServerSession, None] = {}
        self._batch_observers: list[Callable[[Slot, link.BatchRan], None]] = []

    @property
    def keep_seconds(self) -> dict[str, float]:
        return {name: pool.keep_seconds for name, pool in self.pools.items()}

    def _add(self, record: Record, pool: WorkerPool) -> ServerSession:
        name = record.identity.name
        if not record.last and (older := self.registry.named(name)):
            self.discard(older, REPLACED)
        if not record.last and (ended := self.registry.ended(name)):
            ended.give_up_name()
        self.registry.add(session := ServerSession(record, pool, self._context))
        return session

    def _follow(self, session: ServerSession, preferred: Slot | None = None) -> None:
        """Call after anything that may have changed the session's state."""
        name = session.identity.name
        pool, is_open = self.pools[name.handler], self.registry.named(name) is session
        session.advance()
        if session.state is WAITING and not session.refused_by:
            self._place(session, pool, preferred)
        if session.state is ASLEEP and session.resumable and not (session.attached or session.watched):
            session.evict()
            self.history.leave(session.identity, session.stats, pool.keep_seconds, ended=False)
        elif session.state in (ENDED, FORGOTTEN) and is_open:
            self.history.leave(session.identity, session.stats, pool.keep_seconds, ended=True)
            if (
                session.load.real_time
                and not session.is_opening
                and session in self.registry.awake[pool.name]
            ):
                self.admission.keep_place(name)
        self.registry.update(session)
        if session.state is WAITING:
            pool.wait(name)
            self._make_room(pool)
        elif is_open:
            pool.stop_waiting(name)
        if session.state in (ENDED, FORGOTTEN):
            self._with_deadlines.pop(session, None)
        if session.state is ENDED and not session.is_worth_keeping:
            session.forget()
        if session.state is FORGOTTEN:
            self.registry.remove(session)
        while (surplus := self.registry.surplus(name.space)) is not None:
            surplus.forget()
            self.registry.remove(surplus)

    def _place(self, session: ServerSession, pool: WorkerPool, preferred: Slot | None) -> None:
        if (code := session.code_to_replay) is not None and not pool.may_run(code):
            session.lose_unsaved_frames()
        preferred = preferred or session.preferred
        real_time = session.load.real_time
        if session.state is WAITING and (slot := pool.choose(preferred, session.code_to_replay, real_time)):
            session.place(slot, preferred)

    def _make_room(self, pool: WorkerPool) -> None:
        if not self.store_error:
            for session in self._idle.to_put_to_sleep(pool, self.registry.awake[pool.name]):
                if not session.sleepy:
                    self.sleep(session)

    def sleep(self, session: ServerSession) -> None:
        session.sleep()
        self._follow(session)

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
        elif (session := self.registry.joinable(name, request)) is not None:
            self._check_available(name)
            session.join(client)
        else:
            if isinstance(request, wire.OpenWriteThrough):
                self.admission.check_join(name, request)
            identity = self.admission.new_identity(caller, name, request, options_are_text)
            self._check_available(name)
            if (session := self._adopt(identity, request, client)) is None:
                self.admission.check_store(name)
                return self.begin(identity, client)
        self._follow(session)
        return session

    def _check_available(self, name: StreamName) -> None:
        if self.store_error and self.admission.recoverable(name.handler):
            raise errors.Unavailable(self.store_error)
        self.admission.check_free(name)

    def _adopt(self, new: Identity, request: wire.Open, client: AttachedClient) -> ServerSession | None:
        session = self.registry.named(new.name)
        if not request.adopt or session is None or not session.adoptable:
            return None
        session.adopt(client, new)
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
        if session.state is not PLACED:
            self._follow(session)

    def cancel(self, session: ServerSession, seq: int) -> None:
        session.cancel(seq)
        self._expect_an_answer(session)

    def close(self, session: ServerSession, all_answered: bool = False) -> None:
        # A server that is stopping ignores frames, so it must ignore a close that may be behind some.
        if all_answered or not self.stopping:
            session.close()
            self._follow(session)

    def begin_detach(self, session: ServerSession, ack: int) -> None:
        # A server that is stopping may have ignored new frames, or those sent again after a crash.
        if not self.stopping or ack == session.answered == session.next_seq:
            session.begin_detach(ack)
            self.deliver(session)

    def deliver(self, session: ServerSession) -> None:
        session.deliver()
        if session.state is not PLACED or session.sleepy:
            self._follow(session)

    def detach(self, session: ServerSession, keep_alive: bool = True) -> None:
        session.detach()
        if keep_alive:
            session.keep_alive()
        self._follow(session)

    def watch(self, name: StreamName, viewer: Viewer) -> ServerSession:
        admission.check_handler(self.pools, name.handler, self.stopping)
        if (session := self.registry.named(name)) is None:
            raise admission.unknown_stream(name)
        session.watch(viewer)
        return session

    # Workers

    def add_slot(self, handler: str, id: str, device: str) -> Slot:
        pool = self.pools.setdefault(handler, WorkerPool(handler, self.limits))
        self._hangs.setdefault(handler, HangDetector(pool, self.limits.hung_seconds))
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
        now = self.clock()
        slot.note_report(report)
        for event in report.events:
            if type(event) is link.FrameDone or isinstance(event, link.StreamEvent):
                if (name := slot.streams.get(event.key)) is not None:
                    session = self.registry[name]
                    if type(event) is link.FrameDone or self._lets_through(slot, session, event):
                        session.hear(event, now)
                    if type(event) is link.Released:  # it was asked to leave, so those that wait come first
                        self._place_waiting(slot.pool)
                        self._follow(session)
                    elif session.state is not PLACED:
                        self._follow(session, preferred=slot)  # a roll-back stays on its worker
                elif type(event) is link.Released:
                    slot.vacated(event.key)
                    self._place_waiting(slot.pool)
            elif type(event) is link.BatchRan:
                slot.note_batch(event)
                for observer in self._batch_observers:
                    observer(slot, event)
            elif type(event) is link.UsageMeasured:
                sharing = sum(bool(each.streams) for pool in self.pools.values() for each in pool.slots)
                slot.note_usage(event, self.cores and self.cores / max(sharing, 1))
            elif type(event) is link.WorkerReady:
                self._worker_ready(slot, event)
            elif type(event) is link.ModulesImported:
                slot.note_imports(event.modules)
                for session in self._on(slot):
                    session.note_code(slot)
        if slot.pool.waiting:
            self._make_room(slot.pool)

    def _lets_through(self, slot: Slot, session: ServerSession, event: link.StreamEvent) -> bool:
        """Acts on an event that concerns the other streams too. False if the session is not to hear it."""
        if type(event) is link.StreamOpened:
            # Only now is it known that a stream in lossless mode, such as a talker, is real-time.
            if event.real_time and session.is_opening and not session.load.real_time:
                try:
                    self.admission.check_load(session.identity.name)
                except errors.Overloaded as refusal:
                    session.end(wire.error(refusal.code, str(refusal), retry_after=refusal.retry_after))
                    return False
            slot.load.set_real_time(event.key, event.real_time)
        elif _ran_out_of_memory(event) and self.on_out_of_memory(slot) and session.recoverable:
            session.try_elsewhere()
            return False
        return True

    def _worker_ready(self, slot: Slot, ready: link.WorkerReady) -> None:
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

    def check_for_hang(self, slot: Slot, activity: link.Activity) -> bool:
        """Sets the slot's `hang`, and returns whether to kill the worker for it."""
        streams = slot.streams.items() if oldest_blocking(activity) else ()
        sessions = {key: self.registry[name] for key, name in streams}
        busy = [
            BusyStream(key, each.identity.uid, each.answered, each.unanswered)
            for key, each in sessions.items()
            if each.busy
        ]
        hang = self._hangs[slot.pool.name].look(slot, activity, busy)
        slot.hang = hang.description if hang else ""
        # In a shared batch any of the streams may be the cause, and would hang the next worker too.
        if hang and hang.step.key != link.SEVERAL:
            for key, session in sessions.items():
                if key != hang.step.key and set(slot.pool.with_room(session.code_to_replay)) - {slot}:
                    session.leave()
                    session.leave_now()
                    self._follow(session)
        return hang is not None and hang.kill

    def worker_gone(self, slot: Slot, running: list[link.Step]) -> None:
        """Its process has ended. If it is still draining, streams need a new one with the same code."""
        was_ready = slot.ready
        slot.emptied()
        self._hangs[slot.pool.name].forget(slot)
        for session in (sessions := self._on(slot)):
            session.worker_crashed(running)
            slot.pool.wait(session.identity.name)
        if slot.draining and not (was_ready and self._is_needed(slot)):
            slot.end_drain()
        for session in sessions:
            self._follow(session)

    def worker_failed_to_start(self, slot: Slot, message: str) -> None:
        slot.pool.worker_failed_to_start(message)
        self._refuse_waiting(slot.pool)

    def drain(self, slot: Slot) -> None:
        """Move its streams away. It is empty once those that cannot move have ended."""
        slot.drain()
        for session in self._on(slot):
            session.leave()

    def is_drained(self, slot: Slot) -> bool:
        """Whether it has no streams, and no stream waits for it as the last worker with the old code."""
        return slot.draining and not slot.streams and not self._is_needed(slot)

    def _is_needed(self, slot: Slot) -> bool:
        pool = slot.pool
        return any(pool.is_last_resort(slot, self.registry[name].code_to_replay) for name in pool.waiting)

    def hurry(self, slot: Slot) -> None:
        """Move the streams that were asked to leave, without waiting for their frames."""
        for session in self._on(slot):
            session.leave_now()
            self._follow(session)

    def balance(self, pool: WorkerPool) -> None:
        """Move streams until the serving workers are even."""
        # Not their busy time, by which a stream that has a batch to itself would look heavier than its like.
        known = [each.load.needed_lately for each in self.registry.awake[pool.name] if each.load.is_measured]
        expected, typical = pool.expected_load, sum(known) / (len(known) or 1)

        def placed(session: ServerSession) -> Placed:
            load = session.load
            weights = Weights(load.reserved(expected), load.needed_lately if load.is_measured else typical, 1)
            return Placed(session.identity.name, weights, session.recoverable)

        workers = {
            slot: [placed(each) for each in self._on(slot) if each.state is PLACED]
            for slot in pool.slots
            if slot.serving
        }
        # Those that are on their way count where they are going, and can still be sent elsewhere.
        for session in self.registry.awake[pool.name]:
            if session.state is not PLACED and session.preferred in workers:
                workers[session.preferred].append(placed(session))
        for name, slot in plan_moves(workers).items():
            self.registry[name].leave(to=slot)

    def count_leaving(self, slot: Slot) -> int:
        return sum(session.state is LEAVING for session in self._on(slot))

    def _on(self, slot: Slot) -> list[ServerSession]:
        return [self.registry[name] for name in slot.streams.values()]

    def trials(self, pool: WorkerPool) -> Iterator[Segment]:
        """Real streams on which to try new code. Those with frames to replay come first."""
        awake = [each for each in self.registry.awake[pool.name] if each.recoverable and each.adoptable]
        awake.sort(key=lambda session: session.log_bytes)
        yield from (each.segment(each.answered) for each in awake if each.code_to_replay)
        yield from filter(None, [self.history.latest_with_results(pool.name)])
        yield from (each.segment(each.answered) for each in awake)

    def _place_waiting(self, pool: WorkerPool) -> None:
        for name in list(pool.waiting) if pool.waiting and pool.with_room() else ():
            if name in pool.waiting:
                self._follow(self.registry[name])
            if not pool.with_room():
                break

    def _refuse_waiting(self, pool: WorkerPool) -> None:
        if pool.broken:
            reason = wire.error("unavailable", f"no worker for {pool.name!r} can start: {pool.start_error}")
            for name in pool.waiting:
                self.registry[name].dismiss(reason)

    # The store

    def restore(self, record: Record) -> ServerSession:
        """Take a stored session into memory. Unless a client or a viewer attaches, a sweep drops it again."""
        return self._add(record, self.pools[record.identity.name.handler])

    def committed(self, record: Record) -> None:
        if session := self._in_epoch(record.identity.uid, record.epoch):
            session.committed(record)
            if session.state is not PLACED:
                self._follow(session)

    def woken(self, uid: str, epoch: int, snapshot: list[bytes]) -> None:
        if session := self._in_epoch(uid, epoch):
            session.woken(snapshot)
            self._follow(session)

    def loaded(self, uid: str, epoch: int, parts: dict[bytes, bytes] | None) -> None:
        if session := self._in_epoch(uid, epoch):
            session.loaded(parts)
            self._follow(session)

    def not_committed(self, record: Record, message: str) -> None:
        if session := self._in_epoch(record.identity.uid, record.epoch):
            session.not_committed(message)
            self._follow(session)

    def _in_epoch(self, uid: str, epoch: int) -> ServerSession | None:
        session = self.registry.session(uid)
        return session if session and session.epoch == epoch else None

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

    def deliver_all(self) -> None:
        for session in self.registry.sessions():
            session.deliver()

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
            self._watch_deadline(session, self.clock() + GRACE_SECONDS)

    def enforce_deadlines(self) -> None:
        now, self.next_deadline = self.clock(), math.inf
        sessions, self._with_deadlines = self._with_deadlines, {}
        for session in sessions:
            if (deadline := session.enforce_deadlines(now)) < math.inf:
                self._watch_deadline(session, deadline)

    def reset_idle_timers(self) -> None:
        """Call when clients may have been unable to get through, as after this process has stood still."""
        for session in self.registry.sessions():
            session.keep_alive()

    def sweep(self) -> None:
        """Put to sleep, and expire, what has been quiet for long enough. Call about once a second."""
        self.history.expire()
        for pool in self.pools.values():
            self._refuse_waiting(pool)
            for session in self._idle.to_give_way(pool, self.registry.awake[pool.name]):
                session.leave()
        for session in self.registry.sessions():
            pool, refused_by = self.pools[session.identity.name.handler], session.refused_by
            self._act_on_idleness(session, idle_action(session, pool, self.limits))
            if session.state is not PLACED or session.sleepy:
                session.retry()
                session.drop_snapshot()
                self._follow(session, preferred=refused_by and pool.after(refused_by))
        now, sessions = self.clock(), self.registry.open_sessions()
        for session in sessions:
            session.tick(now)
        self.history.weigh_results([each.kept_result_bytes for each in sessions if each.state is PLACED])
        for name in self.admission.logs.weigh({each.identity.name: each.log_bytes for each in sessions}):
            self.discard(self.registry[name], _LOGS_ARE_FULL)

    def _act_on_idleness(self, session: ServerSession, action: IdleAction | None) -> None:
        if action is None:
            return
        idle = wire.error("idle", f"no frame came for {self.limits.idle_seconds:g} s")
        if action is IdleAction.SLEEP:
            if not self.store_error and session.idle:
                session.sleep()
        elif action is IdleAction.DISCONNECT:
            session.dismiss(replace(idle, message=f"{idle.message}; the session is kept", retryable=True))
        elif action is IdleAction.CANCEL_FRAMES and session.give_up_frames():
            self._expect_an_answer(session)
        elif session.state in (ENDED, FORGOTTEN):
            session.forget()
        else:
            session.discard(idle if session.attached else _EXPIRED)

    def wind_down(self, force: bool = False) -> bool:
        """Take no more frames, finish those accepted, and save. Call until it returns True."""
        self.stopping = True
        for session in self.registry.open_sessions():
            if self.store.durable:
                self.sleep(session)
            if session.state not in (ENDED, FORGOTTEN) and (force or session.can_stop):
                self.unsaved_at_stop += session.has_unsaved_answers
                self.give_up(session, wire.error("shutting_down", "the server is stopping"))
        unread = any(each.attached for each in self.registry.sessions())
        return not self.registry.names() and (force or not unread)
