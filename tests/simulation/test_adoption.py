"""An adopter and a viewer beside a client that dies, with a fault at any moment."""

import msgspec
import pytest

from streamproc._protocol import codec, wire
from streamproc._router.record import Caller
from streamproc._router.session import ServerSession
from tests.simulation.ledger import mix
from tests.simulation.world import Setup, World

FAULTS = {
    "none": lambda world: None,
    "worker": lambda world: world.crash(world.random.choice(world.server.living())),
    "server": lambda world: world.restart(lands=world.random.random() < 0.5),
}


class Peer:
    writable = True

    def __init__(self):
        self.messages, self.closed = [], False

    def send(self, message):
        self.messages.append(message)

    def set_reading(self, reading):
        pass

    def close(self):
        self.closed = True

    def of(self, kind):
        return [each for each in self.messages if isinstance(each, kind)]


def connect(world, **fields):
    world.run_until(lambda: world.server.pool.healthy)
    world.opened_at.setdefault("camera", world.now)
    peer = Peer()
    peer.server, peer.connection = world.server, world.server.port.connect(peer, Caller(), "ledger", "camera")
    peer.connection.open(wire.Open(msgspec.Raw(codec.encode({"start": 1, "ballast": 0})), **fields))
    return peer


def answer(world, peer):
    world.run_until(lambda: peer.messages)
    return peer.messages[0]


def frame(seq, kind="checkpoint"):
    return wire.Frame(seq, msgspec.Raw(codec.encode({"kind": kind, "number": seq})))


def adopt(world):
    """As the SDK does: with the same nonce until it is answered."""
    return connect(world, adopt=True, nonce=msgspec.Raw(b"\x07"))


def hand_over(seed, fault):
    with World(Setup(seed, snapshot_frames=50)) as world:
        old = connect(world)
        world.run_until(lambda: old.messages)
        for seq, kind in enumerate(["batch", "checkpoint", "raising", "batch"]):
            old.connection.submit(frame(seq, kind))
        world.run(world.random.randrange(60))
        old.connection.detach(clean=False)
        new = adopt(world)
        world.run(world.random.randrange(40))
        if not new.messages:
            FAULTS[fault](world)
        if new.server is not world.server:
            new = adopt(world)
        world.run_until(lambda: new.messages)
        (opened,) = new.messages
        first = old.messages[0]
        assert opened.adopted and opened.uid == first.uid and opened.token != first.token
        assert (opened.next_seq, opened.missing_from) == (4, None) or fault == "server"
        whole_below = opened.next_seq if opened.missing_from is None else opened.missing_from
        assert whole_below >= 2 or len(old.messages) < 3, "a checkpointed result was taken back"

        # It has none of the earlier frames, so a kill from now on must not need them.
        world.restart(lands=False)
        assert getattr(answer(world, connect(world, token=first.token)), "code", None) == "session_lost"
        new = connect(world, token=opened.token, ack=opened.next_seq)
        world.run_until(lambda: new.messages)
        assert getattr(new.messages[0], "next_seq", None) == opened.next_seq, "the adopter cannot resume"
        new.connection.submit(frame(opened.next_seq))
        new.connection.close()
        world.run_until(lambda: new.closed)
        (result,), (closed,) = new.of(wire.Outcome), new.of(wire.Closed)
        assert result.seq == opened.next_seq
        assert codec.decode(closed.data) == mix(codec.decode(result.data)["total"])


@pytest.mark.parametrize("fault", FAULTS)
def test_an_adopter_carries_on_and_the_old_token_is_dead(fault):
    for seed in range(40):
        hand_over(seed, fault)


def test_a_greeting_before_the_commit_is_caught(monkeypatch):
    monkeypatch.setattr(ServerSession, "_may_greet", lambda session: session._has_state and not session.busy)
    with pytest.raises(AssertionError):
        test_an_adopter_carries_on_and_the_old_token_is_dead("none")


