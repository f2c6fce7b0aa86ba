import asyncio
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamproc


def test_importing_the_sdk_loads_no_model_library():
    code = "import sys, streamproc, streamproc.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "streamproc.media" in loaded
    assert not {"torch", "transformers", "onnxruntime", "av", "PIL", "ray"} & set(loaded)


def test_one_thread_sends_while_another_reads(client):
    def send():
        for _ in range(300):
            session.send(1)
        session.end()

    with client.session("scripted") as session:
        threading.Thread(target=send).start()
        assert [result["total"] for result in session.results()] == [*range(1, 301), 300]


def test_results_go_on_behind_an_error(client):
    with client.session("scripted") as session:
        for frame in ({"fail": "refuse"}, 1):
            session.send(frame)
        session.end()
        with pytest.raises(streamproc.BadFrame):
            next(session.results())
        assert [result["total"] for result in session.results()] == [1, 1]
        with pytest.raises(streamproc.Error, match="takes no more frames"):
            session.send(1)


def test_many_threads_may_share_one_session(client):
    with client.session("scripted") as session, ThreadPoolExecutor(8) as threads:
        totals = threads.map(lambda _: session.submit(1).result()["total"], range(400))
        assert sorted(totals) == list(range(1, 401))


def test_a_wait_that_times_out_leaves_the_frame_running(client, gate):
    with client.session("scripted") as session:
        future = session.submit({"add": 1, "gate": gate.path})
        with pytest.raises(TimeoutError):
            future.result(timeout=0.01)
        gate.open()
        assert (future.seq, future.result()["total"]) == (0, 1)


def test_map_gives_results_while_its_source_is_stalled(client):
    answered = threading.Event()

    def source():
        yield 1
        answered.wait()
        yield 1

    with client.session("scripted") as session:
        for _ in session.map(source()):
            answered.set()
    assert session.final == {"total": 2}


def test_map_of_an_endless_source_can_be_left(client):
    with client.session("scripted") as session:
        for result in session.map(itertools.repeat(1)):
            if result["total"] == 10:
                break
    assert 10 <= session.final["total"] <= 10 + 64


def test_an_error_in_the_source_comes_after_the_results_before_it(client):
    totals = []
    with client.session("scripted") as session, pytest.raises(ZeroDivisionError):
        for result in session.map(1 // number for number in (1, 1, 0)):
            totals.append(result["total"])
    assert totals == [1, 2]


def test_the_async_front(server, gate):
    async def microphone():
        for _ in range(100):
            yield 1

    async def main():
        async with streamproc.connect_async(server.url) as client:
            async with client.session("scripted", "a", options={"start": 1}) as session:
                future = await session.submit({"emit": ["x"], "gate": gate.path})
                with pytest.raises(TimeoutError):
                    await future.result(timeout=0.01)
                gate.open()
                assert [partial.data async for partial in future.partials()] == ["x"]
                assert (await future)["total"] == 1
                assert [result["total"] async for result in session.map(microphone())] == list(range(2, 102))
                outcomes = [outcome async for outcome in session.outcomes(iter([{"fail": "refuse"}, 1]))]
                assert [bool(outcome.error) for outcome in outcomes] == [True, False]
                await session.send(8)
                await session.end()
                assert [result["total"] async for result in session.results()] == [110, 110]
            assert session.final == {"total": 110}
            assert (await client.call("scripted", 4))["total"] == 4

    asyncio.run(main())


def test_the_sync_front_works_inside_a_running_loop_as_in_a_notebook(client):
    async def cell():
        with client.session("scripted") as session:
            return [result["total"] for result in session.map([1, 1])]

    assert asyncio.run(cell()) == [1, 2]


def test_the_sdk_ignores_system_proxies(server, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "ws_proxy"):
        monkeypatch.setenv(name, server.http + "/not-a-proxy")
    monkeypatch.setenv("no_proxy", "")
    with streamproc.connect(server.url) as client:
        assert client.call("scripted", 1)["total"] == 1
        assert client.status()["healthy"]
