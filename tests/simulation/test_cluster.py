"""The promises again, with two gateways on one database, and bugs planted in what they share."""

import os
import random
from collections import Counter

import msgspec
import pytest

from streamproc._engine.cluster.claims import Claims
from streamproc._engine.cluster.membership import Membership
from streamproc._protocol import codec, wire
from streamproc._router.outcomes import Outcomes
from streamproc._router.persistence import Persistence
from streamproc._router.record import Caller
from tests.simulation.cluster import DETACHED_SECONDS, SLEEP_SECONDS, ClusterWorld
from tests.simulation.ledger import GOOD
from tests.simulation.table import Table
from tests.simulation.test_adoption import Peer
from tests.simulation.world import Setup

LONG = os.environ.get("STREAMPROC_SIMULATION") == "long"
KINDS = [*GOOD, "checkpoint", "raising", "refused"]
#: Longer than a session waits for a claim.
AGES = DETACHED_SECONDS + 5


class Story:
    """Each public method is one event, with traffic before, during and after it."""

    def __init__(self, world):
        self.world, self.random = world, world.random
        self.viewers = []
        self._traffic()

    def _traffic(self, steps=None):
        world = self.world
        while len(world.active()) < 2:
            world.open(live=self.random.random() < 0.3, ballast=self.random.choice([0, 0, 300]))
        for client in world.active():
            while len(client.script) < 4 and not client.wants_to_end:
                client.script.append(
                    (self.random.choice(KINDS), self.random.choice([None] * 7 + [0.01]), False)
                )
        world.run(steps or self.random.choice([5, 20, 60, 150]))
        if self.random.random() < 0.3:
            world.cancel()

    def _gateway(self):
        return self.random.choice(self.world.gateways)

    def kill(self):
        self.world.kill(self._gateway())
        self._traffic()

    def kill_behind_slow_commits(self):
        (gateway := self._gateway()).store.stalled = True
        self._traffic(100)
        self.world.kill(gateway)
        self._traffic()

    def stop(self):
        self.world.stop(self._gateway(), patience=self.random.choice([5, 500]))
        self._traffic()

    def crash_a_worker(self):
        for process in self._gateway().living()[:1]:
            self.world.crash(process)
        self._traffic()

    def cut(self):
        """The old link's last messages, an `open` among them, arrive after the client has moved on."""
        for _ in range(3):
            for link in [link for link in self.world.links if self.random.random() < 0.5]:
                link.uplink_stalled = True
                link.client_is_on and link.drop_client_end()
            self._traffic()
        for link in self.world.links:
            link.uplink_stalled = False
        self._traffic()

    def freeze(self, seconds=1.0):
        (gateway := self._gateway()).frozen = True
        self.world.wait(seconds)
        self._traffic()
        self.world.thaw(gateway)
        self._traffic()

    def freeze_for_ages(self):
        for link in self.world.links:
            self.world.cut(link, "server")
        self.freeze(AGES)

    def commit_late_and_lose_the_successor(self):
        old, new = self.random.sample(self.world.gateways, 2)
        old.store.stalled = True
        self._traffic(100)
        old.frozen = True
        self.world.wait(1)
        self._traffic(200)
        old.store.stalled = False
        self.world.thaw(old)
        self.world.run(30)
        self.world.kill(new)
        self._traffic()

    def cut_off_from_the_database(self):
        (store := self._gateway().store).cut_off = True
        self._traffic()
        self.cut() if self.random.random() < 0.5 else self.world.wait(self.random.choice([1, 1, AGES]))
        self._traffic()
        store.cut_off = False
        self._traffic()

    def lose_the_database(self):
        self.world.database_is_down = True
        self._traffic()
        if self.random.random() < 0.3:
            self.world.kill(self._gateway())
        self.world.wait(self.random.choice([1, 1, AGES]))
        self.world.database.gateways.clear()
        self.world.database.mail.clear()
        self.world.database_is_down = False
        self._traffic()

    def die_between_parts_and_list(self):
        (gateway := self._gateway()).store.cuts_writes_short = True
        self.world.open(ballast=300)
        self._traffic(150)
        self.world.kill(gateway)
        self._traffic()

    def lose_answers(self):
        for flaky in (True, False):
            for gateway in self.world.gateways:
                gateway.store.flaky = flaky
            self.cut() if flaky and self.random.random() < 0.5 else self._traffic()
            self.world.wait(0.6)
            self._traffic(100)
        self.world.land_late_calls()
        self.kill() if self.random.random() < 0.5 else self._traffic()

    def close(self):
        client = self.random.choice(self.world.active() or self.world.clients)
        client.script.clear()
        client.wants_to_end = True
        self._traffic()

    def hand_over(self):
        """A client detaches or dies, perhaps with its gateway, and another adopts its stream."""
        world = self.world
        for client in [each for each in world.active() if not each.wants_to_end][:1]:
            client.script.clear()
            if self.random.random() < 0.5:
                client.die()
            else:
                client.wants_to_end = client.wants_to_detach = True
                world.run_until(lambda client=client: client.done)
            world.wait(self.random.choice([0, 0, 2.5]))
            self.random.choice([self.kill, self.freeze, self._traffic, self._traffic])()
            world.adopt(client)
        self._traffic()

    def fall_asleep(self):
        for client in self.world.active():
            client.script.clear()
        self.world.wait(self.random.choice([SLEEP_SECONDS + 1, SLEEP_SECONDS + 3]))
        self._traffic()

    def race_for_an_id(self):
        if len(self.world.active()) < 4:
            id = f"contested-{self.random.randrange(2)}"
            self.world.open(id)
            self.world.open(id)
        self._traffic()

    def watch(self):
        if self.world.ready():
            self.viewers.append(viewer := Peer())
            if not (gateway := self._gateway()).router.store_error:
                gateway.port.watch(viewer, Caller(), "ledger", self.random.choice(self.world.clients).id)
        self._traffic()


