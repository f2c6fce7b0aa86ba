import contextlib
import http.client
import shutil
import signal
import ssl
import subprocess

import pytest

import streamproc
from streamproc._gateway.tls import Certificate
from tests.gateway.clients import bearer, dial, replies, reply
from tests.gateway.handlers import ECHO
from tests.gateway.test_http import KEY, ask, plugged_in
from tests.servers import cli, eventually

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificates")


def make_certificate(folder, name="server", protection=("-nodes",)):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 1 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *files, *protection], check=True, capture_output=True)
    return cert, key


def test_clients_that_trust_the_certificate_are_served(serve, tmp_path):
    cert, key = make_certificate(tmp_path)
    server = serve(ECHO, "--cert", cert, "--key", key, env={"STREAMPROC_API_KEYS": "k"})
    trust = ssl.create_default_context(cafile=cert)
    assert server.url.startswith("wss://")
    with streamproc.connect(server.url, api_key="k", ssl=trust) as client:
        assert client.call("echo", b"x" * 2**22) == b"x" * 2**22
    with dial(server, "/v1/plain/echo/a", ssl=trust) as stranger:
        assert replies(stranger)[0]["code"] == "unauthorized"
    assert "echo-0" in cli("status", "--server", server.url, "--ca-cert", cert, "--api-key", "k").stdout
    load = ("echo", "--data", "1", "--streams", "1", "--seconds", "0.1", "--warm-up", "0.05")
    assert cli("bench", *load, "--server", server.url, "--ca-cert", cert, "--api-key", "k").returncode == 0

    with streamproc.connect(server.url) as client, pytest.raises(streamproc.SetupError, match="--ca-cert"):
        client.call("echo", 1)
    with streamproc.connect(server.url.replace("wss", "ws")) as client:
        for attempt in (client.status, lambda: client.call("echo", 1)):
            with pytest.raises(streamproc.Unavailable, match="needs wss://"):
                attempt()


def test_sighup_renews_the_certificate_under_open_streams(serve, tmp_path):
    cert, key = make_certificate(tmp_path)
    server = serve(ECHO, "--cert", cert, "--key", key)
    old = ssl.create_default_context(cafile=cert)
    with dial(server, "/v1/plain/echo/a", ssl=old) as socket:
        shutil.copy(make_certificate(tmp_path, "other")[0], cert)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "keeping the old certificate" in server.log)
        with streamproc.connect(server.url, ssl=old) as client:
            assert client.status()["healthy"]

        shutil.copy(tmp_path / "other.key", key)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reloaded the certificate" in server.log)
        with streamproc.connect(server.url, ssl=ssl.create_default_context(cafile=cert)) as client:
            assert client.status()["healthy"]
        socket.send("1")
        assert [reply(socket)["type"] for _ in range(2)] == ["opened", "result"]


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server with a plug-in's routes, and what makes a connection to it."""
    folder = tmp_path_factory.mktemp("tls")
    cert, key = make_certificate(folder)
    server = plugged_in(folder, "--cert", cert, "--key", key, "--open-seconds", 2)
    trust = ssl.create_default_context(cafile=cert)
    yield (
        server,
        lambda: contextlib.closing(http.client.HTTPSConnection("127.0.0.1", server.port, context=trust)),
    )
    server.kill()


def test_a_client_that_leaves_right_behind_its_handshake_leaves_nothing(secure):
    server, connect = secure
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
    upgrade |= {"Sec-WebSocket-Key": "A" * 22 + "=="} | bearer(KEY)
    with connect() as leaver:
        ask(leaver, "GET", "/healthz")
        # So that the server reads the request and the goodbye at once.
        server.process.send_signal(signal.SIGSTOP)
        leaver.request("GET", "/v1/plain/echo/left", headers=upgrade)
        leaver.sock.setblocking(False)
        with contextlib.suppress(ssl.SSLWantReadError):
            leaver.sock.unwrap()
    server.process.send_signal(signal.SIGCONT)
    with connect() as observer:
        eventually(lambda: b"streamproc_connections 1.0" in ask(observer, "GET", "/metrics")[1])
        assert b"left" not in ask(observer, "GET", "/v1/streams")[1]
    assert "a route failed" not in server.log


def test_a_long_reply_reaches_a_slow_reader_whole(secure):
    _, connect = secure
    body = bytes(15 * 2**20)
    with connect() as slow, connect() as idle:
        slow.request("POST", "/whole", body, bearer(KEY))
        answer = slow.getresponse()
        ask(idle, "GET", "/v1/status")
        assert idle.sock.recv(1) == b""  # So the slow one has passed --open-seconds too.
        assert len(answer.read()) == len(body)


def test_tls_to_a_server_without_it_is_explained(keyless):
    with streamproc.connect(keyless.url.replace("ws", "wss")) as client:
        for attempt in (client.status, lambda: client.call("echo", 1)):
            with pytest.raises(streamproc.SetupError, match="does not speak TLS"):
                attempt()


def test_unusable_files_are_named(tmp_path):
    cert, key = make_certificate(tmp_path)
    for files, words in [
        ((tmp_path / "absent.pem", key), "absent.pem: No such file"),
        ((cert, tmp_path / "an-api-key"), "^cannot read the file given as --key: No such file"),
        ((cert, make_certificate(tmp_path, "other")[1]), "not the private key of --cert"),
        ((key, cert), "in PEM"),
        (make_certificate(tmp_path, "locked", ("-passout", "pass:word")), "password"),
    ]:
        with pytest.raises(streamproc.SetupError, match=words):
            Certificate(*files)