@pytest.mark.parametrize(("sent_again", "missing_from"), [(0, 0), (2, 2), (4, None)])
def test_a_client_that_dies_while_it_resumes_leaves_only_what_it_had_not_sent_again(sent_again, missing_from):
    with World(Setup(snapshot_frames=50)) as world:
        old = connect(world)
        token = answer(world, old).token
        for seq in range(4):
            old.connection.submit(frame(seq, "plain"))
        world.run_until(lambda: len(old.of(wire.Outcome)) == 4)
        world.restart(lands=False)
        answer(world, resumed := connect(world, token=token, ack=4))
        for seq in range(sent_again):
            resumed.connection.submit(frame(seq, "plain"))
        resumed.connection.detach(clean=False)
        opened = answer(world, adopt(world))
    # Its window may have held frames that ran, and were not answered.
    assert opened.missing_from == missing_from and opened.next_seq >= 4 + world.setup.window


def test_adopting_needs_a_detached_session_and_patience():
    with World(Setup()) as world:
        first = connect(world, adopt=True)
        world.run_until(lambda: first.messages)
        assert not first.messages[0].adopted
        assert connect(world, adopt=True).messages[0].code == "stream_busy"
        first.connection.detach(clean=False)
        hasty = connect(world, adopt=True)
        hasty.connection.submit(frame(0))
        assert "must wait for `opened`" in hasty.messages[0].message


@pytest.mark.parametrize("seed", range(10))
def test_a_viewer_sees_what_the_client_does_or_is_told_what_it_missed(seed):
    with World(Setup(seed)) as world:
        client = world.open()
        world.run_until(lambda: client.core.opened)
        quick, slow = Peer(), Peer()
        views = [
            world.server.port.watch(each, Caller(), "ledger", client.id, frames=True)
            for each in (quick, slow)
        ]
        client.send(*["batch", "checkpoint", "raising"] * 6)
        for step in range(12):
            world.run(25)
            slow.writable = step % 3 == 2
            views[1].deliver()
            assert len(quick.of(wire.Outcome)) >= len(client.outcomes)
            if step == 4:
                FAULTS["worker"](world)
        world.finish()
    assert [each.seq for each in quick.of(wire.Outcome)] == list(range(18))
    assert [each.seq for each in quick.of(wire.SourceFrame)] == list(range(18))
    assert [codec.decode(each.data)["kind"] for each in quick.of(wire.SourceFrame)][2::3] == ["raising"] * 6
    expected = 0
    for each in slow.of(wire.Outcome | wire.Skipped):
        assert isinstance(each, wire.Skipped) or each.seq == expected
        expected += each.count if isinstance(each, wire.Skipped) else 1
    assert expected == 18 and slow.of(wire.Skipped)
    assert (
        quick.closed and slow.closed and quick.messages[-1] == slow.messages[-1] == quick.of(wire.Closed)[0]
    )


def test_a_viewer_sees_no_checkpointed_result_before_its_commit():
    with World(Setup()) as world:
        client = world.open()
        world.run_until(lambda: client.core.opened)
        world.server.port.watch(viewer := Peer(), Caller(), "ledger", client.id)
        world.store.stalled = True
        client.send("checkpoint")
        world.run_until(lambda: not world.step())
        assert not viewer.messages
        world.store.stalled = False
        world.run_until(lambda: viewer.messages)


def test_a_server_that_stops_before_frames_are_sent_again_does_not_refuse_the_detach_behind_them():
    with World(Setup(snapshot_frames=50)) as world:
        client = world.open()
        client.send("plain", "plain")
        world.run_until(lambda: len(client.outcomes) == 2)
        world.restart(lands=True)
        world.clients.remove(client)
        world.run_until(lambda: world.server.pool.healthy)
        peer = Peer()
        connection = world.server.port.connect(peer, Caller(), "ledger", client.id)
        connection.open(wire.Open(token=client.core.opened.token, ack=2))
        world.run_until(lambda: peer.messages)
        assert peer.messages[0].next_seq == 0
        world.server.router.stopping = True
        connection.begin_detach(2)
        assert not peer.closed
