import json
import socket

import pytest

from tests.engine.tools import SCRIPTED
from tests.servers import cli


def only_line(*args):
    attempt = cli(*args)
    assert attempt.returncode != 0
    (line,) = attempt.stderr.splitlines()
    return line


def test_call_prints_the_result_as_json(server):
    called = cli(
        "call", "scripted", "-", "--options", '{"start": 2}', "--server", server.url, input='{"add": 3}'
    )
    assert json.loads(called.stdout)["total"] == 5


def test_status_lists_the_workers(server):
    header, row = cli("status", "--server", server.url).stdout.splitlines()[:2]
    assert header.split()[:3] == ["WORKER", "STATE", "PID"]
    assert row.split()[:3] == ["scripted-0", "ready", str(server.status()["workers"][0]["pid"])]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["call", "scripted", "{not json"], "the frame is not JSON"),
        (["call", "other", "1"], "no handler 'other'"),
        (["call", "scripted", '{"fail": "raise"}'], "ValueError: broken INFO forged line"),
        (["drain", "scripted-9"], "no worker 'scripted-9'; this server has: scripted-0"),
    ],
)
def test_a_refusal_by_the_server_is_one_line(server, args, message):
    assert message in only_line(*args, "--server", server.url)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["trackign"], "unknown handler 'trackign'; did you mean 'tracking'?"),
        (["a=missing.py:A"], "there is no file missing.py"),
        (["a=no_such_package:A"], "No module named 'no_such_package'"),
        ([SCRIPTED + "d"], "unknown class 'Scriptedd'; did you mean 'Scripted'?"),
        (["a=json:JSONDecoder"], "is not a subclass of streamproc.Handler"),
        ([SCRIPTED, "--set", "scripted.greting=hi"], "did you mean 'greeting'?"),
        ([SCRIPTED, "--set", "scripted.model.max_size=0"], "'model.max_size': Expected `int` >= 1"),
        ([SCRIPTED, "--set", "greeting=hi"], "scripted.greeting=hi"),
        ([SCRIPTED, "--device", "gpu"], "unknown device 'gpu'"),
        ([SCRIPTED, "--wokers", "2"], "--wokers"),
    ],
    ids=range(10),
)
def test_serve_names_what_is_wrong_in_one_line(args, message):
    assert message in only_line("serve", *args, "--port", 0)


def test_a_model_that_fails_to_load_is_one_line_with_the_place(tmp_path):
    file = tmp_path / "model.py"
    file.write_text(
        "import streamproc\n"
        "class Model(streamproc.Handler):\n"
        "    def __init__(self): open('weights.bin')\n"
        "    async def process(self, stream, frame): ...\n"
    )
    assert only_line("serve", f"{file}:Model", "--port", 0).endswith(f"'weights.bin' ({file}, line 3)")


def test_a_taken_port_and_a_missing_server_are_one_line_each():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        assert "Connection refused" in only_line("call", "a", "1", "--server", f"ws://127.0.0.1:{port}")
        taken.listen()
        assert f"port {port}: Address already in use" in only_line("serve", SCRIPTED, "--port", port)
