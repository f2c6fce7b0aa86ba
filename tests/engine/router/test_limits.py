import contextlib
import socket

import msgpack
import pytest

import streamproc
from tests.engine.tools import SCRIPTED, Proxy, Raw, open_all
from tests.servers import Server, eventually


@pytest.fixture(scope="module")
def strict():
    limits = {"max-message-bytes": 2**20, "max-depth": 8, "max-elements": 100, "max-unread-bytes": 2**22}
    server = Server(SCRIPTED, *(part for name, value in limits.items() for part in (f"--{name}", value)))
    yield server
    server.stop()


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def array(dtype, shape, data):
    return msgpack.ExtType(1, msgpack.packb([dtype, shape, data]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (nested(9), "nested deeper than the limit of 8"),
        ([{}] * 101, "limit of 100 elements"),
        (array("|O", [1], bytes(8)), "number or boolean"),
        (array("<f4", [2**40], bytes(8)), "does not fit its 8 bytes"),
        (array("<f4", [2**40, 0], b""), "an empty array"),
        (array("|u1", [1] * 33, b"\0"), "33 dimensions"),
    ],
    ids=range(6),
)
def test_a_frame_past_a_limit_is_refused_and_the_stream_goes_on(strict, data, message):
    raw = Raw(strict.url, message)
    raw.ask("open")
    error = raw.ask("frame", seq=0, data=data)
    assert (error["code"], error["seq"]) == ("bad_frame", 0)
    assert message in error["message"]
    assert raw.ask("frame", seq=1, data=1)["data"]["total"] == 1


def test_a_message_over_the_limit_is_named_before_the_close(strict):
    raw = Raw(strict.url, "large")
    raw.ask("open")
    raw.socket.socket.sendall(b"\x82\xff" + (2**21).to_bytes(8) + bytes(4))  # the header says it all
    error = raw.receive()
    assert error["code"] == "too_large"
    assert str(2**20) in error["message"]


def test_the_sdk_refuses_a_frame_over_the_limit_and_goes_on(strict):
    with streamproc.connect(strict.url) as client, client.session("scripted") as session:
        with pytest.raises(streamproc.TooLarge):
            session.submit(bytes(2**20))
        outcomes = list(session.outcomes([bytes(2**20), object(), 1]))
    assert [outcome.error and outcome.error.code for outcome in outcomes] == ["too_large", "bad_frame", None]


def test_results_for_a_client_that_never_reads_are_bounded(strict):
    raw = Raw(strict.url, "deaf", max_queue=1)
    raw.socket.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    raw.ask("open")
    for seq in range(60):
        raw.send("frame", seq=seq, data={"blob": 2**20})
    eventually(lambda: "deaf" not in strict.status()["workers"][0]["stream_ids"])
    error = next(message for message in iter(raw.receive, None) if message["type"] == "error")
    assert (error["code"], "unread results" in error["message"]) == ("too_large", True)


def test_a_full_server_says_overloaded_and_a_closed_session_frees_its_place_at_once(stack):
    client = stack.enter_context(streamproc.local(SCRIPTED, settings={"max_streams": 2}))
    first, _ = open_all(stack, client, 2)
    with pytest.raises(streamproc.Overloaded, match="limit of 2 streams") as refusal:
        client.session("scripted")
    assert refusal.value.retryable
    assert refusal.value.retry_after > 0
    first.close()
    assert client.call("scripted", 1)["total"] == 1


def test_a_cancel_and_an_expiry_free_one_place_not_two(serve, stack):
    server = serve(SCRIPTED, "--set", "scripted.max_streams=1", "--detached-seconds", 0.05)
    raw = Raw(server.url, "gone")
    token = raw.ask("open")["token"]
    raw.ask("frame", seq=0, data={"emit": [0], "spin": True, "add": 100})
    raw.send("cancel", seq=0)
    assert raw.receive()["code"] == "cancelled"
    raw.cut()
    eventually(lambda: server.status()["handlers"]["scripted"]["streams"] == 0)
    assert Raw(server.url, "gone").ask("open", token=token, ack=1)["code"] == "session_lost"
    client = stack.enter_context(streamproc.connect(server.url))
    result = stack.enter_context(client.session("scripted")).submit(1).result()
    assert (result["total"], result["held"]) == (1, 1)

    def opened():  # in the place of the idle one, once that counts as stopped
        with contextlib.suppress(streamproc.Overloaded):
            return client.session("scripted")

    assert eventually(opened).submit(1).result()["held"] == 1


def test_a_detached_session_with_work_queued_does_not_expire(serve, gate):
    server = serve(SCRIPTED, "--detached-seconds", 0.3)
    busy, idle = Raw(server.url, "busy"), Raw(server.url, "idle")
    token = busy.ask("open")["token"]
    idle.ask("open")
    busy.send("frame", seq=0, data={"thread_gate": gate.path, "add": 1})
    gate.wait_until_reached()
    busy.cut()
    idle.cut()
    eventually(lambda: server.status()["workers"][0]["stream_ids"] == ["busy"])
    again = Raw(server.url, "busy")
    assert again.ask("open", token=token, ack=0)["next_seq"] == 1
    gate.open()
    assert again.receive()["data"]["total"] == 1


def test_an_idle_session_and_a_silent_connection_are_told_why_they_end(serve):
    server = serve(SCRIPTED, "--idle-seconds", 1, "--open-seconds", 1)
    idle = Raw(server.url, "idle")
    idle.ask("open")
    assert idle.receive()["code"] == "idle"
    assert "no open came" in Raw(server.url, "silent").receive()["message"]


def test_a_client_that_answers_no_ping_is_detached(serve, stack):

    server = serve(SCRIPTED, "--keepalive-seconds", 1)
    proxy = Proxy(server.port)
    stack.callback(proxy.close)
    Raw(proxy.url, "camera").ask("open")
    proxy.mute()
    assert eventually(lambda: Raw(server.url, "camera").ask("open")["type"] == "opened")


def test_too_many_connections_and_too_many_logged_bytes_give_overloaded(serve):
    server = serve(SCRIPTED, "--max-connections", 3, "--max-log-bytes", 10_000)
    raw = Raw(server.url, "a")
    raw.ask("open")
    raw.ask("frame", seq=0, data={"padding": bytes(20_000)})
    eventually(lambda: server.status()["log_bytes"] > 10_000)
    assert "the logs hold" in Raw(server.url, "b").ask("open")["message"]
    extra = [Raw(server.url, str(number)) for number in range(3)]
    assert "limit of 3 connections" in extra[-1].receive()["message"]


def test_results_that_were_sent_are_counted_bounded_and_let_go_once_read(serve):
    server = serve(SCRIPTED, "--max-unread-bytes", 2**22)

    def kept():
        return round(server.status()["log_bytes"] / 2**20)

    silent = Raw(server.url, "silent")
    silent.ask("open")
    for seq in range(10):
        silent.ask("frame", seq=seq, data={"blob": 1_000_000})
    eventually(lambda: kept() == 4)
    silent.ask("ping", ack=10)
    eventually(lambda: kept() == 0)
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        session.submit({"blob": 2_000_000}).result()
        # Sizes are summed once a second, so this shows when a sum has seen the session's.
        silent.ask("frame", seq=10, data={"blob": 1_000_000})
        eventually(lambda: kept() == 1)
