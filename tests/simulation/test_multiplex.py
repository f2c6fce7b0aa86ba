"""The same promises and the same faults, with the streams on shared connections."""

import functools

import pytest

from streamproc._client.multiplex import ClientChannel
from streamproc._engine import multiplex
from streamproc._protocol import wire
from streamproc._protocol.multiplex import Join
from tests.simulation import world
from tests.simulation.machine import LONG, repeat, simulate
from tests.simulation.multiplex import SharedSocket, SharingClient

PATHS = [
    "one message served several streams",
    "a cut took several streams",
    "a channel was held back",
    "a channel used up its share",
    "a channel waited for credit",
    "a stream moved to its own connection",
    "a client had frames to send again after a restart",
    "a lost session was reopened",
    "a session closed",
]


@pytest.fixture(autouse=True)
def sharing(monkeypatch):
    """With bounds of two or three messages, so that they are met."""
    monkeypatch.setattr(world, "Client", SharingClient)
    for name, value in {"CREDIT_BYTES": 400, "SHARE_BYTES": 200, "BATCH_BYTES": 150}.items():
        monkeypatch.setattr(multiplex, name, value)


def test_the_promises_hold_on_shared_connections():
    reached = simulate(examples=1000, events=80, seeded=False) if LONG else simulate(examples=50)
    assert [path for path in PATHS if not reached[path]] == []


def test_channels_that_end_and_never_leave_are_let_go():
    with world.World(world.Setup()) as each:
        server_end = SharedSocket(each).server_end
        for number in range(1, 200):
            join = Join("ledger", "stream", wire.encode(wire.Open()))
            server_end.receive(wire.encode([(number, join), (number, wire.encode(wire.Abort()))]))
            each.run_until(lambda: not server_end.has_stream)
        assert len(server_end._channels) == multiplex.MAX_LINGERING and not server_end.has_stream
        server_end.sweep()
        server_end.sweep()
        assert not server_end._channels


def credit_is_ignored(real, channel, data):
    channel._credit = 1
    real(channel, data)


def credit_is_lost(real, channel, credit):
    pass


def a_frame_overtakes_those_held_back(real, channel, data):
    channel._take(data) if channel._reading else real(channel, data)


def a_full_channel_is_forgotten(real, channel):
    if channel.writable:
        real(channel)


@pytest.mark.parametrize(
    ("owner", "name", "faulty", "rule", "caught_by"),
    [
        (ClientChannel, "send", credit_is_ignored, "kill_the_server_behind_a_slow_disk", "past its window"),
        (ClientChannel, "grant", credit_is_lost, "send", "no progress|ended with"),
        (
            multiplex._ServerChannel,
            "receive",
            a_frame_overtakes_those_held_back,
            "kill_the_server_behind_a_slow_disk",
            "OutOfOrder",
        ),
        (
            multiplex._ServerChannel,
            "catch_up",
            a_full_channel_is_forgotten,
            "stop_reading",
            "no progress|ended with",
        ),
    ],
    ids=lambda value: value.__name__ if callable(value) and not isinstance(value, type) else "",
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, faulty, rule, caught_by):
    monkeypatch.setattr(owner, name, functools.partialmethod(_call, faulty, getattr(owner, name)))
    with pytest.raises(AssertionError, match=caught_by):
        repeat(rule)


def _call(self, faulty, real, *args):
    return faulty(real, self, *args)
