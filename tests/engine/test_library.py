"""A server and an engine started from code."""

import asyncio
import os
import re
import subprocess
import sys

import pytest

import streamproc
from streamproc._router.states import TRANSITIONS
from tests.servers import ROOT


class Total(streamproc.Handler):
    def __init__(self, device, step: int = 1):
        self.step = step

    def open(self):
        return 0

    async def process(self, stream, frame):
        stream.state += frame * self.step
        return [stream.state, os.getpid()]


SCRIPT = """
import streamproc

class Double(streamproc.Handler):
    async def process(self, stream, frame):
        return 2 * frame

if {guard}:
    with streamproc.serve({{"double": Double}}, port=0) as server, streamproc.connect(server.url) as client:
        print(client.call("double", 21))
"""


def test_a_stream_goes_on_through_scale_drain_and_a_new_server(tmp_path):
    def start(port):
        settings = {"total": {"step": 10}}
        return streamproc.serve({"total": Total}, port=port, settings=settings, state_dir=tmp_path)

    def workers(status):
        return {each["id"]: each["pid"] for each in status["workers"]}

    with start(0) as first, streamproc.connect(first.url) as client:
        session = client.session("total")
        total, pid = session.submit(1).result()
        assert total == 10 and pid != os.getpid()
        before = workers(client.scale("total", 2))
        after = workers(client.drain("total-0"))
        assert before["total-0"] == pid != after["total-0"] and before["total-1"] == after["total-1"]
        assert session.submit(1).result() == [20, after["total-1"]]
        with pytest.raises(streamproc.SetupError, match="no worker 'nope'"):
            client.drain("nope")
        first.close()
        with pytest.raises(ProcessLookupError):
            os.kill(after["total-1"], 0)
        with start(int(first.url.rpartition(":")[2])):
            assert session.submit(1).result()[0] == 30
            session.close()


def test_keys_and_limits_apply(monkeypatch):
    monkeypatch.setenv("STREAMPROC_API_KEYS", "user")
    with streamproc.serve({"total": f"{__name__}:Total"}, port=0, max_streams=1) as server:
        with pytest.raises(streamproc.Unauthorized), streamproc.connect(server.url) as client:
            client.status()
        with streamproc.connect(server.url, api_key="user") as client, client.session("total"):
            with pytest.raises(streamproc.Overloaded):
                client.session("total")
            with pytest.raises(streamproc.Unauthorized, match="admin key"):
                client.scale("total", 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"handlers": {"a": type("Inner", (Total,), {})}}, "cannot import Inner"),
        ({"handlers": {"a": dict}}, "not a subclass"),
        ({"handlers": [Total]}, "by name"),
        ({"handlers": {"a b": Total}}, "only letters"),
        ({"settings": {"step": 1}}, "by handler name"),
        ({"settings": {"total": {"step": object()}}}, "plain data"),
        ({"settings": {"total": {"stepp": 1}}}, "cannot start.*did you mean 'step'"),
        ({"max_stream": 1}, "did you mean 'max_streams'"),
        ({"api_keys": "abc"}, "list of strings"),
        ({"host": "0.0.0.0"}, "no keys"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    with pytest.raises(streamproc.SetupError, match=words):
        streamproc.serve(**{"handlers": {"total": Total}, "port": 0} | arguments)


@pytest.mark.parametrize(
    ("guard", "words"), [("__name__ == '__main__'", "42"), ("True", "put the call under")]
)
def test_a_script_serves_its_own_class(tmp_path, guard, words):
    (tmp_path / "my script.py").write_text(SCRIPT.format(guard=guard))
    done = subprocess.run([sys.executable, tmp_path / "my script.py"], capture_output=True, text=True)
    assert (done.returncode == 0) == (words == "42") and words in done.stdout + done.stderr


def test_local_async_runs_on_the_callers_loop():
    async def main():
        async with (
            streamproc.local_async(Total, settings={"step": 2}) as client,
            client.session("any name") as session,
        ):
            assert await (await session.submit(1)).result() == [2, os.getpid()]
            assert len((await client.scale("any name", 2))["workers"]) == 2
            await client.drain("total-0")
            assert (await (await session.submit(1)).result())[0] == 4
        with pytest.raises(streamproc.SetupError, match="stepp"):
            await streamproc.local_async(Total, settings={"stepp": 2})

    asyncio.run(main())


def loaded_by(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).split())


def test_the_sdk_loads_no_engine_until_asked():
    engine = {f"streamproc.{name}" for name in ("_router", "_worker", "_engine", "_links")} | {"sqlite3"}
    assert not loaded_by("import streamproc; streamproc.connect().close()") & {*engine, "aiohttp"}
    assert loaded_by("from streamproc import local") & {*engine, "aiohttp"} == engine


def test_the_gateway_loads_no_model_library_with_its_plug_ins():
    loaded = loaded_by(f"import streamproc; streamproc.serve({{'t': '{__name__}:Total'}}, port=0).close()")
    assert "streamproc_speech._api.deepgram" in loaded
    assert not loaded & {"torch", "av", "PIL", "scipy", "transformers"}


def test_the_drawing_of_a_sessions_life_is_true():
    drawn = re.findall(r"^ +(\w+) --> (\w+)", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert set(drawn) == {(old.name, new.name) for old, news in TRANSITIONS.items() for new in news}
