import base64
import http.client
import socket
from contextlib import closing

import msgpack
import pytest
from websockets.exceptions import InvalidStatus

import streamproc
from streamproc._gateway.access import Access, _space
from tests.gateway.clients import bearer, dial, replies, reply, status
from tests.gateway.handlers import ECHO, SPEECH
from tests.servers import cli, eventually

A, B, ADMIN = "secret-a", "secret-b???>", "secret-admin"
SCALE = "/v1/handlers/echo/scale?workers=1"


@pytest.mark.parametrize("key", [None, "secret-", "secret-aa", "SECRET-A", f"{A},{B}"])
def test_a_wrong_key_opens_nothing(keyed, key):
    with streamproc.connect(keyed.url, api_key=key) as client:
        with pytest.raises(streamproc.Unauthorized, match="API key"):
            client.call("echo", 1)
        with pytest.raises(streamproc.Unauthorized, match="API key"):
            client.status()
    with dial(keyed, "/v1/plain/echo/a", key) as plain:
        assert [each["code"] for each in replies(plain)] == ["unauthorized"]


def test_only_health_and_the_console_are_open(keyed):
    for path in ["/healthz", "/", "/console/streamproc.js"]:
        assert keyed.get(path)[0] == 200
    for path in ["/metrics", "/v1/status", "/nothing", "/console/__init__.py", f"/metrics?key={A}"]:
        assert keyed.get(path)[0] == 401
    assert keyed.get("/metrics", headers=bearer(A))[0] == 200


def test_a_browser_presents_its_key_as_a_subprotocol(keyed):
    def first_message(encoded):
        offered = ["streamproc", f"streamproc.key.{encoded}"]
        with dial(keyed, "/v1/streams/echo/page", subprotocols=offered) as page:
            assert page.subprotocol == "streamproc"
            if encoded == right:
                page.send(msgpack.packb({"type": "open"}))
            message = msgpack.unpackb(page.recv())
            if encoded == right:
                page.send(msgpack.packb({"type": "abort"}))
            return message

    right = base64.urlsafe_b64encode(B.encode()).decode().rstrip("=")
    assert first_message(right)["type"] == "opened"
    for wrong in ["c2VjcmV0", "x", ""]:
        assert first_message(wrong)["code"] == "unauthorized"


def test_each_key_has_its_own_stream_ids(keyed):
    with dial(keyed, "/v1/plain/echo/gate?gain=2", A) as a, dial(keyed, "/v1/plain/echo/gate?gain=3", B) as b:
        token = reply(a)["token"]
        assert reply(b)["type"] == "opened"
        with dial(keyed, "/v1/streams/echo/gate", ADMIN) as other:
            other.send(msgpack.packb({"type": "open", "token": token}))
            assert msgpack.unpackb(other.recv())["code"] == "session_lost"
        for each, gain in [(a, 2), (b, 3)]:
            each.send('"options"')
            assert reply(each)["data"]["gain"] == gain
        listed = [status(keyed, key)["workers"][0]["stream_ids"].count("gate") for key in (A, B, ADMIN)]
        assert listed == [1, 1, 2]


def test_each_key_has_its_own_limit(keyed):
    eventually(lambda: not any(each["streams"] for each in status(keyed, A)["workers"]))
    with streamproc.connect(keyed.url, api_key=A) as client, client.session("echo"), client.session("echo"):
        with dial(keyed, "/v1/plain/echo/third", A) as third:
            (refusal,) = replies(third)
        assert refusal["code"] == "overloaded" and "limit of 2 streams" in refusal["message"]
        with streamproc.connect(keyed.url, api_key=B) as other:
            assert other.call("echo", 1) == 1


def test_drain_and_scale_need_an_admin_key(keyed):
    for path in ["/v1/workers/echo-0/drain", SCALE]:
        assert keyed.get(path, "POST")[0] == 401
        assert keyed.get(path, "POST", bearer(A))[0] == 403
        assert keyed.get(path, "GET", bearer(ADMIN))[0] == 404
    assert status(keyed, A)["workers"][0]["restarts"] == 0
    drained = cli("drain", "echo-0", "--server", keyed.url, "--api-key", ADMIN)
    assert "echo-0 has restarted" in drained.stdout


def test_keys_reach_neither_the_log_nor_a_worker(keyed):
    with streamproc.connect(keyed.url, api_key=A) as client:
        assert "secret-" not in str(client.call("echo", "environment"))
    keyed.get(f"/v1/status?key={A}", headers=bearer("secret-wrong"))
    with dial(keyed, "/v1/plain/echo/last-of-all", A):
        eventually(lambda: "last-of-all" in keyed.log)
    assert "the API key is not one of this server's" in keyed.log
    assert "secret-" not in keyed.log


