"""Where a server keeps its sessions when nobody says."""

import socket
import stat

import pytest

import streamproc
from streamproc._engine.stores.sqlite.folder import default_folder
from tests.engine.tools import SCRIPTED, SCRIPTED_FILE
from tests.servers import cli


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def test_sessions_survive_a_stop_and_a_kill_in_a_private_folder_that_is_logged(serve, home, port):
    server, folder = serve(SCRIPTED, "--port", port), home / "streamproc" / str(port)
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        for total, end in (1, server.stop), (2, server.kill):
            assert session.submit(1).result()["total"] == total
            end()
            server.start()
        assert session.submit(1).result()["total"] == 3
    assert f"sessions are kept in {folder}" in server.log
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    second = cli("serve", SCRIPTED, "--host=127.0.0.2", "--port", port)
    assert second.returncode == 1 and "another server is using the state folder" in second.stderr


@pytest.mark.parametrize("settings", [{"port": 0}, {"no_state": True}])
def test_a_server_that_keeps_nothing_still_lets_sessions_sleep(home, port, settings):
    with (
        streamproc.serve(
            {"s": f"{SCRIPTED_FILE}:Scripted"}, device="cpu", **{"port": port} | settings
        ) as server,
        streamproc.connect(server.url) as client,
    ):
        session = client.session("s", "kept")
        session.submit(5).result()
        session.detach()
        assert [each["state"] for each in client.streams()] == ["asleep"]
        assert client.session("s", "kept", adopt=True).submit(1).result()["total"] == 6
        assert not client.status()["store"]["durable"]
    assert list(home.iterdir()) == []


def test_a_place_that_cannot_be_written_is_named_with_what_to_do(home, port):
    (home / "streamproc").write_text("a file in the way")
    attempt = cli("serve", SCRIPTED, "--port", port)
    (line,) = attempt.stderr.splitlines()
    assert attempt.returncode == 1 and str(home) in line and "--state-dir" in line and "--no-state" in line


def test_no_state_goes_with_no_folder(tmp_path):
    with pytest.raises(streamproc.SetupError, match="--no-state"):
        streamproc.serve({"s": f"{SCRIPTED_FILE}:Scripted"}, port=0, no_state=True, state_dir=tmp_path)


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"STATE_DIRECTORY": "/var/lib/a:/var/lib/b", "XDG_STATE_HOME": "/x"}, "/var/lib/a"),
        ({"XDG_STATE_HOME": "/x"}, "/x/streamproc/80"),
        ({"XDG_STATE_HOME": "relative", "HOME": "/home/u"}, "/home/u/.local/state/streamproc/80"),
    ],
)
def test_the_default_folder_follows_the_environment(monkeypatch, variables, folder):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert str(default_folder(80)) == folder