EVENTS = [name for name in vars(Story) if name[0] != "_"]


def simulate(seeds, events=EVENTS, length=8):
    reached = Counter()
    for seed in seeds:
        choose = random.Random(seed).choice
        setup = Setup(seed, workers=choose([1, 2]), window=choose([1, 4]), snapshot_frames=choose([1, 5, 50]))
        with ClusterWorld(setup, reached) as world:
            try:
                story = Story(world)
                for _ in range(length):
                    getattr(story, choose(events))()
                world.finish()
            except AssertionError as error:
                error.add_note(f"seed {seed}")
                raise
        for viewer in story.viewers:
            check_viewer(viewer, reached, adopted=bool(world.adopters))
    return reached


def check_viewer(viewer, reached, adopted):
    """Each outcome comes once and in order, and every gap is told, but for those of an adoption."""
    expected = None
    for message in viewer.messages:
        if isinstance(message, wire.Skipped):
            expected += message.count
        elif getattr(message, "seq", None) is not None:
            in_order = expected in (None, message.seq) or (adopted and expected < message.seq)
            assert in_order, "a viewer's outcomes are out of order"
            expected = message.seq + 1
            reached["a viewer saw an outcome"] += 1


def test_the_promises_hold_and_the_rare_paths_are_reached():
    first = random.randrange(2**32) if LONG else 0
    reached = simulate(range(first, first + (1000 if LONG else 40)))
    paths = [
        "a call landed unacknowledged",
        "a call landed late",
        "parts landed without their list",
        "an owner thawed after its session had moved",
        "a gateway expired its copy of a session",
        "a connection ended with stream_busy",
        "a connection ended with shutting_down",
        "a viewer saw an outcome",
        "a session closed",
        "a session was detached",
        "a session was adopted",
        "an adopter was told of missing frames",
        "cancelled",
        "deadline",
        "dropped",
    ]
    assert [path for path in paths if not reached[path]] == []


def ask(world, gateway, **fields):
    peer = Peer()
    peer.connection = gateway.port.connect(peer, Caller(), "ledger", "camera")
    peer.connection.open(wire.Open(msgspec.Raw(codec.encode({"start": 1, "ballast": 0})), **fields))
    return peer


