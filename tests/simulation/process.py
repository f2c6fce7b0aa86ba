"""A worker process without a process: the real `Worker` and `WorkerContext`, moved one step at a time."""

import contextlib
import math
from collections import deque
from functools import partial

from streamproc._links.watchdog import running_on
from streamproc._protocol import link
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.context import WorkerContext
from streamproc._worker.worker import Worker
from streamproc.errors import Overloaded
from tests.simulation.ledger import DecodingLedger, Ledger

#: What each call into the handler costs on the fake clock, so that time slices run out.
CALL_SECONDS = 0.002
POINTS = (
    *(
        f"in {where}"
        for where in ("open or restore", "a frame", "a batch", "a thread", "a snapshot", "release")
    ),
    *(f"{when} a report" for when in ("before", "after")),
)


class Died(BaseException):
    """Unwinds a dead process's stack. The worker catches nothing of this kind."""


class Hangs(BaseException):
    """Unwinds the stack of work that does not return."""


class Threads:
    """A pool around the real queue. Starting work is one move, and doing it another, in any order."""

    def __init__(self, process, _name, queue):
        self.process, self.queue = process, queue
        #: The row of each piece of work that has started and is not hung, and of each that is.
        self.started, self.hung = {}, {}
        self._free_rows = []
        self._looked_at = None

    @property
    def busy(self):
        return bool(self.queue.running)

    def submit(self, work):
        self.queue.add(work, self.process.world.now)
        self._looked_at = None

    def admit(self, admits):
        self.queue.admits, self._looked_at = admits, None

    def moves(self):
        if self.queue.waiting and self._looked_at != self.process.world.now:
            yield self._start
        if self.started:
            yield self._run

    def let_go(self, step):
        for work in list(self.hung):
            if (work.kind, work.tenant.key, work.seq) == (step.kind, step.key, step.seq):
                self._end(work, self.hung.pop(work))
                work.set_exception(RuntimeError("it came back at last"))

    def _start(self):
        if (work := self.queue.take(self.process.world.now)) is None:
            self._looked_at = self.process.world.now
            return
        self.started[work] = (
            self._free_rows.pop() if self._free_rows else self.process.activity_table.new_row()
        )
        self.started[work].show(work.kind, work.tenant.key, work.seq)

    def _run(self):
        host, work = self.process.host, self.process.world.random.choice(list(self.started))
        row = self.started.pop(work)
        # The host tells threads apart by their ID.
        owner, host._thread = host._thread, None
        try:
            work.run(row, lambda: None, partial(self._end, work, row))
        except Hangs:
            self.hung[work] = row
        host._thread = owner

    def _end(self, work, row):
        row.clear()
        self._free_rows.append(row)
        self.queue.finished(work, self.process.world.now)
        self._looked_at = None