def test_a_space_never_changes():
    assert _space("secret-a") == "d2e6f0b08da7ea45cbbe2477f3421989"


def test_a_keys_sessions_survive_a_restart_with_other_keys_and_no_key_is_stored(serve, tmp_path):
    server = serve(ECHO, "--state-dir", tmp_path, env={"STREAMPROC_API_KEYS": A})
    client = streamproc.connect(server.url, api_key=A)
    with client, client.session("echo", "kept", options={"gain": 5}) as session:
        server.kill()
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert b"kept" in stored and A.encode() not in stored
        server.env = {"STREAMPROC_API_KEYS": f"{B},{A}"}
        server.start()
        assert session.submit("options").result()["gain"] == 5


@pytest.mark.parametrize(
    "origin", ["https://other.example", "https://app.example:8443", "null", "http://localhost:1"]
)
def test_foreign_pages_are_refused(keyless, keyed, origin):
    for server in (keyless, keyed):
        for path in ["/v1/streams/echo/a", "/v1/plain/echo/a", "/v1/listen"]:
            with pytest.raises(InvalidStatus, match="403"):
                dial(server, path, A, origin=origin)
        code, body = server.get(SCALE, "POST", {"Origin": origin} | bearer(ADMIN))
        assert code == 403 and b"--allow-origin" in body


def test_own_and_allowed_pages_may_stream_but_only_own_may_scale(keyless):
    for origin, code in [(keyless.http, 202), ("https://app.example", 403)]:
        with dial(keyless, f"/v1/plain/echo/{code}", origin=origin) as page:
            assert reply(page)["type"] == "opened"
        assert keyless.get(SCALE, "POST", {"Origin": origin})[0] == code
    assert keyless.get(SCALE, "POST", {"Sec-Fetch-Site": "cross-site"})[0] == 403


def test_an_allowed_page_may_send_its_key(keyed):
    with closing(http.client.HTTPConnection("127.0.0.1", keyed.port)) as connection:
        connection.request("OPTIONS", "/v1/status", headers={"Origin": "https://app.example"})
        answer = connection.getresponse()
    assert answer.status == 200
    assert answer.headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert answer.headers["Access-Control-Allow-Headers"] == "Authorization, *"


def test_without_keys_a_foreign_host_is_refused(keyless, keyed):
    for host in ["localhost:1", "127.0.0.1", "[::1]:8765", "Models.Example:443"]:
        assert keyless.get("/v1/status", headers={"Host": host})[0] == 200
    for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example:80"]:
        headers = {"Host": host, "Origin": f"http://{host}"}
        assert keyless.get("/v1/status", headers=headers)[0] == 403
        assert keyed.get("/v1/status", headers=headers | bearer(A))[0] == 200


def test_beyond_loopback_needs_keys_or_a_flag():
    for address in ["0.0.0.0", "::", "192.0.2.1"]:
        with pytest.raises(streamproc.SetupError, match="STREAMPROC_API_KEYS, or add --allow-no-keys"):
            Access().listen_on(address, address)
        Access([A]).listen_on(address, address)
        Access(allow_no_keys=True).listen_on(address, address)
    refused = cli("serve", ECHO, "--host", "0.0.0.0", "--port", 0)
    assert refused.returncode == 1 and "--allow-no-keys" in refused.stderr


def test_a_connection_that_never_opens_is_dropped(serve):
    server = serve(ECHO, "--open-seconds", 1)
    with (
        socket.create_connection(("127.0.0.1", server.port)) as mute,
        dial(server, "/v1/streams/echo/a") as shy,
    ):
        assert msgpack.unpackb(shy.recv())["code"] == "idle"
        assert mute.recv(1) == b""


@pytest.mark.parametrize("name", ["greeting", "device", "window", "step.max_size", "self"])
def test_options_cannot_reach_settings(keyless, name):
    with (
        streamproc.connect(keyless.url) as client,
        pytest.raises(streamproc.BadOptions, match="unknown option"),
    ):
        client.call("echo", 1, options={name: "1"})


def test_bad_requests_are_explained(keyless):
    for path, code, words in [
        ("/v1/plain/echo/a", 426, b"Upgrade"),
        ("/%ff", 400, b"UTF-8"),
        ("/x", 404, b"route"),
    ]:
        answer = keyless.get(path)
        assert answer[0] == code and words in answer[1]


def test_the_connection_limit_holds_in_every_protocol(serve):
    server = serve(ECHO, SPEECH, "--max-connections", 1)
    with dial(server, "/v1/plain/echo/a"):
        for path, field in [("/v1/plain/echo/b", "code"), ("/v1/listen", "variant")]:
            with dial(server, path) as extra:
                assert reply(extra)[field] == "overloaded"
