import contextlib
import resource
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

import streamproc
from streamproc._engine.stores.sqlite.folder import FILE_NAME
from tests.engine.stores.conftest import stored
from tests.engine.tools import SCRIPTED, SCRIPTED_FILE, Raw, deliver, open_all
from tests.servers import cli, eventually


def leave_a_session(server):
    """Total 5 after two frames. Returns its token."""
    raw = Raw(server.url, "kept")
    token = raw.ask("open")["token"]
    raw.ask("frame", seq=0, data=2)
    assert raw.ask("frame", seq=1, data={"add": 3, "checkpoint": True})["durable"] == 2
    server.kill()
    return token


def test_sessions_carry_on_through_kill_9_with_their_failed_frames_left_out(serve, state, stack):
    server = serve(SCRIPTED, *state.flags, "--set", "scripted.snapshot_frames=50")
    sessions = open_all(stack, stack.enter_context(streamproc.connect(server.url)), 4)
    frames = [{"add": 1000, "fail": "refuse"} if seq % 7 == 3 else 1 for seq in range(420)]
    runs = [session.outcomes(frames) for session in sessions]
    outcomes = [[] for _ in runs]
    for _ in range(2):
        for run, seen in zip(runs, outcomes, strict=True):
            seen += [next(run) for _ in range(130)]
        server.kill()
        server.start()
    for run, seen in zip(runs, outcomes, strict=True):
        seen += run
        assert [outcome.seq for outcome in seen] == list(range(420))
        assert [outcome.result["total"] for outcome in seen if outcome.result] == list(range(1, 361))
    stack.close()
    assert server.stop() == 0
    assert state.stored() == []


def test_a_replay_after_a_restart_sees_the_same_load(serve, state, gate, new_gate):
    server = serve(SCRIPTED, *state.flags)
    with streamproc.connect(server.url) as client, client.session("scripted", mode="live") as session:
        session.submit({"gate": gate.path})
        gate.wait_until_reached()
        for number in range(9):
            session.submit(0, keep=number % 3 == 0)
        last = deliver(session, {}, new_gate(), keep=True)
        gate.open()
        before = last.result()["loads"]
        server.kill()
        server.start()
        assert session.submit(0).result()["loads"][:-1] == before[-9:]
    assert any(load["skipped"] for load in before)
    assert any(load["backlog"] for load in before)


def test_sigterm_saves_so_that_a_client_that_kept_no_frames_can_resume(serve, state):
    server = serve(SCRIPTED, *state.flags)
    raw = Raw(server.url, "plain")
    token = raw.ask("open")["token"]
    results = [raw.ask("frame", seq=seq, data=1) for seq in range(3)]
    assert server.stop() == 0
    assert raw.receive()["code"] == "shutting_down"
    server.start()
    raw = Raw(server.url, "plain")
    assert raw.ask("open", token=token, ack=2)["next_seq"] == 3
    assert raw.receive()["data"] == results[2]["data"]
    assert raw.ask("frame", seq=3, data=1)["data"]["total"] == 4


def test_a_large_snapshot_survives(serve, state):
    server = serve(f"large={SCRIPTED_FILE}:Large", *state.flags)
    with (
        streamproc.connect(server.url) as client,
        client.session("large", options={"megabytes": 5}) as session,
    ):
        session.submit({"write": 9, "checkpoint": True}).result()
        server.kill()
        server.start()
        assert session.submit({}).result() == [5 * 2**20, b"\x09"]


def refusal(folder):
    attempt = cli("serve", SCRIPTED, "--port", 0, "--state-dir", folder)
    assert attempt.returncode == 1
    (line,) = attempt.stderr.splitlines()
    return line


def test_a_second_server_on_the_folder_is_refused(serve, folder):
    server = serve(SCRIPTED, "--state-dir", folder)
    assert "another server is using" in refusal(folder)
    assert server.get("/healthz")[0] == 200


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"not a database" * 999, "is damaged"),
        (lambda data: data[:4096] + b"\xff" * (len(data) - 4096), "is damaged"),
        (lambda data: data[:60] + (99).to_bytes(4) + data[64:], "has format 99"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(folder, damage, message):
    stored(folder)
    file = folder / FILE_NAME
    file.write_bytes(damaged := damage(file.read_bytes()))
    assert message in refusal(folder)
    assert file.read_bytes() == damaged


def test_a_damaged_snapshot_is_never_restored(serve, folder):
    server = serve(SCRIPTED, "--state-dir", folder)
    token = leave_a_session(server)
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as database, database:
        database.execute("UPDATE sessions SET snapshot = substr(snapshot, 2)")
    server.start()
    assert Raw(server.url, "kept").ask("open", token=token, ack=2)["code"] == "session_lost"
    eventually(lambda: "is damaged" in server.log)


def test_a_snapshot_that_new_code_cannot_read_is_kept_for_code_that_can(serve, state, tmp_path):
    file = Path(shutil.copy(SCRIPTED_FILE, tmp_path))
    server, code = serve(f"scripted={file}:Scripted", *state.flags), file.read_text()
    token = leave_a_session(server)
    file.write_text(code.replace("state = super().restore(snapshot)", "state = {}['version']"))
    server.start()
    raw = Raw(server.url, "kept")
    raw.ask("open", token=token, ack=2)
    assert raw.receive()["message"] == "the handler cannot read the snapshot: KeyError: 'version'"
    raw.socket.close()
    server.stop()
    file.write_text(code)
    server.start()
    raw = Raw(server.url, "kept")
    raw.ask("open", token=token, ack=2)
    assert raw.ask("frame", seq=2, data=1)["data"]["total"] == 6


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_is_named_and_sessions_go_on_once_there_is_room(serve, folder):
    server = serve(SCRIPTED, "--state-dir", folder)
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        room = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, room[1]))
        assert session.submit(1).result()["total"] == 1
        held = session.submit({"add": 1, "checkpoint": True})
        with pytest.raises(streamproc.Unavailable, match="cannot write to its state folder"):
            client.session("scripted")
        assert not held.done()
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, room)
        assert held.result()["total"] == 2
    assert "what it holds is intact" in server.log


def test_a_folder_of_format_1_still_opens(serve, folder):
    """The sample was written by the first release, and is never written again."""
    folder.mkdir()
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.executescript(Path(__file__).with_name("state-format-1.sql").read_text())
    raw = Raw(serve(f"tally={SCRIPTED_FILE}:Tally", "--state-dir", folder).url, "kept", handler="tally")
    assert raw.ask("open", token="sample-token", ack=1)["next_seq"] == 2
    assert raw.receive()["data"] == 5
    assert raw.ask("frame", seq=2, data=1)["data"] == 6
