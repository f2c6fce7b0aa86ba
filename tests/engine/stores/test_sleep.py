"""Sessions that outlive their connections: detached, adopted, asleep and expired."""

import contextlib
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

import streamproc
from tests.engine.tools import SCRIPTED, SCRIPTED_FILE, Raw
from tests.servers import PATIENCE, eventually


@pytest.fixture
def start(serve, state, stack):
    def start(*flags):
        server = serve(SCRIPTED, *flags, *state.flags)
        client = streamproc.connect(server.url)
        stack.callback(client.__exit__, Exception)
        return server, client

    return start


def leave(client, id, *frames, **options):
    session = client.session("scripted", id, options=options)
    list(session.map(frames))
    session.detach()


def states(client):
    return {each["id"]: each["state"] for each in client.streams()}


def test_what_detach_has_returned_from_survives_a_kill(start):
    server, client = start()
    leave(client, "sum", *[1] * 200)
    server.kill()
    server.start()
    session = client.session("scripted", "sum", adopt=True)
    future = session.submit(0)
    assert (session.adopted, session.missing_from, future.seq, future.result()["total"]) == (
        True,
        None,
        200,
        200,
    )


def test_an_adopter_is_told_what_may_be_missing_and_gets_unused_numbers(start, caplog):
    server, client = start()
    raw = Raw(server.url, "sum")
    raw.ask("open")
    for seq in range(5):
        raw.ask("frame", seq=seq, data={"add": 1, "checkpoint": seq == 2})
    server.kill()
    server.start()
    session = client.session("scripted", "sum", adopt=True)
    future = session.submit(0)
    assert (session.missing_from, future.result()["total"]) == (3, 3) and future.seq > 5
    assert "may lack answered frames from 3 on" in caplog.text
    session.detach()
    assert client.session("scripted", "sum", adopt=True).missing_from is None


def test_the_state_of_a_client_that_dies_is_saved_without_its_asking(start):
    server, client = start()
    raw = Raw(server.url, "sum")
    raw.ask("open")
    raw.ask("frame", seq=0, data=7)
    raw.cut()
    eventually(lambda: states(client) == {"sum": "asleep"})
    server.kill()
    server.start()
    session = client.session("scripted", "sum", adopt=True)
    assert (session.missing_from, session.submit(0).result()["total"]) == (None, 7)


def test_a_detach_that_is_not_saved_in_time_says_so(start):
    server, client = start()
    session = client.session("scripted")
    session.submit(1).result()
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError, match="has not saved"):
        session.detach(timeout=0.1)


def test_an_exception_detaches_a_session_that_was_opened_to_be_adopted_and_aborts_any_other(start):
    server, client = start()
    for id, adopt in ("kept", True), ("gone", False):
        with pytest.raises(KeyError), client.session("scripted", id, adopt=adopt) as session:
            session.submit(4).result()
            raise KeyError
    eventually(lambda: states(client) == {"kept": "asleep"})
    server.kill()
    server.start()
    assert client.session("scripted", "kept", adopt=True).submit(0).result()["total"] == 4


def test_idleness_frees_the_worker_then_the_connection_and_never_the_state(start):
    server, client = start("--set=scripted.sleep_seconds=0.05", "--idle-seconds=1")
    session = client.session("scripted", "quiet", options={"tag": "quiet"})
    session.submit(5).result()
    eventually(lambda: states(client) == {"quiet": "asleep"})
    assert client.call("scripted", {"count": "quiet"})["held"] == 0
    assert session.submit(1).result()["total"] == 6
    eventually(lambda: not client.streams()[0]["attached"])
    eventually(lambda: server.status()["handlers"]["scripted"]["asleep"] == 1)
    assert b'streamproc_asleep_streams{handler="scripted"} 1.0' in server.get("/metrics")[1]
    assert (session.submit(1).result()["total"], session.close()) == (7, {"total": 7})


def test_a_plain_websocket_sleeps_and_wakes_unaware(start):
    server, client = start("--set=scripted.sleep_seconds=0.05")
    with connect(f"{server.url}/v1/plain/scripted/plain", proxy=None) as socket:
        socket.recv(PATIENCE)
        for total in 2, 4:
            eventually(lambda: states(client) == {"plain": "asleep"})
            socket.send("2")
            assert json.loads(socket.recv(PATIENCE))["data"]["total"] == total
    eventually(lambda: not states(client))


def test_a_full_worker_gives_an_idle_streams_place_away_and_not_a_busy_ones(start, gate):
    _, client = start("--set=scripted.max_streams=2")
    sessions = []
    for number in range(6):
        sessions.append(eventually(lambda number=number: opened(client, number)))
        sessions[-1].submit(1).result()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda session: list(session.map([1] * 20))[-1], sessions))
    assert [each["total"] for each in results] == [21 + number for number in range(6)]
    assert max(each["held"] for each in results) <= 2
    busy = [session.submit({"thread_gate": gate.path}) for session in sessions[:2]]
    eventually(lambda: [states(client)[each.id] for each in sessions[:2]] == ["placed"] * 2)
    eventually(lambda: sum(bool(each["lag"]) for each in client.streams()) == 2)
    assert opened(client, 9) is None
    gate.open()
    assert [each.result()["total"] for each in busy] == [21, 22]


