import json

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.engine.tools import Raw
from tests.servers import eventually


@pytest.fixture
def dial(server, request):
    """Connections to one stream ID."""
    made = []

    def connect():
        made.append(Raw(server.url, request.node.name[:200]))
        return made[-1]

    yield connect
    for raw in made:
        raw.socket.close()


def test_a_whole_session(dial):
    raw = dial()
    opened = raw.ask("open", options={"start": 1}, unknown_field=1)
    assert opened.keys() >= {"token", "uid", "next_seq", "window", "window_bytes", "worker"}
    assert (opened["next_seq"], opened["window"], opened["worker"]) == (0, 64, "scripted-0")
    array = msgpack.ExtType(1, msgpack.packb(["<i2", [2, 2], np.arange(4, dtype="<i2").tobytes()]))
    partial = raw.ask("frame", seq=0, data={"echo": array, "add": 2, "emit": ["x"]})
    assert partial == {"type": "partial", "seq": 0, "index": 0, "attempt": 0, "data": "x"}
    assert raw.receive() == {"type": "result", "seq": 0, "data": array}
    refused = {"type": "error", "seq": 1, "code": "bad_frame", "message": "not this one", "retryable": False}
    assert raw.ask("frame", seq=1, data={"fail": "refuse"}) == refused
    assert raw.ask("close") == {"type": "closed", "data": {"total": 3}}
    with pytest.raises(ConnectionClosed):
        raw.receive()


def test_a_resume_resends_from_ack_and_ignores_duplicates(dial):
    first = dial()
    token = first.ask("open")["token"]
    results = [first.ask("frame", seq=seq, data=1) for seq in range(3)]
    second = dial()
    assert second.ask("open", token=token, ack=1)["next_seq"] == 3
    assert first.receive()["code"] == "superseded"
    assert [second.receive(), second.receive()] == results[1:]
    second.send("frame", seq=2, data=100)
    assert second.ask("frame", seq=3, data=1)["data"]["total"] == 4


def test_a_wrong_token_disturbs_nobody(dial):
    owner = dial()
    owner.ask("open")
    assert dial().ask("open", token="ü-wrong", ack=0)["code"] == "session_lost"
    assert owner.ask("frame", seq=0, data=1)["data"]["total"] == 1


def test_a_repeated_nonce_is_the_same_open(dial):
    assert dial().ask("open", nonce="n-1")["uid"] == dial().ask("open", nonce="n-1")["uid"]
    assert dial().ask("open", nonce="n-2")["code"] == "stream_busy"


def test_a_new_session_replaces_a_detached_one(dial):
    old = dial()
    token = old.ask("open")["token"]
    old.ask("frame", seq=0, data=5)
    old.cut()
    new = eventually(lambda: (raw := dial()).ask("open")["type"] == "opened" and raw)
    assert new.ask("frame", seq=0, data=1)["data"]["total"] == 1
    assert dial().ask("open", token=token, ack=1)["code"] == "session_lost"


def test_a_fragmented_message_is_one_message(dial):
    raw = dial()
    raw.ask("open")
    message = msgpack.packb({"type": "frame", "seq": 0, "data": {"echo": bytes(range(256)) * 999}})
    raw.socket.send([message[:1], message[1:100_000], message[100_000:]])
    assert raw.receive()["data"] == bytes(range(256)) * 999


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("text", "bad_message"),
        (b"\xc1", "bad_message"),
        (msgpack.packb({"type": "dance"}), "bad_message"),
        (msgpack.packb({"type": "frame", "seq": -1}), "bad_message"),
        (msgpack.packb({"type": "open"}), "bad_message"),
        (msgpack.packb({"type": "frame", "seq": 5, "data": 1}), "out_of_order"),
    ],
    ids=range(6),
)
def test_a_bad_message_is_named_before_the_close_and_loses_nothing(dial, message, code):
    raw = dial()
    token = raw.ask("open")["token"]
    raw.ask("frame", seq=0, data=1)
    raw.socket.send(message)
    error = raw.receive()
    assert (error["code"], "seq" in error) == (code, False)
    with pytest.raises(ConnectionClosed):
        raw.receive()
    again = dial()
    again.ask("open", token=token, ack=1)
    assert again.ask("frame", seq=1, data=1)["data"]["total"] == 2


def test_a_traceback_goes_to_the_log_under_the_streams_id_and_forges_no_line(server):
    raw = Raw(server.url, "cam\nINFO fake")
    raw.ask("open")
    assert "Traceback" not in raw.ask("frame", seq=0, data={"fail": "raise"})["message"]
    raw.ask("close")
    eventually(lambda: "forged line" in server.log)
    assert r"'cam\nINFO fake'" in server.log
    assert not [line for line in server.log.splitlines() if line.startswith("INFO f")]


def test_debug_sends_the_traceback_to_the_client(serve, server):
    raw = Raw(serve(*server.args, "--debug").url, "a")
    raw.ask("open")
    assert "Traceback" in raw.ask("frame", seq=0, data={"fail": "raise"})["message"]


def test_http_routes(server):
    (worker,) = json.loads(server.get("/v1/status")[1])["workers"]
    assert worker.keys() >= {"id", "pid", "handler", "device", "streams"}
    assert server.get("/healthz", "HEAD") == (200, b"")
    assert server.get("/nothing")[0] == 404
    assert server.get("/v1/workers/scripted-0/drain")[0] in (404, 405)
