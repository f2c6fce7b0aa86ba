"""A client that keeps nothing loses nothing that it was told: through sleep, kills and other gateways."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest

import streamproc
from tests.cluster.gateways import frozen, gateway, metric
from tests.engine.tools import SCRIPTED
from tests.gateway.clients import dial, replies, reply
from tests.gateway.requests.clients import HttpStream
from tests.servers import eventually


def restart(server):
    server.kill()
    server.start()


def test_a_killed_server_has_every_answer_that_it_gave(serve, tmp_path):
    server = serve(SCRIPTED, "--state-dir", tmp_path)
    kept, failed, closed = (HttpStream(server, id) for id in ("kept", "failed", "closed"))
    for each in (kept, failed, closed):
        each.post(1, _start=1)
    assert closed.delete().status == 200
    restart(server)
    assert closed.post(1).error == (404, "unknown_stream")
    last = kept.post(2)
    error = failed.post({"add": 9, "fail": "raise"})
    restart(server)
    assert (kept.post(2, _seq=1).body, failed.post(9, _seq=1).body) == (last.body, error.body)
    assert (kept.post(4, _seq=2).total, failed.post(4, _seq=2).total) == (7, 5)
    restart(server)
    with streamproc.connect(server.url) as client, client.session("scripted", "kept", adopt=True) as session:
        assert (session.submit(0).result()["total"], session.missing_from) == (7, None)


def test_a_request_is_told_what_an_sdks_stream_may_have_lost(serve, tmp_path):
    server = serve(SCRIPTED, "--state-dir", tmp_path)
    with streamproc.connect(server.url, reconnect_for=0) as client:
        session = client.session("scripted", "s")
        session.submit({"add": 1, "checkpoint": True}).result(), session.submit(10).result()
        server.kill()
        with contextlib.suppress(streamproc.Error):
            session.close()
    server.start()
    first, second = (HttpStream(server, "s").post(1).json for _ in range(2))
    assert (first["data"]["total"], first["missing_from"], "missing_from" in second) == (2, 1, False)


@pytest.mark.parametrize("store", ["--no-state", "--state-dir={}"])
def test_more_streams_than_places_take_turns_and_one_that_expires_is_unknown(serve, tmp_path, store):
    settings = ["scripted.max_streams=2", "scripted.sleep_seconds=0.05", "brief.keep_seconds=0.05"]
    brief = SCRIPTED.replace("scripted=", "brief=")
    server = serve(SCRIPTED, brief, store.format(tmp_path), *(f"--set={each}" for each in settings))
    streams = [HttpStream(server, str(number)) for number in range(6)]
    for each in streams:
        eventually(lambda each=each: each.post(1, _start=1).status == 200)
    with ThreadPoolExecutor(6) as pool:
        assert (
            list(pool.map(lambda each: [each.post(1).total for _ in range(5)], streams))
            == [[2, 3, 4, 5, 6]] * 6
        )
    (stream := HttpStream(server, "short", "brief")).post(1, _start=1)
    eventually(lambda: stream.listed() is None)
    assert stream.post(1).error == (404, "unknown_stream")


def test_a_stream_whose_snapshot_cannot_be_read_can_still_be_closed(serve, tmp_path):
    (source := tmp_path / "handler.py").write_text(
        "import streamproc\nclass H(streamproc.Handler):\n async def process(self, stream, frame): return 1\n"
    )
    server = serve(f"h={source}:H", "--state-dir", tmp_path / "state")
    (stream := HttpStream(server, "s", "h")).post(1, _start=1)
    source.write_text(source.read_text() + " def restore(self, snapshot): raise ValueError\n")
    restart(server)
    assert stream.post(1).error == stream.post(1).error == stream.delete().error == (410, "session_lost")
    assert stream.post(2, _start=1).status == 200


def send_through_faults(servers, faults):
    """Numbered frames on several streams, each tried on the servers in turn until it has its answer."""
    done, counts = threading.Event(), [0] * 4

    def send(number):
        while not done.is_set():
            seq, tries = counts[number], iter(range(10**6))

            def attempt(seq=seq, tries=tries):
                stream = HttpStream(servers[(seq + next(tries)) % len(servers)], f"stream-{number}")
                with contextlib.suppress(OSError, HTTPException):
                    answer = stream.post(seq, _seq=seq, _start=int(seq == 0))
                    return answer.status != 503 and answer

            assert eventually(attempt).total == seq * (seq + 1) // 2
            counts[number] += 1

    with ThreadPoolExecutor(len(counts)) as pool:
        sending = [pool.submit(send, number) for number in range(len(counts))]
        try:
            for fault in (*faults, lambda: None):
                goal = max(counts) + 10
                eventually(lambda goal=goal: min(counts) >= goal or any(each.done() for each in sending))
                fault()
        finally:
            done.set()
        for each in sending:
            each.result()


def test_retries_through_kills_and_a_stop_apply_each_frame_once(serve, tmp_path):
    server = serve(SCRIPTED, "--state-dir", tmp_path)

    def stop():
        assert server.stop() == 0
        server.start()

    send_through_faults(
        [server], [server.kill_worker, lambda: restart(server), stop, lambda: restart(server)]
    )


def test_a_plain_websocket_carries_on_if_it_asks(serve, tmp_path):
    server, path = serve(SCRIPTED, "--state-dir", tmp_path), "/v1/plain/scripted/s"

    def add(socket, number):
        socket.send(json.dumps(number))  # before `opened`
        opened, result = reply(socket), reply(socket)
        return opened, (result["seq"], result["data"]["total"])

    with dial(server, f"{path}?_adopt=1&start=10") as socket:
        opened, answer = add(socket, 1)
        assert (opened["next_seq"], answer) == (0, (0, 11))
    restart(server)
    with dial(server, f"{path}?_adopt=1&start=10") as stale:
        assert add(stale, 2)[1] == (1, 13)
        with dial(server, f"{path}?_adopt=1") as second:
            assert replies(second)[0]["code"] == "stream_busy"
        with dial(server, f"{path}?_token={opened['token']}") as socket:
            assert (reply(socket)["next_seq"], reply(socket)["seq"]) == (2, 1)
            assert replies(stale)[0]["code"] == "superseded"
            socket.send("close")
            assert replies(socket) == [{"type": "closed", "data": {"total": 13}}]
    with dial(server, f"{path}?_token=old") as socket:
        assert replies(socket)[0]["code"] == "session_lost"


@pytest.fixture
def pair(postgres):
    with ThreadPoolExecutor() as pool:
        gateways = list(pool.map(gateway, [postgres.new_schema()] * 2))
    yield gateways
    for each in gateways:
        each.kill()
        assert "Exception in callback" not in each.log and "call of the store failed" not in each.log, (
            each.log
        )


def test_any_gateway_serves_any_request_and_the_stream_stays_where_it_is(pair):
    a, b = both = [HttpStream(each, "s") for each in pair]
    assert b.post(1).error == (404, "unknown_stream")
    sent = [both[seq % 2].send(1, _seq=seq, _start=int(seq == 0)) for seq in reversed(range(4))]
    assert [each.answer().total for each in sent] == [4, 3, 2, 1]
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda n: both[n % 2].post(1).total, range(40))) == list(range(5, 45))
    assert a.post(1, _seq=43).body == b.post(1, _seq=43).body
    assert b.post(7, _start=1).error == (409, "stream_busy")
    assert [kind for kind, _ in b.events({"emit": [1, 2]})] == ["partial", "partial", "result"]
    assert [metric(each, "claimed_sessions_total") for each in pair] == [0, 0]
    assert b.delete().total == 44
    assert a.post(1).error == b.post(1).error == (404, "unknown_stream")


def test_requests_without_numbers_outlast_their_gateway(pair):
    a, b = (HttpStream(each, "s") for each in pair)
    assert (a.post(1, _start=1).total, b.post(1).total) == (1, 2)
    with frozen(a.server):
        assert b.post(1).total == 3
    assert eventually(lambda: (answer := a.post(1, _seq=3)).status != 503 and answer).total == 4
    b.server.kill()
    assert a.post(1).total == 5


def test_retries_through_the_loss_of_gateways_apply_each_frame_once(pair):
    def stop():
        assert pair[1].stop() == 0
        pair[1].start()

    send_through_faults(pair, [lambda: restart(pair[0]), stop])
