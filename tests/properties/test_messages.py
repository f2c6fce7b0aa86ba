"""Whatever a client or a server sends, only a named error comes out, and only for that connection."""

import math
import sys

import msgpack
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from streamproc import errors
from streamproc._client.core import SessionCore
from streamproc._protocol import codec, wire
from streamproc._router.record import Caller
from tests.properties.strategies import damaged, examples, values
from tests.simulation.world import Setup, World

OPTIONS = {"start": 0, "ballast": 0}
counts = st.integers(0, 4) | st.sampled_from([2**32, 2**53])
frames = st.sampled_from(["batch", "checkpoint", "raising"]).map(lambda kind: {"kind": kind, "number": 1})


def message(type, required=None, **optional):
    return st.fixed_dictionaries({"type": st.just(type)} | (required or {}), optional=optional)


def with_a_wrong_field(messages):
    def replace(message, place, value):
        return message | {list(message)[place % len(message)]: value}

    return st.builds(replace, messages, st.integers(0, 9), values | st.just(math.nan))


frame_fields = {
    "data": frames | values,
    "timeout": st.sampled_from([0, 0.001, math.inf]),
    **dict.fromkeys(["keep", "void", "dropped"], st.booleans()),
    **dict.fromkeys(["skipped", "ack", "backlog"], counts),
}
from_clients = st.one_of(
    message("frame", {"seq": counts}, **frame_fields),
    message("cancel", {"seq": counts}),
    message("open", options=st.just(OPTIONS) | values, nonce=values, token=st.text(max_size=3), ack=counts),
    *map(message, ["ping", "close", "abort"]),
)
window = dict.fromkeys(["next_seq", "window", "window_bytes"], st.integers(-1, 3))
names = dict.fromkeys(["token", "uid", "worker"], st.just("x"))
failure = {"code": st.sampled_from([*errors.Error._by_code, "new"]), "message": st.just("why")}
from_servers = st.one_of(
    message("opened", window | names, durable=counts),
    message("result", {"seq": counts, "data": values}, durable=counts),
    message("partial", dict.fromkeys(["seq", "index", "attempt"], counts) | {"data": values}),
    message("error", failure | {"retryable": st.booleans()}, seq=counts),
    message("dropped", {"seq": counts}),
    message("closed", {"data": values}),
)


def on_the_wire(messages):
    return st.one_of(
        messages.map(msgpack.packb), with_a_wrong_field(messages).map(msgpack.packb), damaged(messages)
    )


class Recorder:
    writable = reading = True
    closed = False

    def __init__(self):
        self.messages = []

    def send(self, message):
        assert not self.closed
        self.messages.append(wire.from_server(wire.encode(message)))

    def set_reading(self, reading):
        self.reading = reading

    def close(self):
        self.closed = True


@examples(200)
@given(st.binary(max_size=40) | on_the_wire(from_clients) | on_the_wire(from_servers))
@example(b"\x82\xa4type\xa4open\xa7options" + b"\x91" * 100_000)
@example(b"\x82\xa4type\xa4open\xa5token\xa2\xff\xfe")
@example(b"\xdf\xff\xff\xff\xff")
def test_the_decoders_raise_only_bad_message(data):
    for decode, kinds in ((wire.from_client, wire.ClientMessage), (wire.from_server, wire.ServerMessage)):
        try:
            assert isinstance(decode(data), kinds)
        except errors.BadMessage as error:
            wire.encode(wire.error(error.code, str(error)))


@pytest.mark.parametrize("start", ["unopened", "opened", "restarted"])
@examples(40)
@given(
    # Mostly frames in their turn, or nearly every connection would end at its first message.
    st.lists(st.fixed_dictionaries({}, optional=frame_fields) | on_the_wire(from_clients), max_size=6),
    counts,
    st.integers(0, 2**32),
)
def test_a_connection_answers_with_named_errors_and_disturbs_no_other(start, messages, ack, seed):
    def connect():
        peer = Recorder()
        return peer, world.server.port.connect(peer, Caller(), "ledger", "fuzzed")

    with World(Setup(seed)) as world:
        world.opened_at["fuzzed"] = 0.0
        neighbour = world.open()
        neighbour.send("batch", "emit", "batch")
        peer, connection = connect()
        if start != "unopened":
            connection.receive(msgpack.packb({"type": "open", "options": OPTIONS}))
            world.run_until(lambda: peer.messages)
        if start == "restarted":
            resume = {"type": "open", "token": peer.messages[0].token, "ack": ack}
            world.restart(lands=True)
            world.run_until(lambda: world.server.pool.healthy)
            peer, connection = connect()
            connection.receive(msgpack.packb(resume))
        for seq, data in enumerate(messages):
            world.run_until(lambda: peer.reading or peer.closed)
            in_turn = isinstance(data, dict)
            connection.receive(msgpack.packb({"type": "frame", "seq": seq} | data) if in_turn else data)
            world.run(seed % 8)
        world.run_until(lambda: not world.step())
        connection.detach(clean=False)
        world.finish()

    assert (neighbour.outcomes, neighbour.core.error) == (["result"] * 3, None)
    failures = [each for each in peer.messages if isinstance(each, wire.Failure)]
    assert all(each.code in errors.Error._by_code and each.message for each in failures)
    seqs = [each.seq for each in peer.messages if isinstance(each, wire.Outcome) and each.seq is not None]
    first = ack if start == "restarted" else 0
    assert seqs == list(range(first, first + len(seqs)))


@examples(80)
@given(st.lists(on_the_wire(from_servers), max_size=5), st.booleans())
def test_the_client_survives_any_server(messages, reopen):
    core = SessionCore(codec.encode({}), live=False, reopen=reopen)
    core.connected()
    core.receive(wire.encode(wire.Opened("token", "uid", 0, 2, 100, None, durable=0)))
    replies = [core.submit(codec.encode(number), None, False) for number in range(3)]
    for data in messages:
        core.receive(data)
        if core.refusal is not None:
            core.connected()
    assert core.error is None or isinstance(core.error, errors.Error)
    assert not core.done or all(reply.done for reply in replies), "a frame waits on a session that has ended"


def test_the_log_does_not_keep_a_frames_unknown_fields():
    with World(Setup()) as world:
        connection = world.server.port.connect(Recorder(), Caller(), "ledger", "padded")
        connection.receive(msgpack.packb({"type": "open", "options": OPTIONS}))
        world.run_until(lambda: world.server.sessions)
        data = msgpack.packb({"type": "frame", "seq": 0, "data": 1, "padding": bytes(2**20)})
        references = sys.getrefcount(data)
        connection.receive(data)
        assert (bytes(world.server.sessions[0]._log[0].data), sys.getrefcount(data)) == (b"\x01", references)
