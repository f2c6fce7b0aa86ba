"""Large states through real servers and stores: what is written, what is kept, and what comes back."""

import json
import sqlite3

import pytest
from websockets.sync.client import connect

import streamproc
from streamproc._router.snapshot_parts import KEPT_BYTES
from streamproc.testing import replay
from tests.cluster.gateways import SECRET
from tests.engine.stores.large import MIB, Pages, Relay, Talker, advance
from tests.servers import cli, eventually

PAGES, TALKER = "pages=tests.engine.stores.large:Pages", "talker=tests.engine.stores.large:Talker"


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "folder":
        return ["--state-dir", tmp_path]
    return ["--state-db", request.getfixturevalue("postgres").new_schema()]


def test_only_what_changed_is_written_and_every_recovery_has_it_all(serve, store):
    server, pages = serve(PAGES, *store, env={"STREAMPROC_STATE_SECRET": SECRET}), []
    with streamproc.connect(server.url) as client, client.session("pages", "large") as session:

        def add(count=1):
            assert session.submit(count).result() == advance(pages, count)

        add(12)
        before = server.status()["store"]["written_bytes"]
        add()
        assert MIB < server.status()["store"]["written_bytes"] - before < 1.3 * MIB
        eventually(lambda: MIB < server.status()["log_bytes"] < KEPT_BYTES + MIB)
        with pytest.raises(streamproc.HandlerError):
            session.submit(-1).result()
        add()
        server.kill_worker()
        add()
        client.roll("pages")
        add()
        server.kill()
        server.start()
        add()
        session.detach()
    with streamproc.connect(server.url) as client, client.session("pages", "large", adopt=True) as session:
        assert session.submit(0).result() == advance(pages, 0)
        eventually(lambda: 17 * MIB < server.status()["store"]["bytes"] < 17.2 * MIB)


def test_a_temporary_store_gives_the_parts_back_after_each_sleep():
    pages = []
    with streamproc.local(Pages) as client:
        for _ in range(3):
            with client.session("pages", "large", adopt=True) as session:
                assert session.submit(3).result() == advance(pages, 3)
                session.detach()


@pytest.mark.slow
def test_parts_are_collected_copied_exported_and_checked(serve, postgres, tmp_path):
    def in_folder(statement):
        with sqlite3.connect(tmp_path / "sessions.sqlite") as db:
            return db.execute(statement).fetchone()

    server, pages = serve(PAGES, "--state-dir", tmp_path), []
    with streamproc.connect(server.url) as client:
        client.call("pages", 2)
        with client.session("pages", "kept") as session:
            assert list(session.map([6, 0, 0, 0])) == [advance(pages, count) for count in (6, 0, 0, 0)]
            session.detach()
    assert server.stop() == 0
    assert 6 * MIB < in_folder("SELECT sum(length(data)) FROM parts")[0] < 6 * MIB + 1000

    secret, url = {"STREAMPROC_STATE_SECRET": SECRET}, postgres.new_schema()
    assert "copied 1 session" in cli("copy-state", tmp_path, url, env=secret).stdout
    owner, other = (serve(PAGES, "--state-db", url, env=secret) for _ in range(2))
    eventually(lambda: len(other.status()["gateways"]) == 2)
    with streamproc.connect(owner.url) as client, client.session("pages", "kept", adopt=True) as session:
        assert session.submit(0).result() == advance(pages, 0)
        assert session.submit(1).result() == (last := advance(pages, 1))
        (file := tmp_path / "file").write_bytes(other.get("/v1/export/pages/kept")[1])
    assert replay(file, Pages)[5] == last

    in_folder("UPDATE parts SET data = zeroblob(length(data)) WHERE rowid = (SELECT max(rowid) FROM parts)")
    server.start()
    with streamproc.connect(server.url) as client, pytest.raises(streamproc.SessionLost, match="damaged"):
        client.session("pages", "kept", adopt=True).submit(0).result()


def test_a_stopped_frame_is_kept_through_a_crash_and_a_cancelled_one_is_not(serve):
    server = serve(TALKER)
    with streamproc.connect(server.url) as client, client.session("talker") as session:
        talking, queued = session.submit("talk"), session.submit("talk")
        next(talking.partials())
        queued.stop()
        talking.stop()
        assert queued.result() == talking.result() > 0
        server.kill_worker()
        next((cancelled := session.submit("talk")).partials())
        cancelled.cancel()
        with pytest.raises(streamproc.Cancelled):
            cancelled.result()
        talking.stop()
        assert session.submit("count").result() == talking.result()
    with connect(f"{server.url}/v1/plain/talker/plain", proxy=None) as socket:
        messages = map(json.loads, socket)
        for seq, word in enumerate(["stop", "stop 1"]):
            socket.send('"talk"')
            said = next(each for each in messages if each["type"] == "partial")["data"]
            socket.send(word)
            result = next(each for each in messages if each["type"] != "partial")
            assert (result["type"], result["seq"]) == ("result", seq) and result["data"] > said


def test_a_stop_reaches_a_later_stage_of_a_chain():
    with streamproc.local(streamproc.chain(relay=Relay, talker=Talker)) as client:
        future = client.session("relay").submit("talk")
        next(future.partials())
        future.stop()
        assert future.result() > 0
