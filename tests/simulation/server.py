"""One run of the server: the real router, with a stand-in for the engine and the supervisors."""

import re
from collections import Counter
from functools import partial

from streamproc._engine.port import Port
from streamproc._engine.requests.queues import Requests
from streamproc._engine.storage import TICK_SECONDS
from streamproc._protocol import link
from streamproc._router.router import Router
from tests.simulation.process import Process

SWEEP_SECONDS = 1.0
START_BACKOFF_SECONDS = 0.25
LOOK_SECONDS = 0.25


class Server:
    def __init__(self, world, store):
        self.world = world
        self.router = Router(
            world.setup.limits,
            world.clock,
            self._wake,
            store.open(),
            new_uid=lambda: f"uid-{next(world.numbers)}",
        )
        #: By uid: the process that last ran the stream.
        self.homes = {}
        #: The uids that have been on their way to sleep or to an adopter since they last moved.
        self.may_move = set()
        slots = [self.router.add_slot("ledger", f"w{number}", "cpu") for number in range(world.setup.workers)]
        self.processes = dict.fromkeys(slots)
        self.pool = self.router.pools["ledger"]
        #: How many of the next starts fail.
        self.failing_starts = 0
        self.frozen = False
        self._start_at = self._sweep_at = self._look_at = self._tick_at = 0.0
        self._woken = False
        self._blameless_crashes = Counter()
        self.port = Port(self.router, directory := store.attach(self.router))
        self.requests = Requests(self.router, directory, self.router.store, world.clock, lambda: None)

    @property
    def sessions(self):
        return list(self.router.registry._open.values())

    def living(self):
        return [process for process in self.processes.values() if process and process.alive]

    def moves(self):
        now = self.world.now
        if self._woken:
            yield self._flush
        if self.requests._changed:
            yield self.requests.advance
        if self.requests._queues and now >= self._tick_at:
            yield self._tick
        if now >= self.router.next_deadline:
            yield self.router.enforce_deadlines
        if now >= self._sweep_at:
            yield self._sweep
        if now >= self._look_at:
            yield self._look
        for slot, process in self.processes.items():
            if process is None:
                if now >= self._start_at:
                    yield partial(self._start, slot)
                continue
            if process.reports:
                yield partial(self._hear, slot, process)
            elif not process.alive:
                yield partial(self._bury, slot, process)
            elif self.router.is_drained(slot) and not slot._outbox and not process.stopping:
                yield process.stop

    def _wake(self):
        self._woken = True

    def _tick(self):
        self._tick_at = self.world.now + TICK_SECONDS
        self.requests.tick()

    def _flush(self):
        self._woken = False
        for slot, commands in self.router.take_commands():
            if (process := self.processes[slot]) is not None:
                process.inbox.append(link.encode(commands))
            for command in commands:
                if process is not None and isinstance(command, link.OpenStream):
                    process.uids[command.key] = command.uid
                if process is not None and isinstance(command, link.Release):
                    process.dropped.add(command.key)
                if isinstance(command, link.CancelFrame) and command.answered:
                    self.world.reach(f"the router answered {command.code} for a worker")
                if isinstance(command, link.OpenStream) and len(command.snapshot) > 1:
                    self.world.reach("a snapshot in pieces was restored")

    def _start(self, slot):
        if self.router.is_drained(slot):
            self.router.worker_gone(slot, [])
        if self.failing_starts:
            self.router.worker_gone(slot, [])
            self.failing_starts -= 1
            self._start_at = self.world.now + START_BACKOFF_SECONDS
            self.router.worker_failed_to_start(slot, "it cannot start")
        else:
            pinned = slot.deployment
            source = int(pinned.version.digest.partition("+")[0]) if pinned else self.world.source
            self.processes[slot] = Process(self.world, self.world.setup.decodes, self.world.traits, source)
            self.processes[slot].server = self

    def _hear(self, slot, process):
        report = link.decode_report(process.reports.popleft())
        for event in report.events:
            if isinstance(event, link.FrameFailed) and event.spoiled and event.code:
                self.world.reach(f"a roll-back after {event.code}")
            if isinstance(event, link.StreamLost) and event.code == "overloaded":
                self.world.reach("a worker had no room for a state")
            if isinstance(event, link.StateInUse):
                self.world.reach("a stream left its state to a thread")
        self.router.hear(slot, report)

    def _look(self):
        now = self.world.now
        self._look_at = now + LOOK_SECONDS
        for slot, process in self.processes.items():
            if process is None or not process.alive:
                continue
            frozen_seconds = 0 if process.frozen_at is None else now - process.frozen_at
            abandoned = self.router.inspect(slot, link.Activity(process.running(), frozen_seconds))
            if frozen_seconds >= self.router.limits.frozen_seconds:
                self.world.reach("a frozen worker was replaced")
                process.kill()
            for step in abandoned if process.frozen_at is None else ():
                process.let_go(step)

    def _bury(self, slot, process):
        for key, name in slot.streams.items():
            session = self.router.registry._open[name]
            if not process.handler.recoverable:
                self.world.excuse(session.identity.name.id, "session_lost")
            if process.killer is None and {step.key for step in process.last_running} == {key}:
                self._note_blameless_crash(session)
        self.processes[slot] = None
        self.router.worker_gone(slot, process.last_running)

    def _note_blameless_crash(self, session):
        """Nobody can tell a frame that was running alone in two unrelated crashes from a guilty one."""
        self._blameless_crashes[session] += 1
        if self._blameless_crashes[session] >= 2:
            self.world.excuse(session.identity.name.id, "worker_crashed", "session_lost", "handler_error")

    def _sweep(self):
        world, limits = self.world, self.router.limits
        self._sweep_at = world.now + SWEEP_SECONDS
        # Taken first, because the sweep changes them.
        before = [
            (session, session.attached, session._outcomes.count < session._log.next_seq)
            for session in self.sessions
        ]
        ended = list(self.router.registry._ended.all())
        for session, attached, has_work in before:
            if has_work and not attached and session.quiet_seconds > limits.idle_seconds:
                world.excuse(session.identity.name.id, "cancelled")
        self.router.sweep()
        for session, attached, has_work in before:
            if re.search("no frame came|did not come back", getattr(session._last, "message", "")):
                assert not (has_work and attached) or self.pool.broken, "a session expired with frames queued"
                assert not (attached and session.recoverable) or self.pool.broken, "idleness ended a state"
                keep = limits.detached_seconds if session.recoverable else self.pool.sleep_seconds
                self._expired(session, min(keep, limits.detached_seconds, limits.idle_seconds))
        for session in ended:
            if self.router.registry._ended.get(session.identity.token) is None:
                self._expired(session, min(limits.detached_seconds, limits.idle_seconds))

    def _expired(self, session, seconds):
        id = session.identity.name.id
        assert self.world.now - self.world.opened_at[id] > seconds, "a session expired early"
        self.world.excuse(id, "session_lost", "idle")
        self.world.reach("a session expired")

    def check_bounds(self):
        router, most = self.router, self.world.most
        assert len(self.sessions) == router.registry.streams_by_space.total()
        awake = {each for each in self.sessions if each.state.name not in ("SAVING", "ASLEEP")}
        assert awake == set(router.registry.awake["ledger"])
        assert len(router.registry._ended) <= router.limits.max_ended
        for slot in self.processes:
            assert len(slot.streams) <= most["max_streams"], "a worker has too many streams"
        for session in self.sessions:
            assert session in awake or session.identity.name not in self._placed(), "a sleeper holds a place"
            if session.sleepy or session._attachment.adopting:
                self.may_move.add(session.identity.uid)
            log, outcomes = session._log, session._outcomes
            # The frame that passes the window is read before reading stops.
            assert log.next_seq - log.settled <= most["window"] + 1, "too many frames are queued"
            assert log.settled - log.position <= most["snapshot_frames"], "a log is too long"
            assert outcomes.count - outcomes.first <= 2 * most["window"], "too many outcomes are kept"
            assert log.frame_bytes == sum(len(entry.data) for entry in log.since(log.position))
            assert log.unsettled_bytes == sum(len(entry.data) for entry in log.since(log.settled))

    def _placed(self):
        return [name for slot in self.processes for name in slot.streams.values()]

    def check_empty(self):
        router = self.router
        assert not (self.sessions or router.registry._ended or self.pool.waiting), "a session is left"
        assert not self.requests._queues, "a request is left"
        for slot, process in self.processes.items():
            assert slot.serving and not (slot.places_taken or slot._outbox), "a slot is not idle"
            assert not (process.worker.tasks or process.host.outbox), "a worker has a stream left"
            assert process.worker.seconds_until_due() is None, "a batch has an item left"
            assert not process.states, "a state was never released"
