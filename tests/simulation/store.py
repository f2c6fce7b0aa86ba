"""The real writer, over a folder whose commits are slow, can fail, and may or may not land before a kill."""

from collections import deque

from streamproc._engine.storage import TICK_SECONDS
from streamproc._engine.stores.backend import StoreError
from streamproc._engine.stores.health import StoreHealth
from streamproc._engine.stores.writer import StoreWriter


class Lane:
    """A job is done in one move, and answered in a later one."""

    def __init__(self, backend):
        self.backend = backend
        self.jobs, self.answers = deque(), deque()

    def run(self, job, then):
        self.jobs.append((job, then))

    def moves(self):
        if self.jobs:
            yield self.work
        if self.answers:
            yield self.answer

    def work(self):
        job, then = self.jobs.popleft()
        try:
            self.answers.append((then, self.do(job)))
        except StoreError as error:
            self.answers.append((then, error))

    def do(self, job):
        return job(self.backend)

    def answer(self):
        then, answer = self.answers.popleft()
        then(answer)


class Store:
    def __init__(self, world):
        self.world = world
        self.disk = {}
        self.full = self.stalled = False
        self._run = 0
        self._tick_at = 0.0

    def open(self):
        self._run += 1
        self._calls = Lane(self)
        self._writer = StoreWriter(self._calls, self.world.clock, shared=False)
        return self._writer

    def attach(self, router):
        self._health = StoreHealth(router, self.world.clock, shared=False)
        self._writer.attach(router, self._health)
        for record in list(self.disk.values()):
            router.restore(record._replace(epoch=self._run))

    def write(self, changes):
        if self.full:
            self.world.reach("a commit failed")
            raise StoreError("full", "the disk is full")
        written = self.disk | {change.uid: change.record for change in changes}
        self.disk = {uid: record for uid, record in written.items() if record}
        return set()

    def moves(self):
        if not self.stalled:
            yield from self._calls.moves()
        if self._health.error and self.world.now >= self._tick_at:
            yield self._tick

    def _tick(self):
        self._tick_at = self.world.now + TICK_SECONDS
        self._writer.tick()
        self._health.tick()

    def close(self):
        """As at SIGTERM: all that is pending is written."""
        while not self._writer.settled:
            next(self._calls.moves())()

    def kill(self, lands):
        if self._calls.jobs:
            self.world.reach(f"a commit {'landed' if lands else 'was lost'} in a restart")
            if lands:
                self._calls.work()
