"""A worker process without a process: the real `Worker` and `Host`, moved one step at a time."""

import contextlib
from collections import deque
from concurrent.futures import Executor, Future
from functools import partial

from streamproc._protocol import link
from streamproc._worker.host import Host
from streamproc._worker.worker import Worker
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


class Threads(Executor):
    """Runs nothing until it is told to, and then in any order."""

    def __init__(self):
        self.jobs = []

    def submit(self, fn, *args):
        self.jobs.append((future := Future(), partial(fn, *args)))
        return future

    def run(self, job):
        self.jobs.remove(job)
        future, fn = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(fn())
            except Exception as error:
                future.set_exception(error)


class Process:
    def __init__(self, world, decodes, traits):
        self.world = world
        self.handler = handler = (DecodingLedger if decodes else Ledger)(self)
        vars(handler).update(traits)
        self.threads = Threads()
        self.host = Host(handler, link.Spec("ledger", None), self._send, self.threads, self.threads)
        self.worker = Worker(self.host, world.clock, self._wake)
        #: Encoded messages, on their way in and out.
        self.inbox, self.reports = deque(), deque()
        self.batch = None
        self.woken = False
        self.alive = True
        self.stopping = False
        #: Whether the router has been asked to take streams from it.
        self.may_lose_streams = False
        #: One of POINTS: the process dies when it next gets there.
        self.dies = None
        self.killer = None
        self.states = set()
        traits = link.Traits(handler.window, handler.max_streams, handler.lossless, handler.recoverable)
        self._send([link.Ready(1, traits)])

    # What the runner does

    def moves(self):
        if self.batch is not None:
            yield partial(self._guard, self._run_batch)
            if self.inbox and self.host.decodes:
                yield partial(self._guard, self._read_inbox)
        elif self.inbox or self.woken or self.worker.seconds_until_due() == 0:
            yield partial(self._guard, self._step)
        elif self.stopping and not self.worker.tasks:
            yield self._exit
        if self.threads.jobs:
            yield partial(self._guard, self._run_thread)

    def stop(self):
        self.stopping = True
        self.inbox.append(link.encode([link.Drop(key) for key in self.worker.tasks]))

    def kill(self):
        self.alive = False
        for task in self.worker.tasks.values():
            with contextlib.suppress(Died):
                task.coroutine.close()

    def _exit(self):
        assert not self.states, "a worker stopped without releasing its states"
        self.alive = False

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
        else:
            self.world.reach("a time slice ran out")

    def _run_batch(self):
        batch, self.batch = self.batch, None
        batch.run(self.world.clock, lambda: None)
        self.worker.finish(batch)

    def _run_thread(self):
        # The host tells threads apart by their ID.
        owner, self.host._thread = self.host._thread, None
        self.threads.run(self.world.random.choice(self.threads.jobs))
        self.host._thread = owner

    def _wake(self):
        self.woken = True

    def _send(self, events):
        self._point("before a report")
        self.reports.append(link.encode(link.Report(events, 0.0)))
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

    def processes(self, stream):
        world, state = self.world, stream.state
        self.uses(state, "frame")
        world.require(state.uid in (None, stream.uid), "two streams share a state")
        state.uid = stream.uid
        copies = [each for other in world.server.living() for each in other.states if each.uid == stream.uid]
        world.require(copies == [state], "a stream has two states at once")
        last, world.homes[stream.uid] = world.homes.get(stream.uid, self), self
        if last is not self and last.alive:
            world.require(last.may_lose_streams, "a stream left a healthy worker")
            world.reach("a stream moved off a living worker")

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
