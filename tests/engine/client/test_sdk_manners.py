"""The SDK in a process that forks, is interrupted, or forgets to close."""

import asyncio
import contextlib
import gc
import itertools
import os
import subprocess
import sys
import threading

import pytest

import streamproc
from streamproc._client import core
from streamproc._protocol import codec, wire
from tests.engine.tools import SCRIPTED
from tests.servers import PATIENCE, eventually

FORK = """
import os, sys, streamproc
def attempt(work):
    try:
        print(work(), flush=True)
    except streamproc.Error as error:
        print(error, flush=True)
with streamproc.connect(sys.argv[1]) as client, streamproc.local(sys.argv[2]) as local:
    with client.session("scripted"), client.session("scripted") as session:
        session.submit(1).result()
        if not os.fork():
            attempt(lambda: client.call("scripted", 5)["total"])
            attempt(lambda: session.submit(1))
            attempt(lambda: local.call("scripted", 1))
            sys.exit()
        os.wait()
        print(session.submit(1).result()["total"], local.call("scripted", 3)["total"])
"""


def test_after_a_fork_a_client_works_and_the_rest_say_why_not(server):
    command = [sys.executable, "-c", FORK, server.url, SCRIPTED]
    child, session, local, parent = subprocess.check_output(command, text=True, timeout=PATIENCE).splitlines()
    assert (child, parent) == ("5", "2 3")
    assert "after a fork, open another" in session and "does not survive a fork" in local


@contextlib.contextmanager
def interrupted_at(step):
    """A KeyboardInterrupt strikes this thread at its step-th line within the SDK. Yields whether it did."""
    steps, struck = itertools.count(), []

    def trace(frame, event, _):
        if f"{os.sep}_client{os.sep}" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(steps) == step:
            struck.append(frame.f_lineno)
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield struck
    finally:
        sys.settrace(before)


# Python itself reports an interrupt that strikes while a generator is being collected.
@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine.*never awaited"
)
@pytest.mark.parametrize(
    "work",
    [
        lambda session: [session.submit(1) for _ in range(2)][-1].result(),
        lambda session: session.submit(1).cancel(),
        lambda session: list(session.map([1, 1])),
        lambda session: (session.send(1), next(session.results())),
    ],
    ids=["submit", "cancel", "map", "send"],
)
def test_a_session_survives_an_interrupt_at_any_line(work):
    with streamproc.local(SCRIPTED, settings={"window": 1}) as client:
        for step in itertools.count():
            with client.session("scripted") as session:
                with interrupted_at(step) as struck, contextlib.suppress(StopIteration):
                    work(session)
                last = session.submit(100)
                assert 100 <= last.result(PATIENCE)["total"] <= 100 + last.seq
            if not struck:
                break
    assert step > 30


def io_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("streamproc")}


@pytest.mark.parametrize("remote", [True, False])
def test_a_dropped_client_ends_its_threads_but_not_before_its_last_future(server, remote, gate):
    before = io_threads()
    client = streamproc.connect(server.url) if remote else streamproc.local(SCRIPTED)
    future = client.session("scripted").submit({"add": 1, "gate": gate.path})
    del client
    gc.collect()
    gate.open()
    assert future.result()["total"] == 1
    del future
    eventually(lambda: io_threads() <= before)


def test_a_dropped_session_is_closed_behind_its_frames(client):
    session = client.session("scripted", "dropped")
    watch = client.watch("scripted", "dropped")
    session.send(2)
    del session
    assert ([outcome.result["total"] for outcome in watch], watch.final) == ([2], {"total": 2})


def test_a_dropped_session_is_closed_while_the_source_of_its_map_still_blocks(client):
    stalled = threading.Event()

    def camera():
        yield 2
        stalled.wait()
        yield 5

    session = client.session("scripted", "dropped")
    watch = client.watch("scripted", "dropped")
    try:
        assert next(session.map(camera()))["total"] == 2
        del session
        eventually(lambda: not client.streams(search="dropped"))
    finally:
        stalled.set()
    assert ([outcome.result["total"] for outcome in watch], watch.final) == ([2], {"total": 2})


def test_an_async_client_serves_one_loop_after_another_and_frees_a_dropped_session(server):
    client = streamproc.connect_async(server.url)

    async def main():
        session = await client.session("scripted", "dropped")
        watch = await client.watch("scripted", "dropped")
        await session.send(3)
        del session
        return [outcome.result["total"] async for outcome in watch], await client.call("scripted", 1)

    assert [asyncio.run(main())[0] for _ in range(2)] == [[3], [3]]


def test_a_local_async_client_refuses_another_loop():
    client, first = streamproc.local_async(SCRIPTED), asyncio.Runner()
    with first:
        assert first.run(client.call("scripted", 1))["total"] == 1
        with pytest.raises(streamproc.SetupError, match="its event loop"):
            asyncio.run(client.status())
        first.run(client.close())


def test_only_the_newest_partials_are_held(client, monkeypatch):
    monkeypatch.setattr(core, "MAX_PARTIAL_BYTES", 3500)
    with client.session("scripted") as session:
        future = session.submit({"emit": [bytes(800)] * 10})
        future.result()
        assert [partial.index for partial in future.partials()] == [7, 8, 9]


def opened_core():
    session = core.SessionCore(wire.NIL, live=False, reopen=False)
    session.connected()
    session.receive(wire.encode(wire.Opened("token", "uid", 0, 4, 2**20, None)))
    return session


def test_partials_that_nobody_can_read_are_not_held():
    session = opened_core()
    reply = session.submit(codec.encode(1), None, False, core.Reply(wants_partials=False))
    session.receive(wire.encode(wire.PartialResult(0, 0, 0, wire.NIL)))
    assert reply.partials is None


def test_a_result_that_cannot_be_read_fails_only_its_frame():
    session, unknown_ext = opened_core(), wire.Raw(b"\xd4\x09\x00")
    first, second = (session.submit(codec.encode(1), None, False) for _ in range(2))
    for message in (
        wire.PartialResult(0, 0, 0, unknown_ext),
        wire.Result(0, unknown_ext),
        wire.Result(1, wire.NIL),
    ):
        session.receive(wire.encode(message))
    assert "cannot be read" in str(first.error) and first.error.seq == 0
    assert second.done and second.error is None and session.error is None


def test_a_caught_interrupt_stops_a_roll(client, monkeypatch):
    started, stopped = threading.Event(), threading.Event()

    async def endless_roll(*_):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            stopped.set()

    def interrupted_wait(future):
        started.wait()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("streamproc._client.operations.roll", endless_roll)
        patch.setattr("concurrent.futures.Future.result", interrupted_wait)
        client.roll("scripted")
    assert stopped.wait(PATIENCE)
