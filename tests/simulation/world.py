"""Clients, links, a server and its workers on one fake clock, and the faults that can befall them.

Each part lists the moves that it could make next. A step makes one of them, chosen at random, and checks.
"""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from streamproc import errors
from streamproc._protocol import wire
from streamproc._router.limits import Limits
from tests.simulation.client import Client
from tests.simulation.server import Server
from tests.simulation.store import Store

#: Past this, with no new faults, something is going round in circles.
_MAX_STEPS_TO_FINISH = 100_000
#: Time for an abandoned session to give up its place, but not for a stuck one to be taken for idle.
_MAX_SECONDS_TO_FINISH = 200
KEEP_SECONDS = 900


@dataclass(frozen=True)
class Setup:
    seed: int = 0
    workers: int = 2
    stored: bool = True
    decodes: bool = False
    background: bool = False
    recoverable: bool = True
    window: int = 4
    max_streams: int = 4
    snapshot_frames: int = 5
    sleep_seconds: float = 60
    limits: Limits = field(default_factory=Limits)


class World:
    #: At least the size of any frame's data.
    FRAME_BYTES = 40

    def __init__(self, setup, reached=None):
        # Hung threads need a limit. Nothing else is ever shown to the router as having run for long.
        keep = min(setup.limits.detached_seconds, KEEP_SECONDS)
        limits = replace(setup.limits, max_call_seconds=1, max_thread_seconds=1, detached_seconds=keep)
        self.setup = setup = replace(setup, limits=limits)
        self.random = random.Random(setup.seed)
        self.numbers = itertools.count(1)
        self.now = 0.0
        self.reached = Counter() if reached is None else reached
        #: By stream ID: the errors that the faults so far can justify, and when it was first opened.
        self.excuses = defaultdict(set)
        self.opened_at = {}
        #: The handler's class attributes, for workers that start from now on, and the highest of each so far.
        names = ("window", "max_streams", "snapshot_frames", "sleep_seconds", "recoverable")
        self.traits = {name: getattr(setup, name) for name in names}
        self.most = dict(self.traits)
        #: The handler's source and a library that it uses, as they are on disk.
        self.source = self.library = 0
        self.a_server_has_died = self.code_has_changed = False
        #: The number of the frame that ran under each uid and `seq`, and the total that each total came from.
        self.frames, self.parents = {}, {}
        #: By uid: each `seq` whose result a client has seen, with its total.
        self.seen = defaultdict(list)
        #: By stream ID: its latest uid, the uid of a detach that has returned, and the adopters since.
        self.uids, self.detached, self.adopters = {}, {}, Counter()
        #: By stream ID too: the fatal frames that it was sent, and whether a client has closed or aborted it.
        self.fatal_frames, self.closed = Counter(), set()
        self.clients, self.links = [], []
        self._start_servers()
        self._always_recoverable = setup.recoverable
        self.code_lost_recovery = False
        self._broken = []

    def _start_servers(self):
        self.store = Store(self, durable=self.setup.stored)
        self.server = Server(self, self.store)

    def choose_server(self, client):
        return self.server

    def holds(self, uid):
        """Whether the session could still be carried on."""
        return any(each.identity.uid == uid for each in self.server.sessions)

    def __enter__(self):
        self.run_until(lambda: all(slot.ready for slot in self.server.processes))
        return self

    def __exit__(self, *_):
        for process in self.server.living():
            process.kill()

    def clock(self):
        return self.now

    def reach(self, path):
        self.reached[path] += 1

    def excuse(self, id, *codes):
        self.excuses[id].update(codes)

    def require(self, condition, promise):
        """For checks inside the handler, where the worker would catch an AssertionError."""
        if not condition:
            self._broken.append(promise)

    # Moving

    def step(self, frozen=None):
        """False if nothing but the `frozen` process can move until time passes."""
        self.links = [link for link in self.links if link.client_is_on or link.server_is_on]
        parts = [part for part in self._parts() if part and part is not frozen]
        if not (moves := [move for part in parts for move in part.moves()]):
            return False
        self.random.choice(moves)()
        assert not self._broken, self._broken[0]
        self._check()
        return True

    def _parts(self):
        return self.server, *self.server.living(), *self.clients, *self.links, self.store

    def _check(self):
        self.server.check_bounds()

    def run(self, steps):
        for _ in range(steps):
            if not self.step():
                self.now += 0.02

    def run_until(self, condition):
        deadline, steps = self.now + _MAX_SECONDS_TO_FINISH, itertools.count()
        while not condition():
            assert next(steps) < _MAX_STEPS_TO_FINISH and self.now < deadline, "no progress"
            if not self.step():
                self.now += 0.05

    def finish(self):
        """Stop the faults. Every session must then end, and leave nothing behind."""
        self.heal()
        for client in self.clients:
            client.wants_to_end = True
        self.run_until(lambda: all(client.done for client in self.clients))
        # The later waits are for sessions that were still busy, not yet made, or in memory, during the first.
        for _ in range(4):
            self.run_until(lambda: not self.step())
            self.now += max(self.setup.limits.idle_seconds, self.setup.limits.detached_seconds) + 1
        self.run_until(lambda: not self.step())
        self.server.check_empty()
        assert not self.links, "a connection is left"
        assert not (self.store.disk), "a stored session is left"
        assert not self.server.router._with_deadlines

    # What users do

    def active(self):
        return [client for client in self.clients if not client.done]

    def open(self, id=None, live=False, reopen=False, ballast=0):
        if id is None:
            id = f"stream-{len(self.clients)}"
        else:
            self.excuse(id, "stream_busy", "session_lost")
        self.opened_at.setdefault(id, self.now)
        self.clients.append(Client(self, id, live, reopen, ballast))
        return self.clients[-1]

    def adopt(self, earlier, live=False):
        """A new client takes over from one that has detached or died."""
        # The earlier client's last message may still be on its way.
        self.excuse(earlier.id, "stream_busy", *["session_lost"] * (earlier.id in self.closed))
        self.adopters[earlier.id] += 1
        self.clients.append(type(earlier)(self, earlier.id, live, earlier.core._reopen, 0, adopt=True))
        return self.clients[-1]

    def cancel(self):
        if frames := [(client, sent) for client in self.active() for sent in client.unanswered]:
            client, sent = self.random.choice(frames)
            client.cancel(sent)

    def abort(self, client):
        self.closed.add(client.id)
        client.abort(errors.Cancelled("aborted"))

    # Faults

    def duplicate(self, link):
        messages = [data for data in link.history if not isinstance(wire.from_client(data), wire.Open)]
        if messages:
            link.to_server.appendleft(self.random.choice(messages))
            self.reach("a message came twice")

    def cut(self, link, noticed_by):
        """The other end carries on for a while, as on a half-open link."""
        link.was_cut = True
        if noticed_by == "client" and link.client_is_on:
            link.drop_client_end()
        elif noticed_by == "server" and link.server_is_on:
            link.drop_server_end()

    def crash(self, process):
        process.kill()
        # Across machines, a process's last reports can die with it.
        for _ in range(self.random.randint(0, len(process.reports))):
            process.reports.pop()
            self.reach("a report died with its worker")

    def drain(self, slot):
        if slot.serving:
            self.server.processes[slot].may_lose_streams = True
            self.server.router.drain(slot)

    def hurry(self):
        """A drain's deadline passes."""
        for slot in self.server.processes:
            if slot.draining:
                self.server.router.hurry(slot)

    def balance(self):
        for process in self.server.living():
            process.may_lose_streams = True
        self.server.router.balance(self.server.pool)

    def upgrade(self, **traits):
        """New handler code, which a drain or a crash then rolls out."""
        self.traits = self.traits | traits
        self.most = {name: max(self.most[name], value) for name, value in self.traits.items()}
        self._always_recoverable &= self.traits["recoverable"]
        self.code_lost_recovery = self.most["recoverable"] and not self._always_recoverable

    def edit_code(self, library=False):
        """On disk. Only a library's change reaches a worker that replaces a dead one."""
        self.code_has_changed = True
        self.source, self.library = self.source + (not library), self.library + library

    def terminate(self, patience):
        """SIGTERM, with `patience` steps to finish in, and a new server."""
        self._excuse_a_restart()
        for step in itertools.count():
            if self.server.router.wind_down(force=step >= patience):
                self.reach("a shutdown was forced" if step >= patience else "a shutdown finished its work")
                break
            self.run(1)
        self.store.close()
        died = self.a_server_has_died or step >= patience
        self.restart(lands=False)
        self.a_server_has_died = died

    def restart(self, lands):
        """kill -9, and a new server. A commit under way `lands` or not."""
        self.a_server_has_died = True
        self._excuse_a_restart()
        for process in self.server.living():
            process.kill()
        for link in self.links:
            self.cut(link, "server")
        if self.store.durable:
            self.store.kill(lands)
            for client in self.active():
                if client.core._window.kept:
                    self.reach("a client had frames to send again after a restart")
                if any(frame.void for frame in client.core._window.kept):
                    self.reach("a client had void frames to send again after a restart")
        self.server = Server(self, self.store)

    def _excuse_a_restart(self):
        if not self.store.durable or not self._always_recoverable:
            for client in self.clients:
                self.excuse(client.id, "session_lost", "shutting_down")

    def heal(self):
        for link in self.links:
            link.uplink_stalled = link.downlink_stalled = False
        for process in self.server.living():
            process.dies = process.frozen_at = None
            process.is_full = False
        self.server.failing_starts = 0
        self.store.full = False
