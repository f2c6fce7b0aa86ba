"""A database that is down, frozen, full or refuses its password, and secrets that differ."""

import contextlib
import json
from pathlib import Path

import pytest

import streamproc
from tests.cluster.gateways import SECRET, begin, metric, reach, total
from tests.engine.tools import SCRIPTED, SCRIPTED_FILE, Raw
from tests.servers import eventually

FULL = """
CREATE FUNCTION is_full() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
CREATE TRIGGER is_full BEFORE INSERT OR UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION is_full()
"""


@contextlib.contextmanager
def trouble(reason, postgres, database):
    if reason in ("unreachable", "slow"):
        with postgres.stopped() if reason == "unreachable" else postgres.frozen():
            yield
        return
    import psycopg

    with psycopg.connect(database, autocommit=True) as admin:
        breaking, mending = {
            "full": (FULL.format("streamproc_sessions"), "DROP FUNCTION is_full CASCADE"),
            "login": (
                "ALTER ROLE admin PASSWORD 'other'",
                f"ALTER ROLE admin PASSWORD '{postgres.password}'",
            ),
            "read_only": (
                "ALTER ROLE admin SET default_transaction_read_only = on",
                "ALTER ROLE admin RESET ALL",
            ),
        }[reason]
        admin.execute(breaking)
        admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'streamproc'"
        )
        try:
            yield
        finally:
            admin.execute(mending)


@pytest.mark.parametrize(
    "reason",
    [
        "unreachable",
        "login",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("slow", "full", "read_only")),
    ],
)
def test_frames_go_on_commits_wait_and_all_say_why(start, postgres, database, reason):
    server = start()
    (raw, opened), (waiter, waits) = begin(server, "plain"), begin(server, "waits")
    with trouble(reason, postgres, database):
        waiter.send("frame", seq=2, data={"add": 1, "checkpoint": True})
        eventually(lambda: metric(server, f'store_trouble{{reason="{reason}"}}'))
        status, body = server.get("/healthz")
        assert status == 503 and "state database" in json.loads(body)["store_error"]
        assert total(raw, 2) == 6
        assert Raw(server.url, "new").ask("open")["code"] == "unavailable"
        # With its epoch, a client can come back though nobody can be asked.
        raw = Raw(server.url, "plain")
        assert raw.ask("open", token=opened["token"], ack=3, epoch=opened["epoch"])["next_seq"] == 3
        assert total(raw, 3) == 7
        assert waiter.receive()["code"] == "unavailable"  # it is sent to try the other gateways
    waiter, _ = reach(server, "waits", token=waits["token"], ack=2, epoch=waits["epoch"])
    assert waiter.receive()["data"]["total"] == 6
    eventually(lambda: server.get("/healthz")[0] == 200)
    assert "state database" in server.log and postgres.password not in server.log + body.decode()


@pytest.mark.slow
def test_an_outage_longer_than_every_limit_expires_nothing(start, postgres):
    a, b = (start("--detached-seconds=2") for _ in "ab")
    _, opened = begin(a, "orphan")
    with streamproc.connect(b.url, reconnect_for=3) as client, client.session("scripted") as session:
        with postgres.stopped():
            a.kill()
            held = session.submit({"add": 1, "checkpoint": True})
            with pytest.raises(TimeoutError):
                held.result(timeout=6)
        raw, resumed = reach(b, "orphan", token=opened["token"], ack=2)
        assert (held.result()["total"], resumed["uid"], total(raw, 2)) == (1, opened["uid"], 6)


@pytest.mark.slow
def test_a_gateway_that_alone_is_cut_off_sends_its_clients_to_the_others(start, postgres, database):
    postgres.sql(f"CREATE ROLE second LOGIN SUPERUSER PASSWORD '{postgres.password}'")
    a, b = start("--detached-seconds=8", url=database.replace("//admin:", "//second:")), start()
    raw, opened = begin(a, "moved", epoch=0)
    postgres.sql("ALTER ROLE second NOLOGIN")
    postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'second'")
    assert raw.receive()["code"] == "unavailable"
    raw, _ = reach(b, "moved", token=opened["token"], ack=2, epoch=opened["epoch"])
    assert total(raw, 2) == 6


@pytest.mark.slow
def test_a_session_too_large_for_the_database_fails_alone(start, postgres, database):
    server = start(handler=f"large={SCRIPTED_FILE}:Large")
    postgres.sql(FULL.format("streamproc_parts"), url=database)
    refusal = Raw(server.url, "big", handler="large").ask("open", options={"megabytes": 2})
    assert "cannot be saved" in refusal["message"]
    assert Raw(server.url, "small", handler="large").ask("open", options={"megabytes": 0})["type"] == "opened"
    assert server.get("/healthz")[0] == 200


def test_a_forged_snapshot_is_never_unpickled(start, postgres, database, tmp_path):
    import msgpack

    server, mark = start(), tmp_path / "ran"
    _, opened = begin(server, "forged")
    pickle = f"cos\nmkdir\n(V{mark}\ntR.".encode()
    forge = "UPDATE streamproc_sessions SET body = %s, owner = NULL, epoch = epoch + 1"
    postgres.sql(forge, [msgpack.packb([b"\xc0", b"\xc0", pickle])], url=database)
    refusal = reach(server, "forged", token=opened["token"], ack=2)[1]
    assert refusal["code"] == "session_lost" and "not signed" in refusal["message"]
    assert "adopted" not in reach(server, "forged", adopt=True)[1]
    assert not mark.exists() and "not signed" in server.log
    worker = server.status()["workers"][0]["pid"]
    if (environment := Path(f"/proc/{worker}/environ")).exists():
        assert b"STREAMPROC_STATE" not in environment.read_bytes()


@pytest.mark.slow
def test_a_gateway_with_another_secret_harms_nothing_and_a_secret_can_be_rotated(start):
    old, stranger = start(secret="old"), start(secret="new")
    raw, opened = begin(old, "signed")
    for fields in ({"token": opened["token"], "ack": 2}, {"adopt": True}, {}):
        assert "not signed" in Raw(stranger.url, "signed").ask("open", **fields)["message"]
    assert total(raw, 2) == 6
    eventually(lambda: "other secret" in [each["state"] for each in old.status()["gateways"]])
    old.stop()
    both = start(secret="new,old")
    reach(both, "signed", token=opened["token"], ack=3)
    both.stop()
    assert total(reach(stranger, "signed", token=opened["token"], ack=3)[0], 3) == 7


def test_a_server_that_cannot_use_its_database_says_why_and_does_not_start(postgres, monkeypatch):
    monkeypatch.delenv("STREAMPROC_STATE_SECRET", raising=False)
    wrong = postgres.url().replace(postgres.password, "hunter2")
    for arguments, message in [
        ({"state_db": wrong, "state_secret": SECRET}, "password authentication failed"),
        ({"state_db": postgres.url("nowhere"), "state_secret": SECRET}, '"nowhere" does not exist'),
        ({"state_db": wrong}, "needs STREAMPROC_STATE_SECRET"),
        ({"state_db": wrong, "state_dir": "folder"}, "not both"),
    ]:
        with pytest.raises(streamproc.SetupError, match=message) as refusal:
            streamproc.serve({"scripted": SCRIPTED.partition("=")[2]}, port=0, device="cpu", **arguments)
        assert "hunter2" not in str(refusal.value)
