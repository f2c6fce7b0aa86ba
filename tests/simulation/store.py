"""The real writer, over a folder whose commits are slow, can fail, and may or may not land before a kill."""

from collections import Counter, deque

from streamproc._engine.directory import LocalDirectory
from streamproc._engine.storage import TICK_SECONDS
from streamproc._engine.stores.backend import StoreError, Wake
from streamproc._engine.stores.writer import StoreWriter
from streamproc._router.record import Record, StoreUsage
from tests.simulation import parts


class Calls:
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
    """To the writer and the directory it is the table. One that is not `durable` is emptied by a restart."""

    def __init__(self, world, durable):
        self.world, self.durable = world, durable
        #: By uid: the record, and when it was last written or released.
        self.disk, self.since, self.held = {}, {}, set()
        self.parts = {}
        self.full = self.stalled = False
        self._run = 0

    def open(self):
        self._run, self._tick_at = self._run + 1, 0.0
        if not self.durable:
            self.disk, self.parts = {}, {}
        self.since |= dict.fromkeys(self.held, self.world.now)
        self._calls, self.held = Calls(self), set()
        self._writer = StoreWriter(self._calls, self.world.clock, durable=self.durable)
        return self._writer

    def attach(self, router):
        self._router = router
        self._directory = LocalDirectory(router, self._calls, self._writer, self.world.clock)
        return self._directory

    def write(self, changes):
        if self.full:
            self.world.reach("a commit failed")
            raise StoreError("full", "the disk is full")
        for uid, _, to in changes:
            self.since[uid] = self.world.now
            (self.held.add if isinstance(to, Record | Wake) else self.held.discard)(uid)
            if to is None:
                self.disk.pop(uid, None)
                self.parts.pop(uid, None)
            elif isinstance(to, Record):
                self.parts[uid] = parts.collect(self.parts.get(uid, {}) | to.parts, to)
                self.disk[uid] = to._replace(parts={})
            elif isinstance(to, Wake):
                self.world.reach("a session woke")
                self.disk[uid] = self.disk[uid]._replace(asleep=False, unsaved=to.unsaved)
        names = [record.identity.name for record in self.disk.values()]
        assert len(names) == len(set(names)), "a stream has two records"
        return set()

    def read(self, uid):
        return self.disk[uid]._replace(epoch=self._run)

    def read_parts(self, uid, digests):
        self.world.reach("parts were read from the store")
        return parts.read(self.parts.get(uid, {}), digests)

    def find(self, names):
        uids = {record.identity.name: uid for uid, record in self.disk.items()}
        return [self.read(uids[name]) if name in uids else None for name in names]

    def usage(self):
        return StoreUsage(Counter({("", "ledger"): len(self.disk)}) + Counter(), Counter())

    def overdue(self, keep_seconds, limit):
        old = [uid for uid in self.disk if self.world.now - self.since[uid] > keep_seconds["ledger"]]
        found = [(uid, self.disk[uid].identity.name.id) for uid in old]
        for uid, id in found:
            if self._router.registry.session(uid) is None:
                self.world.excuse(id, "session_lost")
                self.world.reach("a sleeping session expired")
        return found

    def moves(self):
        if not self.stalled:
            yield from self._calls.moves()
        if self.world.now >= self._tick_at:
            yield self._tick

    def _tick(self):
        self._tick_at = self.world.now + TICK_SECONDS
        self._directory.tick()

    def close(self):
        """As at SIGTERM: all that is pending is written."""
        while not self._writer.settled:
            next(self._calls.moves())()

    def kill(self, lands):
        if self._calls.jobs:
            self.world.reach(f"a commit {'landed' if lands else 'was lost'} in a restart")
            if lands:
                self._calls.work()