class Process:
    def __init__(self, world, decodes, traits, source=0):
        self.world = world
        #: The handler's own source can be pinned. The installed library is whichever the world has now.
        self.code = source, world.library
        self.handler = handler = (DecodingLedger if decodes else Ledger)(self)
        vars(handler).update(traits)
        handler.keyed.background = handler.step.background = world.setup.background
        self.activity_table = ActivityTable()
        spec = link.Spec("ledger", None, threads=2)
        self.host = WorkerContext(
            handler, spec, self._send, self.activity_table.new_row(), partial(Threads, self)
        )
        self.worker = Worker(self.host, world.clock, self._wake)
        #: Encoded messages, on their way in and out.
        self.inbox, self.reports = deque(), deque()
        self.batch = None
        self.woken = False
        self.alive = True
        self.stopping = False
        self.frozen_at = None
        #: Whether the handler refuses every new state.
        self.is_full = False
        #: The uid of each stay, and the keys of those that the router has told it to drop.
        self.uids, self.dropped = {}, set()
        #: Whether the router has been asked to take streams from it.
        self.may_lose_streams = False
        #: One of POINTS: the process dies when it next gets there.
        self.dies = None
        self.killer = None
        self.states = set()
        traits = link.Traits(*(getattr(handler, name) for name in link.Traits.__struct_fields__))
        modules = {"library": link.Module("library.py", str(world.library))}
        digests = link.CodeDigests(*[f"{source}+{world.library}"] * 2)
        self._send([link.WorkerReady(1, traits, digests, modules)])

    # What the runner does

    def moves(self):
        if self.frozen_at is not None:
            return
        if self.batch is not None:
            yield partial(self._guard, self._run_batch)
            if self.inbox and self.host.decodes:
                yield partial(self._guard, self._read_inbox)
        elif self.inbox or self.woken or self.worker.seconds_until_due() == 0:
            yield partial(self._guard, self._step)
        elif self.stopping and not self.worker.tasks:
            yield self._exit
        for pool in self.host.pools:
            for move in pool.moves():
                yield partial(self._guard, move)

    def running(self):
        """What its activity table shows. A hung step has run for ever, and no other has run for long."""
        hung = {(work.kind, work.tenant.key, work.seq) for pool in self.host.pools for work in pool.hung}
        return [
            link.Step(
                step.kind, step.key, step.seq, math.inf if (step.kind, step.key, step.seq) in hung else 0
            )
            for step in running_on(self.activity_table)
        ]

    def let_go(self, step):
        for pool in self.host.pools:
            pool.let_go(step)

    def stop(self):
        self.stopping = True
        self.inbox.append(link.encode([link.Release(key) for key in self.worker.tasks]))

    def kill(self):
        if self.alive:
            self.alive, self.last_running = False, self.running()
        for task in self.worker.tasks.values():
            with contextlib.suppress(Died):
                task.coroutine.close()

    def _exit(self):
        assert not self.states, "a worker stopped without releasing its states"
        self.kill()

    def _guard(self, move):
        try:
            move()
        except Died:
            self.kill()

    def _read_inbox(self):
        while self.inbox:
            self.worker.receive(link.decode_commands(self.inbox.popleft()))

    def _step(self):
        self.woken = False
        self._read_inbox()
        if self.worker.advance():
            self.batch = self.worker.next_batch()
            if self.batch is not None:  # it counts as running from now, so that threads can crash beside it
                task = self.batch.sole_owner
                self.host.row.show(link.BATCH, *((task.key, task.seq) if task else (link.SEVERAL, 0)))
        else:
            self.world.reach("a time slice ran out")

    def _run_batch(self):
        batch, self.batch = self.batch, None
        self.worker.run(batch)
        self.worker.finish(batch)

    def _wake(self):
        self.woken = True

    def _send(self, events):
        self._point("before a report")
        self.reports.append(link.encode(link.WorkerReport(events, 0.0)))
        self._point("after a report")

    def _point(self, name):
        if not self.alive:
            raise Died
        if self.dies == name:
            self.world.reach(f"a crash {name}")
            raise Died

    # What the handler tells

    def born(self, state):
        self._point("in open or restore")
        if self.is_full:
            raise Overloaded("no row is free")
        self.states.add(state)
        self.world.require(len(self.states) <= self.handler.max_streams, "a worker has too many states")
        return state

    def uses(self, state, where):
        self._point(f"in a {where}")
        self.world.now += CALL_SECONDS
        self.world.require(state in self.states, f"a {where} used a state after its release")

    def released(self, state):
        self._point("in release")
        self.world.require(state in self.states, "a state was released twice")
        self.states.discard(state)

    def processes(self, stream, frame=None):
        world, state = self.world, stream.state
        if frame is not None:
            first = world.frames.setdefault((stream.uid, stream.seq), frame["number"])
            world.require(first == frame["number"], "a seq was used twice")
        self.uses(state, "frame")
        world.require(state.uid in (None, stream.uid), "two streams share a state")
        state.uid = stream.uid
        if state not in self._wanted_states():
            return  # the router has given this stay up, and the worker has yet to hear
        living = self.server.living()
        copies = [each for other in living for each in other._wanted_states() if each.uid == stream.uid]
        world.require(copies == [state], "a stream has two states at once")
        homes = self.server.homes
        last, homes[stream.uid] = homes.get(stream.uid, self), self
        if last is not self and stream.uid in self.server.may_move:
            self.server.may_move.remove(stream.uid)
        elif last is not self and last.alive:
            given_up = any(last.uids[key] == stream.uid for key in last.dropped)
            world.require(last.may_lose_streams or given_up, "a stream left a healthy worker")
            world.reach("a stream moved off a living worker")

    def _wanted_states(self):
        return self.states - {
            task.stream.state for key, task in self.worker.tasks.items() if key in self.dropped
        }

    def hangs(self, frame):
        """On a thread it hangs until nobody waits for it. On the loop, the watch kills the worker."""
        if self.host._thread is not None:
            self.killed_by(frame)
        raise Hangs

    def raised(self, stream):
        if not self.handler.recoverable:
            self.world.excuse(stream.id, "session_lost")

    def poisoned(self, batch_size):
        if batch_size > 1:
            self.world.reach("a poisoned batch was halved")

    def killed_by(self, frame):
        self.killer = frame
        raise Died

    def draw(self):
        return next(self.world.numbers)
