"""Whatever hangs, on real processes: who is answered, who goes on, and when a worker is replaced."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

import streamproc
from tests.engine.router.test_crashes import alive
from tests.servers import Server, cli, eventually

pytestmark = pytest.mark.slow

UNRULY = f"unruly={Path(__file__).parents[1] / 'unruly.py'}:Unruly"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def unruly():
    """No limit on calls."""
    server = Server(UNRULY, "--frozen-seconds", 2, "--max-result-bytes", 2**20)
    yield server
    server.stop()


@pytest.fixture
def connect(stack):
    def sessions(server, count=2):
        client = stack.enter_context(streamproc.connect(server.url))
        return [stack.enter_context(client.session("unruly")) for _ in range(count)]

    return sessions


@pytest.mark.parametrize("where", ["decode", "thread", "snapshot", "background"])
def test_a_cancel_frees_a_stream_from_a_hung_thread_and_no_neighbour_waits(unruly, connect, gate, where):
    hung, neighbour = connect(unruly)
    pid = hung.submit({}).result()[1]
    future = hung.submit({where: gate.path})
    gate.wait_until_reached()
    assert neighbour.submit({}).result()[:2] == [1, pid]
    future.cancel()
    assert hung.submit({}).result()[:2] == [2, pid]


def test_a_deadline_is_answered_while_the_loop_is_held_and_the_frame_leaves_no_trace(unruly, connect, gate):
    (session,) = connect(unruly, 1)
    with pytest.raises(streamproc.DeadlineExceeded):
        session.submit({"loop": gate.path}, timeout=0.2).result()
    gate.open()
    assert session.submit({}).result()[0] == 1


def test_a_long_call_that_holds_the_interpreter_is_not_taken_for_a_frozen_worker(unruly, connect):
    (session,) = connect(unruly, 1)
    pid = session.submit({}).result()[1]
    assert session.submit({"interpreter": 3}).result()[1] == pid


@linux
def test_a_worker_that_is_stopped_in_a_call_turns_unhealthy_and_is_replaced(unruly, connect, gate):
    (session,) = connect(unruly, 1)
    pid = session.submit({}).result()[1]
    future = session.submit({"loop": gate.path})
    gate.wait_until_reached()
    os.kill(pid, signal.SIGSTOP)
    gate.open()
    eventually(lambda: unruly.get("/healthz")[0] == 503)
    count, new_pid, _ = future.result()
    assert (count, new_pid != pid, alive(pid)) == (2, True, False)
    eventually(lambda: "it was frozen for 2 s" in unruly.log)


def test_a_thread_past_its_limit_fails_its_frame_and_the_worker_is_replaced_later(serve, connect, new_gate):
    server = serve(UNRULY, "--max-call-seconds", 1, "--max-thread-seconds", 1.5, "--abandoned-seconds", 2)
    decoding, threaded, saving = connect(server, 3)
    pid = decoding.submit({}).result()[1]
    wheres = {decoding: "decode", threaded: "thread", saving: "snapshot"}
    futures = [session.submit({where: new_gate().path}) for session, where in wheres.items()]
    with pytest.raises(streamproc.WorkerCrashed, match=r"ran for over 1 s \(--max-call-seconds"):
        futures[0].result()
    with pytest.raises(streamproc.WorkerCrashed, match=r"ran for over 1.5 s \(--max-thread-seconds"):
        futures[1].result()
    with pytest.raises(streamproc.SessionLost, match="a snapshot ran for over 1 s"):
        futures[2].result()
    with pytest.raises(streamproc.SessionLost):
        saving.close()
    eventually(lambda: pid not in [worker["pid"] for worker in server.status()["workers"]][-1:])
    assert [decoding.submit({}).result()[0], threaded.submit({}).result()[0]] == [2, 1]
    assert "died" not in server.log


def test_a_frame_that_holds_the_loop_after_its_deadline_costs_the_worker(serve, connect, gate):
    hung, neighbour = connect(server := serve(UNRULY, "--abandoned-seconds", 1))
    hung.submit({"loop": gate.path}, timeout=1)
    gate.wait_until_reached()
    assert [neighbour.submit({}).result()[0], hung.submit({}).result()[0]] == [1, 1]
    eventually(lambda: "--abandoned-seconds" in server.log)


def test_a_decode_that_keeps_the_gil_is_a_frozen_worker(unruly, connect):
    hung, neighbour = connect(unruly)
    pid = neighbour.submit({}).result()[1]
    future = hung.submit({"keep the GIL in": "decode"})
    eventually(lambda: unruly.get("/healthz")[0] == 503)
    future.cancel()
    count, new_pid, _ = neighbour.submit({}).result()
    assert (count, new_pid != pid) == (2, True)


@pytest.mark.parametrize("flag", ["--max-call-seconds", "--abandoned-seconds"])
def test_a_thread_that_keeps_the_gil_counts_as_holding_the_loop(serve, connect, flag):
    hung, neighbour = connect(server := serve(UNRULY, flag, 1, "--drain-seconds", 600))
    hung.submit({"keep the GIL in": "thread"}, timeout=1)
    eventually(lambda: "died" in server.log and flag in server.log)
    assert [neighbour.submit({}).result()[0], hung.submit({}).result()[0]] == [1, 1]


def test_a_drain_has_a_deadline(serve, connect, gate):
    (session,) = connect(server := serve(UNRULY, "--drain-seconds", 0.2), 1)
    pid = session.submit({}).result()[1]
    future = session.submit({"thread": gate.path})
    gate.wait_until_reached()
    os.unlink(gate.path)  # only this one reader stays stuck
    assert server.get("/v1/workers/unruly-0/drain", "POST")[0] == 202
    count, new_pid, _ = future.result()
    assert (count, new_pid != pid) == (2, True)
    gate.open()


def test_a_worker_that_dies_just_after_starting_backs_off(serve):
    server = serve(UNRULY, "--set", "unruly.lifetime=0.5")
    eventually(lambda: "keeps dying just after it starts, next try in 0.5 s" in server.log)


@linux
def test_a_roll_replaces_every_worker_and_child_processes_end_with_theirs(serve, connect):
    server = serve(UNRULY, "--workers", 2, "--set", "unruly.with_child=true")
    sessions = connect(server)

    def children():
        return {session.submit({}).result()[2] for session in sessions}

    def end(pids):
        return eventually(lambda: not any(map(alive, pids)))

    first = children()
    assert all(map(alive, first)) and len(first) == 2
    assert cli("roll", "unruly", "--server", server.url).returncode == 0
    end(first)
    assert [(each["id"], each["restarts"]) for each in server.status()["workers"]] == [
        ("unruly-0", 1),
        ("unruly-1", 1),
    ]
    _, pid, child = sessions[0].submit({}).result()
    os.kill(pid, signal.SIGKILL)
    end([child])
    last = children()
    for session in sessions:
        session.close()
    server.kill()
    end(last)


def test_stop_first_is_the_way_for_a_device_that_holds_one_copy():
    threads = []

    class Greedy(streamproc.Handler):
        def __init__(self):
            for older in threads:
                older.join(1)
                if older.is_alive():
                    raise MemoryError("the device is full")
            threads.append(threading.current_thread())

        async def process(self, stream, frame):
            return stream.seq

    with streamproc.local(Greedy) as client, client.session("greedy") as session:
        with pytest.raises(streamproc.Unavailable, match=r"0 of 1 workers.*device is full.*--stop-first"):
            client.roll("greedy")
        assert session.submit(0).result() == 0
        assert client.roll("greedy", stop_first=True)["workers"][0]["restarts"] == 1
        assert session.submit(0).result() == 1


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        ("no masks", None),
        ("no masks, last", None),
        ("endless empty rows", "handler_error"),
        ("a map as a key", "handler_error"),
        ("large", "too_large"),
        ("a long exception", "handler_error"),
    ],
)
def test_no_result_ends_a_session(unruly, connect, result, outcome):
    (session,) = connect(unruly, 1)
    logged = len(unruly.log)
    try:
        error = None
        session.submit({"result": result}).result()
    except streamproc.Error as raised:
        error = raised
    assert (error and error.code) == outcome
    assert session.submit({}).result()[0] == (1 if outcome else 2)
    if outcome == "handler_error":
        assert len(eventually(lambda: "Error: " in unruly.log[logged:] and unruly.log[logged:])) < 20_000


def test_an_exception_that_cannot_be_printed_is_only_its_frames_error(unruly, connect):
    (session,) = connect(unruly, 1)
    pid = session.submit({}).result()[1]
    with pytest.raises(streamproc.HandlerError, match="Speechless"):
        session.submit({"result": "an exception without words"}).result()
    assert session.submit({}).result()[:2] == [2, pid]


@pytest.mark.parametrize("where", ["loop", "background"])
def test_a_hang_is_shown_with_its_stack_and_ends_with_no_limit_set(serve, connect, gate, where):
    hung, neighbour = connect(server := serve(UNRULY, "--hung-seconds", 0.5))
    pid = neighbour.submit({"background": ""}).result()[1]
    stuck = hung.submit({where: gate.path})
    gate.wait_until_reached()
    waiting = neighbour.submit({"background": ""})
    assert b"while streams wait" in eventually(
        lambda: (health := server.get("/healthz"))[0] == 503 and health[1]
    )
    eventually(lambda: "in hold" in server.log)
    assert waiting.result()[0] == 2 and waiting.result()[1] != pid
    # It is ended only while it holds somebody up.
    eventually(lambda: neighbour.submit({"background": ""}).result() and stuck.done())
    with pytest.raises(streamproc.WorkerCrashed):
        stuck.result()
    assert hung.submit({}).result()[0] == 1


def test_the_streams_behind_a_hung_call_move_to_another_worker(serve, connect, gate):
    hung, _, neighbour = connect(server := serve(UNRULY, "--workers", 2, "--hung-seconds", 0.5), count=3)
    assert neighbour.submit({}).result()[1] == (pid := hung.submit({}).result()[1])
    stuck = hung.submit({"loop": gate.path})
    gate.wait_until_reached()
    assert neighbour.submit({}).result()[1] != pid
    gate.open()
    assert stuck.result()[0] == 2
    eventually(lambda: server.get("/healthz")[0] == 200)
