"""The HTTP routes and websockets in the last release's docs still answer as those describe."""

import json

import pytest

import streamproc
from tests.compat import surface
from tests.compat.wire import ask, dial, receive
from tests.servers import Server

USER, ADMIN = ({"Authorization": f"Bearer {key}"} for key in ("user", "admin"))
STATUS = "handlers workers store"
WORKER = "id pid handler device state streams stream_ids"
METRICS = """
    batch_size queue_seconds model_seconds result_seconds_total worker_restarts_total replayed_frames_total
    streams waiting_streams connections log_bytes store_failing frames_total workers
    store_trouble store_commits_total store_written_bytes_total
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Configured by variables alone, so that each test also shows that those are read."""
    variables = {
        "HANDLERS": "echo=tests.compat.echo:Echo speech=tests.compat.echo:Deaf",
        "HOST": "localhost",
        "SET": "echo.greeting=hi",
        "STATE_DIR": str(tmp_path_factory.mktemp("state")),
        "ALLOW_ORIGIN": "https://app.example",
        "API_KEYS": "user",
        "ADMIN_KEYS": "admin",
    }
    running = Server(env={f"STREAMPROC_{name}": value for name, value in variables.items()})
    yield running
    running.kill()


def test_the_native_protocol(server):
    with dial(f"{server.url}/v1/streams/echo/a%2Fb", "user") as socket:
        opened = ask(socket, "open", options={"gain": 2}, mode="lossless", nonce="once", features=[])
        fields = "token uid next_seq window window_bytes max_message_bytes worker durable"
        assert opened["type"] == "opened" and opened.keys() >= set(fields.split())
        partial = ask(socket, "frame", seq=0, data=21, timeout=100, keep=True, skipped=0, ack=0)
        assert (
            partial.items() >= {"type": "partial", "seq": 0, "index": 0, "attempt": 0, "data": "hi"}.items()
        )
        assert receive(socket).items() >= {"type": "result", "seq": 0, "data": 42}.items()
        refusal = {"type": "error", "seq": 1, "code": "bad_frame", "message": "refused", "retryable": False}
        assert ask(socket, "frame", seq=1, data="refuse").items() >= refusal.items()
        assert ask(socket, "ping") == {"type": "pong"}
        assert ask(socket, "close").items() >= {"type": "closed", "data": "bye"}.items()


def test_plain_mode(server):
    with dial(f"{server.url}/v1/plain/echo/a?gain=3&_mode=lossless", "user") as socket:
        assert json.loads(socket.recv())["type"] == "opened"
        socket.send("7")
        socket.send("close")
        replies = [(each["type"], each["data"]) for each in map(json.loads, socket)]
    assert replies == [("partial", "hi"), ("result", 21), ("closed", "bye")]


def test_deepgram_s_protocol(server):
    with dial(
        f"{server.url}/v1/listen?encoding=linear16&sample_rate=16000", subprotocols=["token", "user"]
    ) as socket:
        socket.send(bytes(32000))
        socket.send('{"type": "CloseStream"}')
        *_, results, metadata = map(json.loads, socket)
    assert results["channel"]["alternatives"][0]["transcript"] == "Hello." and metadata["type"] == "Metadata"


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("GET", "/healthz", {}, 200),
        ("HEAD", "/healthz", {}, 200),
        ("GET", "/", {}, 200),
        ("GET", "/console/streamproc.js", {}, 200),
        ("GET", "/v1/status", {}, 401),
        ("GET", "/v1/status", {"Authorization": "Token user"}, 200),
        ("HEAD", "/v1/status", USER, 200),
        ("GET", "/v1/status", USER | {"Origin": "https://app.example"}, 200),
        ("GET", "/v1/status", USER | {"Origin": "https://other.example"}, 403),
        ("OPTIONS", "/v1/status", {"Origin": "https://app.example"}, 200),
        ("GET", "/metrics", {}, 401),
        ("GET", "/v1/streams/echo/a", USER, 426),
        ("GET", "/v1/plain/echo/a", USER, 426),
        ("GET", "/v1/watch/echo/a", USER, 426),
        ("GET", "/v1/shared", USER, 426),
        ("GET", "/v1/listen", USER, 426),
        ("GET", "/v1/streams", USER, 200),
        ("POST", "/v1/handlers/echo/scale?workers=1", USER, 403),
        ("POST", "/v1/handlers/echo/scale?workers=0", ADMIN, 400),
        ("POST", "/v1/handlers/echo/scale?workers=1", ADMIN, 202),
        ("POST", "/v1/workers/nobody/drain", ADMIN, 400),
        ("GET", "/v1/nothing", USER, 404),
    ],
)
def test_a_route_has_its_status(server, method, path, headers, status):
    answer, body = server.get(path, method, headers)
    assert answer == status
    assert status < 400 or json.loads(body)["message"]


def test_the_status_keeps_its_fields(server):
    assert server.url.startswith("ws://localhost:")
    status = json.loads(server.get("/v1/status", headers=ADMIN)[1])
    assert status.keys() >= set(STATUS.split())
    assert "echo" in status["handlers"]
    assert status["workers"][0].keys() >= set(WORKER.split())


def test_the_metrics_keep_their_names(server):
    with streamproc.connect(server.url, api_key="user") as client, client.session("echo", "named") as session:
        assert (session.id, session.submit(1).result()) == ("named", 1)
    text = server.get("/metrics", headers=USER)[1].decode()
    assert [name for name in METRICS.split() if f"# TYPE streamproc_{name} " not in text] == []


def test_a_client_command_reads_its_key_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("STREAMPROC_API_KEY", "user")
    assert surface.run("call", "echo", "4", "--server", server.url) == (0, "4\n")


def test_a_worker_is_drained(server):
    workers = json.loads(server.get("/v1/status", headers=ADMIN)[1])["workers"]
    status, body = server.get(f"/v1/workers/{workers[-1]['id']}/drain", "POST", ADMIN)
    assert status == 202 and "workers" in json.loads(body)


def test_a_server_without_keys_answers_to_the_names_in_its_variable(serve):
    server = serve("echo=tests.compat.echo:Echo", env={"STREAMPROC_ALLOW_HOST": "a.example,b.example"})
    statuses = [server.get("/v1/status", headers={"Host": f"{name}.example"})[0] for name in "abc"]
    assert statuses == [200, 200, 403]
