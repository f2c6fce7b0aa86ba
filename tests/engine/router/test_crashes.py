import os
import shutil
import signal
from pathlib import Path

import pytest

import streamproc
from tests.engine.tools import SCRIPTED, SCRIPTED_FILE, open_all
from tests.servers import cli, eventually


def alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.fixture
def editable(tmp_path):
    """A copy of the handler, for a test to change under a running server."""
    return Path(shutil.copy(SCRIPTED_FILE, tmp_path))


def test_streams_carry_on_from_a_killed_worker_on_the_living_one(pair, stack):
    sessions = open_all(stack, stack.enter_context(streamproc.connect(pair.url)), 6)
    runs = [session.map([1] * 400) for session in sessions]
    before = [[next(run) for _ in range(300)] for run in runs]
    killed = pair.kill_worker()
    (survivor,) = {results[0]["pid"] for results in before} - {killed}
    for session, run, results in zip(sessions, runs, before, strict=True):
        assert [result["total"] for result in [*results, *run]] == list(range(1, 401))
        assert session.submit(0).result()["pid"] == survivor


def test_a_frame_that_kills_workers_fails_alone(client, stack):
    sessions = open_all(stack, client, 4)
    futures = [
        [session.submit({"add": 1, "fail": "crash" if (number, seq) == (2, 1) else None}) for seq in range(3)]
        for number, session in enumerate(sessions)
    ]
    with pytest.raises(streamproc.WorkerCrashed):
        futures[2].pop(1).result()
    totals = [[future.result()["total"] for future in each] for each in futures]
    assert totals == [[1, 2, 3], [1, 2, 3], [1, 2], [1, 2, 3]]


def test_a_frame_that_kills_workers_while_it_is_decoded_ahead_fails_alone(serve):
    with streamproc.connect(serve(SCRIPTED).url) as client, client.session("scripted") as session:
        outcomes = list(session.outcomes([1, 1, {"fail": "crash_decode"}, 1]))
    assert [outcome.error and outcome.error.code for outcome in outcomes] == [
        None,
        None,
        "worker_crashed",
        None,
    ]
    assert session.final == {"total": 3}


def test_an_open_that_kills_workers_is_refused():
    with streamproc.local(SCRIPTED) as client, client.session("scripted") as neighbour:
        neighbour.submit(1)
        with pytest.raises(streamproc.HandlerError, match="open killed a worker twice"):
            client.session("scripted", options={"fail": "crash"})
        assert neighbour.submit(1).result()["total"] == 2


def test_samples_from_before_and_after_a_crash_are_not_spliced(pair, gate):
    with streamproc.connect(pair.url) as client, client.session("scripted") as session:
        partials = session.submit({"emit": ["random"] * 2, "gate": gate.path}).partials()
        first = [next(partials), next(partials)]
        pair.kill_worker(session.worker)
        gate.open()
        assert [(each.attempt, each.index) for each in [*first, *partials]] == [
            (0, 0),
            (0, 1),
            (1, 0),
            (1, 1),
        ]


def test_health_tells_the_truth_while_a_worker_is_replaced(serve, editable, gate):
    slow = editable.with_name("slow")
    editable.write_text(
        f"{editable.read_text()}\nos.path.exists({str(slow)!r}) and pass_gate({gate.path!r})\n"
    )
    server = serve(f"scripted={editable}:Scripted")
    assert server.get("/healthz")[0] == 200
    slow.touch()
    server.kill_worker()
    gate.wait_until_reached()
    assert server.get("/healthz")[0] == 503
    gate.open()
    server.wait_until_ready()
    assert server.get("/healthz")[0] == 200


def test_streams_get_an_error_when_no_worker_can_start_and_the_server_recovers(serve, editable):
    (weights := editable.with_name("weights")).touch()
    editable.write_text(
        f"{editable.read_text()}\nassert os.path.exists({str(weights)!r}), 'the weights are gone'\n"
    )
    server = serve(f"scripted={editable}:Scripted")
    with streamproc.connect(server.url, reconnect_for=1) as client:
        session = client.session("scripted")
        weights.unlink()
        server.kill_worker()
        with pytest.raises(streamproc.Unavailable, match="the weights are gone"):
            session.submit(1).result()
        assert "next try in 1 s" in eventually(lambda: "in 1 s" in server.log and server.log)
        weights.touch()
        server.wait_until_ready()
        assert client.call("scripted", 1)["total"] == 1


def test_a_hung_worker_is_replaced_and_the_frame_to_blame_fails(serve):
    server = serve(SCRIPTED, "--max-call-seconds", 1)
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        outcomes = list(session.outcomes([1, {"seconds": 1000}, 1]))
    assert isinstance(outcomes[1].error, streamproc.WorkerCrashed)
    assert session.final == {"total": 2}
    assert "scripted.py" in server.log  # where it hung


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="reads /proc")
def test_no_worker_outlives_a_killed_server_even_in_a_model_call(serve, gate):
    server = serve(SCRIPTED, "--workers", 2)
    pids = [worker["pid"] for worker in server.status()["workers"]]
    with streamproc.connect(server.url, reconnect_for=0) as client:
        future = client.session("scripted").submit({"gate": gate.path})
        gate.wait_until_reached()
        assert all(map(alive, pids))
        server.kill()
        eventually(lambda: not any(map(alive, pids)))
        with pytest.raises(streamproc.Unavailable):
            future.result()