def opened(client, start):
    try:
        return client.session("scripted", options={"start": start})
    except streamproc.Overloaded:
        return None


def test_sleeping_streams_are_listed_in_pages_and_can_be_watched(start):
    server, client = start()
    for id in "a", "Straße", "d\0'%":
        leave(client, id, 1)
    awake = client.session("scripted", "b")
    pages = [json.loads(server.get("/v1/streams?limit=3")[1])]
    pages.append(json.loads(server.get(f"/v1/streams?limit=3&after={pages[0]['next']}")[1]))
    assert [[each["id"] for each in page["streams"]] for page in pages] == [["Straße", "a", "b"], ["d\0'%"]]
    assert [page["total"] for page in pages] == [4, 4]
    assert [each["id"] for each in client.streams(search="STRASSE")] == ["Straße"]
    assert pages[0]["streams"][1].keys() | {"gateway"} == pages[0]["streams"][2].keys() | {"gateway"}
    awake.close()
    with client.watch("scripted", "a") as watch:
        session = client.session("scripted", "a", adopt=True)
        with ThreadPoolExecutor(1) as pool:
            seen = pool.submit(next, watch)
            eventually(lambda: session.submit(0).result() and seen.done())
        assert seen.result().result["total"] == 1


def test_a_handlers_keep_seconds_ends_its_sleeping_sessions(start):
    _, client = start(f"brief={SCRIPTED_FILE}:Scripted", "--set=brief.keep_seconds=0.2")
    leave(client, "kept", 1)
    client.session("brief", "brief").detach()
    eventually(lambda: states(client) == {"kept": "asleep"})
    assert not client.session("brief", "brief", adopt=True).adopted


def test_a_full_store_refuses_new_sessions_and_serves_those_that_it_has(start):
    server, client = start("--max-state-bytes=100000")
    leave(client, "large", 1, tag="x" * 100_000)
    eventually(lambda: server.status()["store"]["bytes"] > 100_000)
    for id in "new", "large":
        with pytest.raises(streamproc.Overloaded, match="--max-state-bytes"):
            client.session("scripted", id)
    assert client.session("scripted", "large", adopt=True).close() == {"total": 1}
    eventually(lambda: opened(client, 0))


def test_a_handler_that_is_no_longer_served_does_not_fill_the_store(start, serve, state):
    server, client = start()
    leave(client, "large", 1, tag="x" * 100_000)
    server.stop()
    renamed = serve(f"renamed={SCRIPTED_FILE}:Scripted", "--max-state-bytes=100000", *state.flags)
    eventually(lambda: renamed.status()["store"]["bytes"] > 100_000)
    with streamproc.connect(renamed.url) as client:
        assert client.call("renamed", 1)["total"] == 1


def test_a_shutdown_that_cannot_save_fails(start, gate):
    server, _ = start("--shutdown-seconds=0.2", "--drain-seconds=0.1")
    raw = Raw(server.url, "stuck")
    raw.ask("open")
    raw.ask("frame", seq=0, data=1)
    raw.send("frame", seq=1, data={"thread_gate": gate.path})
    gate.wait_until_reached()
    server.process.terminate()
    assert raw.receive()["code"] == "shutting_down"
    gate.open()
    assert server.process.wait(PATIENCE) == 1
    eventually(lambda: "without saving the latest frames of 1 session:" in server.log)


def test_a_stream_that_wakes_takes_turns_with_one_that_is_never_idle():
    class Slow(streamproc.Handler):
        max_streams = 1

        def open(self):
            return 0

        async def process(self, stream, frame):
            if not woken.is_set():
                time.sleep(frame)
            stream.state += 1
            return stream.state

    def open_second():
        with contextlib.suppress(streamproc.Overloaded):
            return client.session("slow", "second")

    woken = threading.Event()
    with streamproc.local(Slow) as client:
        first = client.session("slow", "first")
        first.submit(0).result()
        second = eventually(open_second)
        with ThreadPoolExecutor(1) as pool:
            counts = pool.submit(list, second.map(0.005 for _ in iter(woken.is_set, True)))
            try:
                eventually(lambda: client.streams(search="second")[0]["results"] > 8)
                assert first.submit(0).result(PATIENCE) == 2
                client.roll("slow")
            finally:
                woken.set()
        assert counts.result() == list(range(1, len(counts.result()) + 1))


def test_a_state_that_cannot_be_saved_stays_awake_for_its_client(caplog):
    class Locks(streamproc.Handler):
        sleep_seconds = 0.05

        async def process(self, stream, frame):
            had, stream.state = stream.state is not None, threading.Lock()
            return had

    with streamproc.local(Locks) as client:
        session = client.session("locks")
        assert not session.submit(0).result()
        eventually(lambda: "cannot be saved" in caplog.text)
        assert session.submit(0).result()
        with pytest.raises(streamproc.SessionLost, match="cannot be saved"):
            session.detach()
