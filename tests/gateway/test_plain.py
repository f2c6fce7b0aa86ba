import base64
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.gateway.clients import dial, replies, reply
from tests.servers import ROOT, eventually


def exchange(server, path, *messages):
    """The replies between `opened` and `closed`."""
    with dial(server, f"/v1/plain/echo/{path}") as socket:
        for message in [*messages, "close"]:
            socket.send(message)
        opened, *between, closed = replies(socket)
    assert opened["type"] == "opened" and closed == {"type": "closed", "data": "bye"}
    return between


def stream_ids(server):
    return [each for worker in server.status()["workers"] for each in worker["stream_ids"]]


def test_binary_and_json_messages_are_frames(keyless):
    assert exchange(keyless, "a", b"\xff\x00", '{"é": [1, null]}', '"close"', b"close", b"") == [
        {"type": "result", "seq": seq, "data": data}
        for seq, data in enumerate(["/wA=", {"é": [1, None]}, "close", "Y2xvc2U=", ""])
    ]


def test_arrays_bytes_and_partials_come_as_json(keyless):
    partial, result = exchange(keyless, "a", '"arrays"')
    assert partial == {"type": "partial", "seq": 0, "index": 0, "attempt": 0, "data": "soon"}
    assert result["data"] == {"grid": [[1, 0], [0, 1]], "nan": None, "7": "/w=="}


def test_options_take_the_types_of_open(keyless):
    (result,) = exchange(keyless, "a%2Fb?gain=2.5&loud=true&names=1,b%20c", '"options"')
    assert result["data"] == {"gain": 2.5, "loud": True, "names": ["1", "b c"]}


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("echo/a?gian=1", "bad_options", "did you mean 'gain'"),
        ("echo/a?gain=high", "bad_options", "'gain'"),
        ("echo/a?gain=1&gain=2", "bad_options", "twice"),
        ("echo/a?_mod=live", "bad_options", "did you mean '_mode'"),
        ("echo/a?_mode=fast", "bad_options", "'fast'"),
        ("speech/a?_mode=live", "bad_options", "refuses live mode"),
        ("ecko/a", "unknown_handler", "echo"),
    ],
)
def test_a_bad_url_is_explained(keyless, path, code, words):
    with dial(keyless, f"/v1/plain/{path}") as socket:
        (error,) = replies(socket)
    assert error["code"] == code and words in error["message"]
    assert socket.close_reason.startswith(code)


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("{oops", "bad_frame", "JSON, or the word stop or close"),
        ("", "bad_frame", "JSON, or the word stop or close"),
        ("9" * 30, "bad_frame", "JSON"),
        ("[" * 100 + "]" * 100, "bad_frame", "--max-depth"),
        (json.dumps([{}] * 2000), "bad_frame", "--max-elements"),
        ('{"raise": "no"}', "handler_error", "ValueError: no"),
        ('"tuple keys"', "handler_error", "cannot be sent as JSON"),
    ],
    ids=range(7),
)
def test_a_bad_frame_fails_in_its_turn_and_the_stream_goes_on(keyless, text, code, words):
    first, error, last = exchange(keyless, "a", "1", text, "3")
    assert (first["data"], last["data"]) == (1, 3)
    assert (error["seq"], error["code"]) == (1, code) and words in error["message"]


def test_a_message_over_the_limit_is_named(keyless):
    with dial(keyless, "/v1/plain/echo/large") as socket:
        reply(socket)
        socket.send(bytes(2**20 + 1))
        assert reply(socket)["code"] == "too_large"
    eventually(lambda: "large" not in stream_ids(keyless))


@pytest.mark.parametrize("mode", ["lossless", "live"])
def test_far_more_frames_than_the_window_each_get_an_outcome(keyless, mode):
    outcomes = exchange(keyless, f"a?_mode={mode}", *map(str, range(300)))
    assert [each["seq"] for each in outcomes] == list(range(300))
    assert all(each["data"] == each["seq"] for each in outcomes if each["type"] == "result")
    assert {each["type"] for each in outcomes} == ({"result", "dropped"} if mode == "live" else {"result"})


def test_a_client_that_does_not_read_is_held_at_the_window(keyless):
    def results():
        return keyless.status()["handlers"]["echo"]["outcomes"].get("result", 0)

    before = results()
    with dial(keyless, "/v1/plain/echo/slow", max_queue=1) as slow:
        for _ in range(100):
            slow.send(json.dumps({"letters": 2**20}))
        slow.send("close")
        eventually(lambda: results() > before + 4)
        # These take far more turns of the worker than all of the slow client's frames would.
        exchange(keyless, "other", *["1"] * 1000)
        assert results() - before - 1000 < 50
        assert sum(len(message) > 2**20 for message in slow) == 100


def test_a_session_ends_with_its_connection(keyless):
    with dial(keyless, "/v1/plain/echo/gone") as socket:
        reply(socket)
        with dial(keyless, "/v1/plain/echo/gone") as second:
            assert reply(second)["code"] == "stream_busy"
        assert "gone" in stream_ids(keyless)
    exchange(keyless, "later")
    assert "gone" not in stream_ids(keyless)


def node():
    for flags in [[], ["--experimental-websocket"]] if shutil.which("node") else []:
        if subprocess.run(["node", *flags, "-e", "WebSocket"], capture_output=True).returncode == 0:
            return ["node", *flags]
    pytest.skip("there is no Node.js with a WebSocket")


@pytest.mark.parametrize("name", ["plain_client.py", "plain_client.js"])
def test_the_five_line_examples(keyless, tmp_path, name):
    source = (ROOT / "examples" / name).read_text()
    code = source.split("\n", 2)[2]
    assert len([line for line in code.splitlines() if line]) == 5
    assert code in (ROOT / "docs/other-clients.md").read_text()
    (tmp_path / name).write_text(source.replace("ws://127.0.0.1:8765", keyless.url))
    (tmp_path / "frame.jpg").write_bytes(b"picture")
    command = [sys.executable] if name.endswith(".py") else node()
    output = subprocess.check_output(
        [*command, name], cwd=tmp_path, text=True, env=os.environ | {"no_proxy": "*"}
    )
    _, *rest = map(json.loads, output.splitlines())
    assert [each["data"] for each in rest] == [base64.b64encode(b"picture").decode()] * 3 + ["bye"]
