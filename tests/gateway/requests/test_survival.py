"""A client that keeps nothing loses nothing that it was told: through sleep, kills and other gateways."""

import contextlib
import json
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest

import streamproc
from tests.cluster.gateways import frozen, gateway, metric
from tests.engine.tools import SCRIPTED, SCRIPTED_FILE, Gate
from tests.gateway.clients import dial, replies, reply
from tests.gateway.requests.clients import HttpStream, Sent, unless_stalled
from tests.servers import PATIENCE, eventually

pytestmark = pytest.mark.slow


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
    settings = ["scripted.max_streams=2", "scripted.sleep_seconds=0.05", "brief.keep_seconds=0.2"]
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
    eventually(lambda: stream.post(2, _start=1).status == 200)  # its refusals keep nothing alive
    eventually(lambda: stream.listed() is None)
    assert stream.post(1).error == (404, "unknown_stream")


def test_a_server_that_is_stopping_ends_a_sequence_after_its_last_frame(serve, tmp_path, gate):
    server = serve(SCRIPTED, "--state-dir", tmp_path / "state")
    (stream := HttpStream(server, "s")).post(1, _start=1)
    end = {"ts_request_sequence_id": "s", "ts_request_sequence_end": "1", "Content-Type": "application/json"}
    frame = json.dumps({"emit": ["a"], "thread_gate": gate.path, "echo": "b"})
    sent = Sent(server, "PUT", "/predictions/scripted", frame, end)
    assert answer_while_stopping(server, sent, gate) == b"ab"
    server.start()
    assert stream.post(1).error == (404, "unknown_stream")


def answer_while_stopping(server, sent, gate):
    """The body of the answer to a frame that emits a partial and then waits at the gate."""
    stops = server.log.count("stopping:")
    with sent.connection.getresponse() as response:
        assert response.status == 200
        server.process.terminate()
        eventually(lambda: server.log.count("stopping:") > stops)
        gate.open()
        body = response.read()
    assert server.process.wait(PATIENCE) == 0
    return body


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_with_a_temporary_store_a_stream_that_cannot_sleep_goes_on(serve):
    server = serve(f"large={SCRIPTED_FILE}:Large", "--set=large.sleep_seconds=0.05")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, 1))
    assert (stream := HttpStream(server, "s", "large")).post({}, _start=1, megabytes=16).status == 200
    eventually(lambda: "cannot be saved" in server.log)
    assert stream.post({}).status == 200


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_frame_that_cannot_be_committed_has_no_answer_until_it_is(serve, tmp_path, gate):
    server = serve(SCRIPTED, "--state-dir", tmp_path / "state")
    stream, frame = HttpStream(server, "s"), {"gate": gate.path, "fail": "raise"}
    sent = stream.send(frame, _start=1, _seq=0)
    gate.wait_until_reached()
    room = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, room[1]))
    gate.open()
    assert sent.answer().error == (503, "unavailable")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, room)
    answer = eventually(lambda: (answer := stream.post(frame, _start=1, _seq=0)).status != 503 and answer)
    assert (answer.error, stream.post(1).error) == ((500, "handler_error"), (404, "unknown_stream"))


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
            assert (reply(socket)["next_seq"], reply(socket)["seq"], reply(socket)["seq"]) == (2, 0, 1)
            assert replies(stale)[0]["code"] == "superseded"
            socket.send("close")
            assert replies(socket) == [{"type": "closed", "data": {"total": 13}}]
    with dial(server, f"{path}?_token=old") as socket:
        assert replies(socket)[0]["code"] == "session_lost"


@pytest.fixture(scope="module")
def pair(postgres):
    with ThreadPoolExecutor() as pool:
        gateways = list(pool.map(gateway, [postgres.new_schema()] * 2))
    yield gateways
    for each in gateways:
        each.kill()
        assert "Exception in callback" not in each.log and "call of the store failed" not in each.log, (
            each.log
        )


def revive(pair):
    for each in pair:
        if each.process.poll() is not None:
            each.start()


def test_any_gateway_serves_any_request_and_the_stream_stays_where_it_is(pair):
    def through_both(id):
        revive(pair)
        a, b = both = [HttpStream(each, id) for each in pair]
        claimed = [metric(each, "claimed_sessions_total") for each in pair]
        assert b.post(1).error == (404, "unknown_stream")
        sent = [both[seq % 2].send(1, _seq=seq, _start=int(seq == 0)) for seq in reversed(range(4))]
        assert [each.answer().total for each in sent] == [4, 3, 2, 1]
        with ThreadPoolExecutor(4) as pool:
            assert sorted(pool.map(lambda n: both[n % 2].post(1).total, range(20))) == list(range(5, 25))
        assert a.post(1, _seq=23).body == b.post(1, _seq=23).body
        assert b.post(7, _start=1).error == (409, "stream_busy")
        assert [kind for kind, _ in b.events({"emit": [1, 2]})] == ["partial", "partial", "result"]
        assert [metric(each, "claimed_sessions_total") for each in pair] == claimed
        assert b.delete().total == 24
        assert a.post(1).error == b.post(1).error == (404, "unknown_stream")

    unless_stalled(through_both)


def begin_on_the_first(pair, id):
    revive(pair)
    a, b = (HttpStream(each, id) for each in pair)
    assert (a.post(1, _start=1).total, b.post(1).total) == (1, 2)
    return a, b


def test_requests_without_numbers_outlast_their_gateway(pair):
    def freeze_and_kill(id):
        a, b = begin_on_the_first(pair, id)
        with frozen(a.server):
            assert b.post(1).total == 3
        assert eventually(lambda: (answer := a.post(1, _seq=3)).status != 503 and answer).total == 4
        b.server.kill()
        assert a.post(1).total == 5

    unless_stalled(freeze_and_kill)


def test_a_gateway_that_is_stopping_waits_for_the_requests_that_it_has_forwarded(pair, tmp_path):
    def stop(id):
        _, b = begin_on_the_first(pair, id)
        gate = Gate(tmp_path / id)
        sent = b.send({"emit": [1], "thread_gate": gate.path}, {"Accept": "text/event-stream"})
        try:
            assert b"event: result" in answer_while_stopping(b.server, sent, gate)
        finally:
            gate.open()

    unless_stalled(stop)


def test_retries_through_the_loss_of_gateways_apply_each_frame_once(pair):
    def stop():
        assert pair[1].stop() == 0
        pair[1].start()

    revive(pair)
    send_through_faults(pair, [lambda: restart(pair[0]), stop])
