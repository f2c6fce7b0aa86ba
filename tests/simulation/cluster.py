"""Two gateways on one database: the real claims, leases, mail and relay, over the table's model."""

import itertools
from collections import Counter
from dataclasses import replace

from streamproc._engine.cluster.cluster import Cluster
from streamproc._engine.storage import TICK_SECONDS
from streamproc._engine.stores.backend import StoreError
from streamproc._engine.stores.writer import StoreWriter
from streamproc._router.limits import Limits
from tests.simulation.server import Server
from tests.simulation.store import Calls
from tests.simulation.table import Database, Table
from tests.simulation.world import World

DETACHED_SECONDS, SLEEP_SECONDS = 8, 2
#: How long a client waits on a gateway that says nothing.
SILENCE_SECONDS = 0.5


class UnreliableCalls(Calls):
    def __init__(self, store):
        super().__init__(store.new_table())
        self.store = store
        self.backend.is_cut_short = self._is_cut_short

    def _is_cut_short(self):
        """The gateway may then die, or lose the session, before it tries again."""
        if (
            cut := (self.store.flaky or self.store.cuts_writes_short)
            and self.store.world.random.random() < 0.5
        ):
            self.store.world.reach("parts landed without their list")
        return cut

    def do(self, job):
        store, world = self.store, self.store.world
        if not (store.cut_off or world.database_is_down):
            if not store.flaky or world.random.random() < 0.7:
                return job(self.backend)
            if world.random.random() < 0.5:
                world.reach("a call landed unacknowledged")
                job(self.backend)
            else:
                late = store.new_table()
                late.serials = iter([next(self.backend.serials) for _ in range(9)])
                world.late_calls.append(lambda: job(late))
        raise StoreError("unreachable", "the database cannot be reached")


class SharedStore:
    """One gateway's connections to the database."""

    def __init__(self, world):
        self.world, self.id = world, f"gateway-{next(world.numbers)}"
        self.cut_off = self.flaky = self.stalled = self.cuts_writes_short = False
        self.writes, self.claims = UnreliableCalls(self), UnreliableCalls(self)
        self._tick_at = 0.0

    def new_table(self):
        return Table(self.world.database, self.id)

    def open(self):
        self.writer = StoreWriter(self.writes, self.world.clock, shared=True)
        return self.writer

    def attach(self, router):
        self.cluster = Cluster(
            self.id, router, self.claims, self.writer, self.world.clock, lambda: {"up": True}
        )
        self._tick()
        return self.cluster

    def moves(self):
        if not self.stalled:
            yield from self.writes.moves()
        yield from self.claims.moves()
        if self.world.now >= self._tick_at:
            yield self._tick

    def _tick(self):
        self._tick_at = self.world.now + TICK_SECONDS
        self.cluster.tick()
        if self.world.database.mail.get(self.id):
            self.cluster.bus.collect()


class Gateway(Server):
    def __init__(self, world):
        self.store = SharedStore(world)
        super().__init__(world, self.store)

    def _expired(self, session, seconds):
        """Clients here always come back in time, so an expiry excuses nothing."""
        self.world.reach("a gateway expired its copy of a session")


class ClusterWorld(World):
    def __init__(self, setup, reached=None):
        limits = Limits(detached_seconds=DETACHED_SECONDS)
        super().__init__(replace(setup, max_streams=20, sleep_seconds=SLEEP_SECONDS, limits=limits), reached)

    def _start_servers(self):
        self.a_server_has_died = True  # or has been cut off, or frozen
        self.database, self.database_is_down = Database(self.clock), False
        #: Calls that were given up for lost, and may yet land.
        self.late_calls = []
        self.gateways = [Gateway(self), Gateway(self)]
        self._dials = Counter()
        self._silent_since = {}

    def __enter__(self):
        self.run_until(self.ready)
        return self

    def __exit__(self, *_):
        for gateway in self.gateways:
            for process in gateway.living():
                process.kill()

    def ready(self):
        return all(gateway.pool.healthy for gateway in self.gateways)

    def choose_server(self, client):
        """As the SDK does, it goes round."""
        self._dials[client] += 1
        return self.gateways[(self.clients.index(client) + self._dials[client]) % 2]

    def holds(self, uid):
        return uid in self.database.rows and self.database.rows[uid].holds_name

    def _parts(self):
        running = [gateway for gateway in self.gateways if not gateway.frozen]
        processes = [process for gateway in running for process in gateway.living()]
        return self, *running, *(each.store for each in running), *processes, *self.clients, *self.links

    def moves(self):
        for link in self.links:
            if not (link.server.frozen and link.client_is_on):
                self._silent_since.pop(link, None)
            elif self.now > self._silent_since.setdefault(link, self.now) + SILENCE_SECONDS:
                yield link.drop_client_end

    def _check(self):
        names = [each.record.identity.name for each in self.database.rows.values() if each.holds_name]
        assert len(names) == len(set(names)), "a stream has two sessions"

    def wait(self, seconds):
        until = self.now + seconds
        self.run_until(lambda: self.now >= until)

    def finish(self):
        self.land_late_calls()
        for client in self.clients:
            client.wants_to_end = True
        self.run_until(lambda: all(client.done for client in self.clients))
        self.run_until(lambda: not (self.links or self.database.rows or self._sessions() or self.step()))
        self.wait(2 * TICK_SECONDS)
        self.run_until(lambda: not self.step())
        for gateway in self.gateways:
            gateway.check_bounds()
            gateway.check_empty()
            assert not gateway.store.cluster.claims._pending, "a claim is left"

    def _sessions(self):
        return [session for gateway in self.gateways for session in gateway.router.registry.sessions()]

    # Faults

    def land_late_calls(self):
        while self.late_calls:
            self.late_calls.pop(self.random.randrange(len(self.late_calls)))()
            self.reach("a call landed late")

    def thaw(self, gateway):
        gateway.frozen = False
        rows = self.database.rows
        for session in gateway.router.registry.sessions():
            if (stored := rows.get(session.identity.uid)) and stored.epoch > session.epoch:
                self.reach("an owner thawed after its session had moved")
        for link in self.links:
            link.note_room()

    def kill(self, gateway):
        """And start another in its place. Calls that were on their way may land, now or later."""
        for lane in (gateway.store.writes, gateway.store.claims):
            if lane.jobs and self.random.random() < 0.5:
                self.late_calls.append(lambda lane=lane: lane.jobs[0][0](lane.backend))
        if self.random.random() < 0.5:
            self.land_late_calls()
        for process in gateway.living():
            process.kill()
        for link in self.links:
            if link.server is gateway:
                self.cut(link, "server")
        self.gateways[self.gateways.index(gateway)] = Gateway(self)

    def stop(self, gateway, patience):
        """SIGTERM."""
        for step in itertools.count():
            if gateway.router.wind_down(force=step >= patience):
                break
            self.run(1)
        self.run_until(lambda: gateway.store.writer.settled)
        gateway.store.new_table().leave()
        self.kill(gateway)
