"""examples/nginx.conf under real nginx, with only its ports changed."""

import os
import shutil
import signal
import socket
import subprocess
from types import SimpleNamespace

import httpx
import pytest

import streamproc
from benchmarks.processes import listens, stop, tree
from tests.gateway.clients import dial, reply
from tests.scaling.traffic import TALLY, traffic, workers
from tests.servers import ROOT, eventually
from tests.speech.api.clients import encoded, seconds
from tests.speech.api.handlers import STAND_IN

NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
pytestmark = [pytest.mark.skipif(NGINX is None, reason="nginx is not installed"), pytest.mark.slow]


@pytest.fixture
def nginx(tmp_path):
    started = []

    def start(first, second, failover=True):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        config = (ROOT / "examples/nginx.conf").read_text()
        for example, actual in {8765: port, 8771: first.port, 8772: second.port}.items():
            config = config.replace(f"127.0.0.1:{example}", f"127.0.0.1:{actual}")
        if not failover:
            config = config.replace("proxy_next_upstream error timeout;", "proxy_next_upstream off;")
        (tmp_path / "nginx.conf").write_text(config)
        started.append(subprocess.Popen([NGINX, "-p", tmp_path, "-e", "stderr", "-c", "nginx.conf"]))
        eventually(lambda: listens(port) or started[0].poll() is not None)
        assert started[0].poll() is None
        return f"ws://127.0.0.1:{port}", started[0]

    yield start
    for process in started:
        stop(process)


def held(server):
    return set(workers(server, "stream_ids")[0])


def test_streams_are_spread_and_resume_on_their_own_server(serve, nginx):
    servers = [serve(TALLY, "--device=cpu") for _ in range(2)]
    url, proxy = nginx(*servers)
    with traffic(url, 24) as running:
        before = [held(server) for server in servers]
        assert all(before) and sum(map(len, before)) == 24
        for name in (min(names) for names in before):
            with dial(SimpleNamespace(url=url), f"/v1/watch/tally/{name}") as viewer:
                assert reply(viewer)["type"] == "result"
        # This cuts every connection, and nginx starts new workers.
        for pid in tree(proxy.pid)[1:]:
            os.kill(pid, signal.SIGKILL)
        running.advance()
        assert [held(server) for server in servers] == before


def test_a_dead_servers_streams_are_told_or_start_anew_and_the_others_notice_nothing(serve, nginx):
    doomed, survivor = (serve(TALLY, "--device=cpu") for _ in range(2))
    url, _ = nginx(doomed, survivor)
    with streamproc.connect(url) as client:
        strict = {f"a/{n} é": client.session("tally", f"a/{n} é") for n in range(24)}
        cameras = {f"b{n}": client.session("tally", f"b{n}", on_lost="reopen") for n in range(24)}
        for session in [*strict.values(), *cameras.values()]:
            assert session.submit(5).result() == [1, 5]
        uids, lost = {name: session.uid for name, session in cameras.items()}, held(doomed)
        assert all(group.keys() & lost and group.keys() - lost for group in (strict, cameras))
        doomed.kill()

        for name, session in strict.items():
            if name in lost:
                with pytest.raises(streamproc.SessionLost):
                    session.submit(7).result()
            else:
                assert session.submit(7).result() == [2, 12]
        eventually(lambda: all(cameras[name].uid not in (None, uids[name]) for name in cameras.keys() & lost))
        for name, session in cameras.items():
            assert session.submit(7).result() == ([1, 7] if name in lost else [2, 12])
        assert cameras.keys() <= held(survivor)


def test_without_failover_streams_outlive_a_restart_of_their_server(serve, nginx, tmp_path):
    servers = [serve(TALLY, "--device=cpu", f"--state-dir={tmp_path / name}") for name in "ab"]
    url, _ = nginx(*servers, failover=False)
    with traffic(url, 24) as running:
        before = held(servers[0])
        servers[0].kill()
        servers[0].start()
        running.advance()
        assert before and held(servers[0]) == before


def test_speech_clients_get_through(serve, nginx):
    backend = serve(STAND_IN)
    url, _ = nginx(backend, backend)
    front = SimpleNamespace(url=url)
    # Over the megabyte that nginx allows by default.
    file = encoded(seconds("Hello.", *[""] * 40))
    with httpx.Client(base_url=url.replace("ws", "http", 1), trust_env=False) as http:
        assert http.post("/v1/audio/transcriptions", files={"file": file}).json()["text"] == "Hello."
        assert "Hello." in http.post("/v1/listen", content=file).text
        assert (http.get("/v1/models").status_code, http.get("/v1/status").status_code) == (200, 404)
    with dial(front, "/v1/realtime") as realtime, dial(front, "/v1/listen") as listen:
        listen.send(b"")
        assert (reply(realtime)["type"], reply(listen)["type"]) == ("session.created", "Metadata")