@pytest.mark.parametrize("seed", range(10))
def test_of_clients_that_race_to_open_or_adopt_one_gets_the_stream(seed):
    with ClusterWorld(Setup(seed)) as world:
        uids = set()
        for adopt in (False, True, True):
            peers = [ask(world, gateway, adopt=adopt) for gateway in world.gateways * 2]
            world.run_until(lambda peers=peers: all(peer.messages for peer in peers))
            (winner,) = [peer for peer in peers if not peer.closed]
            assert [peer.messages[0].code for peer in peers if peer.closed] == ["stream_busy"] * 3
            uids.add(winner.messages[0].uid)
            winner.connection.detach(clean=False)
        assert len(uids) == 1


@pytest.mark.parametrize("seed", range(10))
def test_a_thawed_owner_shows_its_client_and_viewer_nothing_more(seed):
    with ClusterWorld(Setup(seed)) as world:
        old, new = world.gateways
        client = ask(world, old)
        world.run_until(lambda: client.messages)
        old.port.watch(viewer := Peer(), Caller(), "ledger", "camera")
        frame = wire.Frame(0, msgspec.Raw(codec.encode({"kind": "batch", "number": 0})), timeout=0.2)
        client.connection.submit(frame)
        old.frozen = True
        world.wait(1)
        resumed = ask(world, new, token=client.messages[0].token, ack=0)
        world.run_until(lambda: resumed.messages)
        world.thaw(old)
        world.wait(1)
        resumed.connection.submit(msgspec.structs.replace(frame, timeout=None))
        world.run_until(lambda: viewer.messages)
        assert [each.code for each in client.messages[1:]] == ["unavailable"]
        assert viewer.messages[0].data == resumed.of(wire.Result)[0].data


def always(*_):
    return True


def holding_nothing(outcomes, outcome, hold=False, real=Outcomes.add):
    real(outcomes, outcome, False)


WRONG = "wrong (final )?result|ended with|came where|came after"
NO_PART = "a part that the store lacks"
#: What is replaced and by what, the events that find it soonest, and the check that must fail.
BUGS = {
    "no epoch check on a write": (
        Table,
        "may_save",
        always,
        ["commit_late_and_lose_the_successor"],
        f"{WRONG}|{NO_PART}",
    ),
    "no epoch check on a delete": (Table, "may_delete", always, ["freeze_for_ages"], "SessionLost"),
    "a write may land after its retry": (
        *(Table, "may_save", lambda table, stored, change, serial: stored.epoch == change.epoch),
        *(["lose_answers"], f"{WRONG}|{NO_PART}"),
    ),
    "parts replace those of the last list": (
        *(Table, "write_parts", lambda table, stored, new, serial: setattr(stored, "parts", dict(new))),
        *(["die_between_parts_and_list"], f"SessionLost|{NO_PART}"),
    ),
    "a result is shown before its commit": (
        Outcomes,
        "add",
        holding_nothing,
        ["kill_behind_slow_commits"],
        WRONG,
    ),
    "a close is answered before its commit": (
        Persistence,
        "ending",
        False,
        ["close"],
        "closed, but held",
    ),
    "a name is reserved twice": (Table, "is_free", always, ["race_for_an_id"], "two sessions"),
    "an old owner resumes from memory": (
        *(
            Claims,
            "_needs_no_store",
            lambda claims, claim: claims._router.registry.find(claim.name, claim.request),
        ),
        *(["cut"], WRONG),
    ),
    "an outage counts as silence": (Membership, "in_touch_seconds", 99, ["lose_the_database"], "SessionLost"),
}


@pytest.mark.parametrize("name", BUGS)
def test_the_simulation_catches(monkeypatch, name):
    owner, attribute, faulty, events, caught_by = BUGS[name]
    monkeypatch.setattr(owner, attribute, faulty)
    with pytest.raises(AssertionError, match=caught_by):
        simulate(range(100), events, length=3)


def test_the_simulation_catches_an_owner_that_thaws_without_a_doubt(monkeypatch):
    monkeypatch.setattr(Persistence, "in_doubt", lambda saving, now: False)
    with pytest.raises(AssertionError):
        for seed in range(10):
            test_a_thawed_owner_shows_its_client_and_viewer_nothing_more(seed)
