"""One run of the server: the real router, with a stand-in for the engine and the supervisors."""

from collections import Counter
from functools import partial

from streamproc._protocol import codec, link
from streamproc._router import reports
from streamproc._router.router import Router
from tests.simulation.process import Process

SWEEP_SECONDS = 1.0
START_BACKOFF_SECONDS = 0.25


class Server:
    def __init__(self, world):
        self.world = world
        self.router = Router(world.setup.limits, world.clock, self._wake, world.store)
        self.router.new_uid = lambda: f"uid-{next(world.numbers)}"
        slots = [self.router.add_slot("ledger", f"w{number}", "cpu") for number in range(world.setup.workers)]
        self.processes = dict.fromkeys(slots)
        self.pool = self.router.pools["ledger"]
        #: How many of the next starts fail.
        self.failing_starts = 0
        self._start_at = self._sweep_at = 0.0
        self._woken = False
        self._blameless_crashes = Counter()
        if world.store is not None:
            world.store.attach(self.router)

    def living(self):
        return [process for process in self.processes.values() if process and process.alive]

    def moves(self):
        now = self.world.now
        if self._woken:
            yield self._flush
        if now >= self.router.next_deadline:
            yield self.router.enforce_deadlines
        if now >= self._sweep_at:
            yield self._sweep
        for slot, process in self.processes.items():
            if process is None:
                if now >= self._start_at:
                    yield partial(self._start, slot)
                continue
            if process.reports:
                yield partial(self._hear, slot, process)
            elif not process.alive:
                yield partial(self._bury, slot, process)
            elif slot.draining and not slot.sessions and not slot.outbox and not process.stopping:
                yield process.stop

    def _wake(self):
        self._woken = True

    def _flush(self):
        self._woken = False
        for slot, commands in self.router.take_commands():
            if (process := self.processes[slot]) is not None:
                process.inbox.append(link.encode(commands))
            for command in commands:
                if isinstance(command, link.Open) and len(command.snapshot) > 1:
                    self.world.reach("a snapshot in pieces was restored")

    def _start(self, slot):
        slot.draining = False
        if self.failing_starts:
            self.failing_starts -= 1
            self._start_at = self.world.now + START_BACKOFF_SECONDS
            self.router.worker_failed_to_start(slot, "it cannot start")
        else:
            self.processes[slot] = Process(self.world, self.world.setup.decodes, self.world.traits)

    def _hear(self, slot, process):
        report = link.decode_report(process.reports.popleft())
        for event in report.events:
            if isinstance(event, link.Failed) and event.spoiled and event.code:
                self.world.reach(f"a roll-back after {event.code}")
        reports.apply(self.router, slot, report)

    def _bury(self, slot, process):
        for key, session in slot.sessions.items():
            if not process.handler.recoverable:
                self.world.excuse(session.identity.name.id, "session_lost")
            if slot.trying is not None and slot.trying[0] == key:
                self._note_suspect(session, slot.trying[1], process.killer)
        self.processes[slot] = None
        self.router.worker_gone(slot)
        slot.draining = False

    def _note_suspect(self, session, seq, killer):
        """Nobody can tell a frame that was running alone in two unrelated crashes from a guilty one."""
        log = session.log
        in_log = log.position <= seq < log.next_seq and log[seq].data
        if in_log and codec.decode(log[seq].data) == killer:
            return
        self._blameless_crashes[session] += 1
        if self._blameless_crashes[session] >= 2:
            self.world.excuse(session.identity.name.id, "worker_crashed", "session_lost", "handler_error")

    def _sweep(self):
        world, limits = self.world, self.router.limits
        self._sweep_at = world.now + SWEEP_SECONDS
        # Taken first, because the sweep changes them.
        before = [
            (session, session.connection is not None, session.outcomes.count < session.log.next_seq)
            for session in self.router.sessions.values()
        ]
        ended = list(self.router.ended.values())
        self.router.sweep()
        for session, attached, has_work in before:
            if session.final is not None:
                assert not has_work or self.pool.broken, "a session expired with frames queued"
                self._expired(session, limits.idle_seconds if attached else limits.detached_seconds)
        for session in ended:
            if session.identity.token not in self.router.ended:
                self._expired(session, limits.detached_seconds)

    def _expired(self, session, seconds):
        id = session.identity.name.id
        assert self.world.now - self.world.opened_at[id] > seconds, "a session expired early"
        self.world.excuse(id, "session_lost", "idle")
        self.world.reach("a session expired")

    def check_bounds(self):
        router, most = self.router, self.world.most
        assert self.pool.streams == len(router.sessions) == sum(router.streams_by_space.values())
        assert len(router.ended) <= router.limits.max_ended
        for slot in self.processes:
            assert len(slot.sessions) <= most["max_streams"], "a worker has too many streams"
        for session in router.sessions.values():
            log, outcomes = session.log, session.outcomes
            # The frame that passes the window is read before reading stops.
            assert log.next_seq - session.settled <= most["window"] + 1, "too many frames are queued"
            assert session.settled - log.position <= most["snapshot_frames"], "a log is too long"
            assert outcomes.count - outcomes.first <= 2 * most["window"], "too many outcomes are kept"
            assert log.frame_bytes == sum(len(entry.data) for entry in log.since(log.position))
            assert session.unsettled_bytes == sum(len(entry.data) for entry in log.since(session.settled))

    def check_empty(self):
        router = self.router
        assert not (router.sessions or router.ended or self.pool.waiting), "a session is left"
        for slot, process in self.processes.items():
            assert slot.serving and not (slot.load or slot.outbox), "a slot is not idle"
            assert not (process.worker.tasks or process.host.outbox), "a worker has a stream left"
            assert process.worker.seconds_until_due() is None, "a batch has an item left"
            assert not process.states, "a state was never released"
