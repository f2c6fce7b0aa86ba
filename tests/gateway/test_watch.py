"""Viewers, the list of streams, and the keys that may see them."""

import json
from contextlib import ExitStack

import msgpack
import pytest

import streamproc
from streamproc._gateway.access import Access
from tests.gateway.clients import bearer, dial, replies, reply
from tests.gateway.handlers import ECHO
from tests.servers import Server, eventually

KEYS = {
    "STREAMPROC_API_KEYS": "old, new space=old, guest space=old read-only, other",
    "STREAMPROC_ADMIN_KEYS": "admin",
}


@pytest.fixture(scope="module")
def server():
    server = Server(ECHO, env=KEYS)
    yield server
    server.kill()
    assert "Exception in callback" not in server.log and "never retrieved" not in server.log, server.log


@pytest.fixture
def client(server):
    with streamproc.connect(server.url, api_key="old") as client:
        yield client


def listed(server, key, query=""):
    return json.loads(server.get(f"/v1/streams?{query}", headers=bearer(key))[1])


def test_viewers_get_outcomes_as_json_or_msgpack(server, client):
    session = client.session("echo", "a/b", options={"gain": 2})
    session.submit("before").result()
    with (
        dial(server, "/v1/watch/echo/a%2Fb", "guest") as plain,
        dial(server, "/v1/watch/echo/a%2Fb?_binary=1&_frames=1&_options=1&_partials=1", "new") as full,
    ):
        plain.send("anything")
        assert reply(plain) == {"type": "pong"}
        for frame in (b"\xff", {"raise": "no"}, "arrays"):
            session.submit(frame)
        session.close()
        seen = replies(plain)
        whole = [msgpack.unpackb(each, strict_map_key=False) for each in full]
    assert [each["type"] for each in seen] == ["result", "error", "result", "closed"]
    assert seen[0] == {"type": "result", "seq": 1, "data": "/w=="}
    assert seen[2]["data"]["grid"] == [[1, 0], [0, 1]]
    kinds = ["options", "frame", "result", "frame", "error", "partial", "frame", "result", "closed"]
    assert [each["type"] for each in whole] == kinds
    assert whole[0]["data"] == {"gain": 2} and whole[1] == {"type": "frame", "seq": 1, "data": b"\xff"}


@pytest.mark.parametrize("query", ["", "?_binary=1"])
def test_a_viewer_that_does_not_read_skips_and_holds_nobody_up(server, client, query):
    session = client.session("echo", "big")
    with dial(server, f"/v1/watch/echo/big{query}", "guest", max_queue=1) as viewer:
        assert sum(map(len, session.map([{"letters": 2**20}] * 100))) == 100 * 2**20
        session.close()
        seen = [(msgpack.unpackb if query else json.loads)(each) for each in viewer]
    results = [each for each in seen if each["type"] == "result"]
    assert 0 < len(results) < 50 and all(len(each["data"]) == 2**20 for each in results)
    assert len(results) + sum(each.get("count", 0) for each in seen) == 100


@pytest.mark.parametrize(
    ("path", "key", "code"),
    [
        ("watch/echo/mine", "other", "unknown_stream"),
        ("watch/echo/mine", "admin", "unknown_stream"),
        ("watch/echo/mine", "wrong", "unauthorized"),
        ("watch/echo/mine?_space=abc", "guest", "unauthorized"),
        ("watch/echo/mine?frames=1", "guest", "bad_options"),
        ("watch/echo/mine?_frames=yes", "guest", "bad_options"),
        ("watch/nope/mine", "guest", "unknown_handler"),
        ("plain/echo/yours", "guest", "unauthorized"),
        ("plain/echo/mine", "new", "stream_busy"),
    ],
)
def test_refusals(server, client, path, key, code):
    with client.session("echo", "mine"), dial(server, f"/v1/{path}", key) as socket:
        assert reply(socket)["code"] == code


def test_the_list_has_pages_and_shows_each_key_its_own(server, client):
    with ExitStack() as stack:
        stranger = stack.enter_context(streamproc.connect(server.url, api_key="other"))
        stranger.session("echo", "Door-1")
        sessions = [client.session("echo", name) for name in ("Door-2", "till", "Door-1", "Door-3")]
        sessions[2].submit(1).result()
        with pytest.raises(streamproc.HandlerError):
            sessions[2].submit({"raise": "no"}).result()

        first = listed(server, "guest", "q=door&limit=2")
        rest = listed(server, "guest", f"q=door&limit=2&after={first['next']}")
        assert [each["id"] for each in first["streams"] + rest["streams"]] == ["Door-1", "Door-2", "Door-3"]
        assert (first["total"], rest["next"]) == (3, None)
        door = eventually(lambda: (each := listed(server, "new")["streams"][0])["rate"] and each)
        assert (door["results"], door["errors"], door["attached"], door["worker"]) == (1, 1, True, "echo-0")
        assert "ValueError: no" in door["last_error"] and door["latency"] > 0 and "space" not in door

        (theirs,) = [each for each in listed(server, "admin", "q=door-1")["streams"] if each["results"]]
        with dial(server, f"/v1/watch/echo/Door-1?_space={theirs['space']}", "admin") as viewer:
            sessions[2].submit("hello")
            assert reply(viewer)["data"] == "hello"
    assert listed(server, "guest", "handler=nope")["streams"] == []
    for query in ("limit=0", "limit=x", "after=x"):
        assert query.partition("=")[0] in listed(server, "guest", query)["message"]


@pytest.mark.parametrize(
    "entry", ["k3y space=", "k3y readonly", "k3y space=a space=b", "k3y read-only", "twice space=b"]
)
def test_a_mistake_in_a_key_is_named_and_not_quoted(entry):
    with pytest.raises(streamproc.SetupError, match="key 2 of STREAMPROC_API_KEYS") as raised:
        Access(["twice", entry])
    assert "k3y" not in str(raised.value)