def test_a_drain_moves_streams_with_no_frame_lost(pair, stack):
    sessions = open_all(stack, stack.enter_context(streamproc.connect(pair.url)), 4)
    runs = [session.map([1] * 300) for session in sessions]
    first = [next(run) for run in runs]
    replayed = pair.status()["handlers"]["scripted"]["replayed_frames"]
    assert cli("drain", sessions[0].worker, "--server", pair.url).returncode == 0
    for run in runs:
        assert [result["total"] for result in run] == list(range(2, 301))
    assert first[0]["pid"] not in [worker["pid"] for worker in pair.status()["workers"]]
    assert pair.status()["handlers"]["scripted"]["replayed_frames"] == replayed


def test_a_drain_rolls_out_new_code_and_keeps_the_old_worker_if_that_is_broken(serve, editable):
    server, code = serve(f"scripted={editable}:Scripted"), editable.read_text()
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        assert session.submit(1).result()["greeting"] == "hello"
        editable.write_text(code.replace('"hello"', '"howdy"'))
        assert cli("drain", "scripted-0", "--server", server.url).returncode == 0
        result = session.submit(1).result()
        assert (result["greeting"], result["total"]) == ("howdy", 2)
        editable.write_text("def broken(:")
        failed = cli("drain", "scripted-0", "--server", server.url)
        assert (failed.returncode, "SyntaxError" in failed.stderr) == (1, True)
        assert session.submit(1).result()["pid"] == result["pid"]
        assert [worker["state"] for worker in server.status()["workers"]] == ["ready"]


def test_a_drain_waits_for_a_stream_that_cannot_move(serve):
    server = serve(SCRIPTED, "--set", "scripted.recoverable=false")
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        pid = session.submit(1).result()["pid"]
        assert server.get("/v1/workers/scripted-0/drain", "POST")[0] == 202
        assert [result["pid"] for result in session.map([1] * 50)] == [pid] * 50
        assert server.status()["workers"][0]["state"] == "draining"
    server.wait_until_ready()
    assert server.status()["workers"][0]["pid"] != pid


def test_sigterm_finishes_what_was_accepted(serve, gate):
    server = serve(SCRIPTED)
    with streamproc.connect(server.url) as client, client.session("scripted") as session:
        future = session.submit({"add": 1, "gate": gate.path})
        gate.wait_until_reached()
        os.kill(server.process.pid, signal.SIGTERM)
        eventually(lambda: server.get("/healthz")[0] == 503)
        with pytest.raises(streamproc.ShuttingDown):
            client.session("scripted")
        gate.open()
        assert future.result()["total"] == 1
        with pytest.raises(streamproc.ShuttingDown):
            session.submit(1).result()
    assert server.process.wait() == 0


@pytest.mark.parametrize("recoverable", [True, False])
@pytest.mark.slow
def test_a_state_of_200_mb_holds_up_no_neighbour(serve, stack, gate, recoverable):
    server = serve(f"large={SCRIPTED_FILE}:Large", "--set", f"large.recoverable={recoverable}")
    client = stack.enter_context(streamproc.connect(server.url))
    neighbour = stack.enter_context(client.session("large", options={"megabytes": 1}))
    large = stack.enter_context(client.session("large", options={"megabytes": 200}))
    future = large.submit({"write": 7, "checkpoint": True, "gate": gate.path})
    if recoverable:
        gate.wait_until_reached()
    assert list(neighbour.map({"write": 1} for _ in range(20))) == [[2**20, b"\1"]] * 20
    gate.open()
    future.result()
    if recoverable:
        server.kill_worker()
    assert large.submit({}).result() == [200 * 2**20, b"\7"]


def test_large_frames_replay_intact_while_their_memory_is_reused(pair, stack):
    def frames(number):
        return ({"echo": bytes([number, seq]) * 200_000, "add": 1} for seq in range(120))

    sessions = open_all(stack, stack.enter_context(streamproc.connect(pair.url)), 2)
    runs = [session.outcomes(frames(number)) for number, session in enumerate(sessions)]
    for seq, outcomes in enumerate(zip(*runs, strict=True)):
        assert [outcome.result == outcome.frame["echo"] for outcome in outcomes] == [True, True]
        if seq == 50:
            pair.kill_worker()
    assert [session.close() for session in sessions] == [{"total": 120}] * 2


def test_generations_share_batches_again_after_one_kill(serve, stack):
    server = serve(SCRIPTED)
    client = stack.enter_context(streamproc.connect(server.url))
    futures = [stack.enter_context(client.session("scripted")).submit({"spin": True}) for _ in range(8)]

    def totals():
        (worker,) = server.status()["workers"]
        return worker["batches"], worker["items"]

    eventually(lambda: totals()[1] > 4 * totals()[0])
    server.kill_worker()
    server.wait_until_ready()
    before = totals()
    batches, items = eventually(lambda: totals()[0] > before[0] + 200 and totals())
    assert (items - before[1]) / (batches - before[0]) > 7
    for future in futures:
        future.cancel()
