"""HTTP on the server's port, through the routes of a plug-in."""

import hashlib
import http.client
import json
import os
import socket
from contextlib import closing

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.gateway.clients import bearer, dial, reply, status
from tests.gateway.handlers import ECHO
from tests.servers import ROOT, Server, eventually

KEY = "secret-a"
MAX_BODY, MAX_MESSAGE = 2**23, 2**20


def plugged_in(folder, *flags):
    (info := folder / "stranger-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stranger\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[streamproc.protocols]\nstranger = tests.gateway.plug_in:ROUTES\nbroken = no_such_module:ROUTES\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]), "STREAMPROC_API_KEYS": f"{KEY},secret-b"}
    return Server(ECHO, *flags, env=env)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = "--max-body-bytes", MAX_BODY, "--max-message-bytes", MAX_MESSAGE
    server = plugged_in(tmp_path_factory.mktemp("plug-in"), *limits)
    yield server
    server.kill()
    assert "Exception in callback" not in server.log and "never retrieved" not in server.log, server.log


@pytest.fixture
def connection(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        yield connection


def ask(connection, method, path, body=None, key=KEY):
    connection.request(method, path, body, bearer(key))
    answer = connection.getresponse()
    return answer.status, answer.read()


def begin_upload(connection, path, **headers):
    connection.putrequest("POST", path)
    for name, value in (bearer(KEY) | (headers or {"Transfer_Encoding": "chunked"})).items():
        connection.putheader(name.replace("_", "-"), value)
    connection.endheaders()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def test_one_connection_serves_many_requests_with_bodies(connection):
    body = os.urandom(MAX_BODY)
    expected = 200, hashlib.sha256(body).hexdigest().encode()
    assert ask(connection, "POST", "/digest", body) == expected
    first = connection.sock
    assert ask(connection, "POST", "/digest", iter([body[:5], body[5:]])) == expected
    assert ask(connection, "HEAD", "/v1/status") == (200, b"")
    assert ask(connection, "GET", "/nowhere")[0] == 404
    assert ask(connection, "POST", "/whole", b"abc") == (200, b"abc")
    assert connection.sock is first


def test_a_reply_streams_while_its_upload_does_and_the_stream_is_the_keys(server, connection):
    begin_upload(connection, "/lines")
    answer = connection.getresponse()
    for word in [b"one\n", b"two\n"]:
        connection.sock.sendall(chunk(word))
        assert answer.readline() == word
    assert status(server, KEY)["workers"][0]["stream_ids"] == ["lines"]
    assert status(server, "secret-b")["workers"][0]["stream_ids"] == []
    answer.close()
    connection.close()
    eventually(lambda: not status(server, KEY)["handlers"]["echo"]["streams"], "the stream's end")


def test_a_route_is_cancelled_when_its_client_leaves(server, connection):
    connection.request("GET", "/wait", headers=bearer(KEY))
    with connection.getresponse() as answer:
        assert answer.readline() == b"waiting\n"
    connection.close()
    eventually(lambda: server.get("/cancelled", headers=bearer(KEY))[1] == b"1")


def test_a_length_over_the_limit_is_refused_before_the_body_is_sent(connection):
    begin_upload(connection, "/digest", Content_Length=MAX_BODY + 1)
    answer = connection.getresponse()
    assert answer.status == 413 and b"--max-body-bytes" in answer.read()


@pytest.mark.parametrize(
    ("path", "limit", "flag"),
    [("/digest", MAX_BODY, b"--max-body-bytes"), ("/whole", MAX_MESSAGE, b"--max-message-bytes")],
)
def test_a_body_of_no_stated_length_is_refused_at_the_limit(connection, path, limit, flag):
    code, body = ask(connection, "POST", path, iter([bytes(limit), b"x"]))
    assert code == 413 and flag in body


def test_time_limits_end_a_stalled_body_and_an_idle_connection(tmp_path):
    server = plugged_in(tmp_path, "--body-seconds", 1, "--open-seconds", 2)
    try:
        with (
            socket.create_connection(("127.0.0.1", server.port)) as idle,
            closing(http.client.HTTPConnection("127.0.0.1", server.port)) as stalled,
        ):
            idle.sendall(b"GET /healthz HTTP/1.1\r\n")
            begin_upload(stalled, "/digest")
            answer = stalled.getresponse()
            assert answer.status == 408 and b"--body-seconds" in answer.read()
            assert idle.recv(1) == b""
    finally:
        server.kill()


def test_a_plug_in_gets_the_key_check_in_its_own_shape(server, connection):
    code, body = ask(connection, "POST", "/lines", b"", key="wrong")
    assert code == 401 and "API key" in json.loads(body)["teapot"]
    assert server.get("/twice")[0] == server.get("/absent")[0] == 401
    code, body = ask(connection, "GET", "/absent")
    assert code == 404 and b"needs a handler named 'absent'" in body


def test_a_faulty_plug_in_harms_only_itself(server, connection):
    code, body = ask(connection, "GET", "/fail")
    assert code == 500 and b"a bug" not in body
    eventually(lambda: "a bug in the route" in server.log)
    assert "the protocol 'broken' is left out" in server.log
    assert server.get("/healthz")[0] == 200


def test_a_request_that_is_not_http_is_neither_quoted_nor_logged(server):
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\nAuthorization Bearer secret-a\r\n\r\n")
        answer = raw.makefile("rb").read()
    assert b" 400 " in answer and b"secret" not in answer and "secret" not in server.log


def test_a_conversation_may_call_back_and_open_one_stream_after_another(server):
    with dial(server, "/twice", KEY) as talk:
        for number in (7, 8):
            talk.send(str(number))
            assert [reply(talk) for _ in range(3)] == [{"result": number}] * 2 + [{"closed": True}]
        talk.send("no number")
        with pytest.raises(ConnectionClosed, match="1011"):
            talk.recv()
    eventually(lambda: not status(server, KEY)["handlers"]["echo"]["streams"], "the stream's end")
    with pytest.raises(InvalidStatus, match="409"):
        dial(server, "/twice?refuse", KEY)


def test_a_websocket_may_follow_a_request_and_send_before_its_handshake_is_answered(server, connection):
    assert ask(connection, "GET", "/v1/status")[0] == 200
    head = (
        f"GET /v1/plain/echo/early HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    connection.sock.sendall(head.encode() + b"\x81\x87\0\0\0\0" + b'"early"')
    received = b""
    while b'"data":"early"' not in received:
        more = connection.sock.recv(4096)
        assert more, received
        received += more


def test_the_console_has_a_policy_that_allows_no_other_origin(connection):
    connection.request("GET", "/")
    headers = connection.getresponse().headers
    assert headers["Content-Type"] == "text/html; charset=utf-8"
    rules = dict(rule.split(" ", 1) for rule in headers["Content-Security-Policy"].split("; "))
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
    assert set(rules.values()) == {"'none'", "'self'", "blob:", "'script'"}


@pytest.mark.parametrize("name", ["", "__init__.py", "..%2Fpages.py", "nope.js", "main.js%00", "index.html"])
def test_only_the_consoles_static_files_are_served(connection, name):
    assert ask(connection, "GET", f"/console/{name}")[0] == 404
