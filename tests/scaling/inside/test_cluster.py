"""A head that runs no workers, and two nodes. The tests share them, and the last one destroys a node."""

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import streamproc
from streamproc._links import pipe
from streamproc._links.ray import actor
from streamproc._protocol import link
from tests.engine.worker.test_fairness import frame, opening
from tests.scaling.cluster import Cluster
from tests.scaling.traffic import TALLY, traffic, workers
from tests.servers import Server, cli, eventually


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder that only the server's machine has."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def cluster(private):
    # Ray takes a node's word for its GPUs.
    node = {"num_cpus": 2, "num_gpus": 1}
    with contextlib.closing(Cluster({"head": {"num_cpus": 0}, "a": node, "b": node}, private)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def server(cluster):
    flags = ["--cpus-per-worker=0.25", "--gpus-per-worker=0.5", "--silence-seconds=2"]
    server = Server(TALLY, "--ray", cluster.address, *flags)
    yield server
    server.kill()
    print(server.log)


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def ended(*pids):
    return not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_workers_are_spread_over_the_nodes_with_their_shares(server, cluster):
    assert sorted(workers(server, "node")) == ["a", "b"]
    assert all(worker["pid"] in cluster.nodes[worker["node"]].pids() for worker in server.status()["workers"])
    with streamproc.connect(server.url) as client:
        where = client.call("tally", "where")
    assert where == {"device": "cuda:0", "CUDA_VISIBLE_DEVICES": "0", "OMP_NUM_THREADS": "1"}
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_large_and_small_frames_keep_their_order(server):
    frames = [os.urandom(size) for size in [5_000_000, 1, 300_000, 10] * 5]
    with streamproc.connect(server.url) as client, client.session("tally") as session:
        assert list(session.map(frames)) == frames


def test_a_relay_runs_only_so_far_ahead_of_the_server():
    relay, reports, events, sizes = actor.WorkerActor(), pipe.ReportReader(), [], []
    spec = link.Spec("tally", TALLY.partition("=")[2], threads=1)
    assert relay.start(importlib.metadata.version("streamproc"), link.encode(spec), None, ".") is None
    try:
        while not any(type(event) is link.FrameDone for event in events):
            sizes.append(0)
            for item in relay.read():
                if isinstance(item, bytes):
                    sizes[-1] += len(item)
                    events = [event for report in reports.feed(item) for event in report.events]
                    if any(type(event) is link.WorkerReady for event in events):
                        relay.write(pipe.framed([opening(1), frame(1, 0, {"emit_megabytes": 100})]))
                    if any(type(event) is link.FrameDone for event in events):
                        break
    finally:
        relay._process.reap(0)
        relay._socket.close()
    assert sum(sizes) > 100_000_000 and max(sizes) < actor.BYTES_PER_READ + pipe.BUFFER_BYTES


def test_a_call_that_holds_the_gil_is_not_taken_for_a_lost_node(server):
    with streamproc.connect(server.url) as client:
        assert client.call("tally", {"hold_gil": 3}) == 0
    assert workers(server, "restarts") == [0, 0]


def test_scale_fills_the_cluster_says_when_it_is_full_and_shrinks_evenly(server):
    with traffic(server.url, 8):
        refused = cli("scale", "tally", 5, "--server", server.url)
        assert refused.returncode == 1 and "0.25 CPU and 0.5 GPU free" in refused.stderr
        eventually(lambda: sorted(workers(server, "streams")) == [0, 2, 2, 2, 2])
        actors = [parent(pid) for pid in workers(server, "pid") if pid]
        assert cli("scale", "tally", 2, "--server", server.url).returncode == 0
        assert workers(server, "streams") == [4, 4] and sorted(workers(server, "node")) == ["a", "b"]
        eventually(lambda: sum(map(ended, actors)) == 2)


def test_a_node_that_was_cut_off_is_replaced_and_not_heard_when_it_returns(server, cluster, tmp_path):
    gate = tmp_path / "gate"
    with streamproc.connect(server.url) as client, client.session("tally") as session:
        assert session.submit(5).result() == [1, 5]
        (old,) = (worker for worker in server.status()["workers"] if worker["streams"])
        held, behind = session.submit({"gate": str(gate)}), session.submit(7)
        eventually(Path(f"{gate}.reached").exists)
        # All of the node but the worker, which goes on to compute results that are stale by then.
        cluster.nodes[old["node"]].signal(signal.SIGSTOP)
        os.kill(old["pid"], signal.SIGCONT)
        try:
            eventually(lambda: f"node {old['node']} was silent for 2 s" in server.log)
            gate.touch()
            eventually(Path(f"{gate}.{old['pid']}").exists)
        finally:
            cluster.nodes[old["node"]].signal(signal.SIGCONT)
        assert held.result() != old["pid"] and behind.result() == [2, 12]
        eventually(lambda: ended(old["pid"]))
        assert session.submit(1).result() == [3, 13]
    server.wait_until_ready()
    assert old["node"] not in workers(server, "node")


def test_a_killed_actor_is_a_worker_crash_and_none_outlives_a_killed_server(server):
    with traffic(server.url, 4):
        pid = workers(server, "pid")[0]
        os.kill(parent(pid), signal.SIGKILL)
        eventually(lambda: ended(pid) and "its actor was lost" in server.log)
        server.wait_until_ready()
    pids = workers(server, "pid")
    pids += [parent(pid) for pid in pids]
    server.kill()
    eventually(lambda: ended(*pids))


def test_a_cluster_that_is_missing_or_too_small_gets_one_line(cluster):
    for flags, cause in {
        "--ray=127.0.0.1:9": "cannot reach a Ray cluster at 127.0.0.1:9: Connection refused",
        f"--ray={cluster.address} --cpus-per-worker=2.5": "has 2.5 CPU and 1 GPU free",
    }.items():
        ran = cli("serve", TALLY, "--port=0", *flags.split())
        assert ran.returncode == 1 and cause in ran.stderr and ran.stderr.count("\n") == 1, ran.stderr


def test_a_file_reaches_nodes_that_lack_it_and_a_drain_brings_its_current_code(cluster, private, serve):
    (private / "words.py").write_text("WORD = 'old'")
    (private / "say.py").write_text(
        "import streamproc, words\n"
        "class Say(streamproc.Handler):\n"
        "    async def process(self, stream, frame):\n"
        "        stream.state = [*(stream.state or []), words.WORD]\n"
        "        return stream.state, __file__\n"
    )
    server = serve(
        f"{private / 'say.py'}:Say", "--ray", cluster.address, "--device=cpu", "--cpus-per-worker=0.25"
    )
    with streamproc.connect(server.url) as client, client.session("say") as session:
        said, file = session.submit(0).result()
        assert said == ["old"] and Path(file).parent != private
        (private / "words.py").write_text("WORD = 'new'")
        assert cli("drain", "say-0", "--server", server.url).returncode == 0
        assert session.submit(0).result()[0] == ["old", "new"]
    (pid,) = workers(server, "pid")
    actor = parent(pid)
    assert server.stop() == 0
    eventually(lambda: ended(pid, actor))


def test_the_engine_suite(cluster, tmp_path):
    command = [sys.executable, "-m", "pytest", "tests/engine", "-mlinks", "-v", "-pno:cacheprovider"]
    ran = subprocess.run(
        [*command, f"--basetemp={tmp_path}"],
        env=os.environ | {"STREAMPROC_TEST_RAY": cluster.address, "STREAMPROC_DEVICE": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert ran.returncode == 0 and "ray] PASSED" in ran.stdout, ran.stdout


def test_a_node_killed_under_load_loses_and_doubles_no_frame(cluster, serve):
    flags = ["--workers=2", "--device=cpu", "--cpus-per-worker=0.25", "--set=tracking.model=none"]
    server = serve(TALLY, "tracking", "--ray", cluster.address, *flags)
    frames = [
        {"detections": [[10 + n, 10, 60 + n, 110, 0.9, 0], [400 - n, 50, 450 - n, 150, 0.8, 0]]}
        for n in range(120)
    ]
    with (
        streamproc.local("tracking", settings={"model": "none"}) as client,
        client.session("tracking") as session,
    ):
        undisturbed = list(session.map(frames))
    assert len(undisturbed[-1]["tracks"]) == 2

    with (
        traffic(server.url, 8),
        streamproc.connect(server.url) as client,
        client.session("tracking") as first,
        client.session("tracking") as second,
    ):
        futures = [session.submit(frame) for frame in frames[:60] for session in (first, second)]
        futures[40].result()
        on_a = [worker["streams"] for worker in server.status()["workers"] if worker["node"] == "a"]
        assert on_a == [4, 1]
        cluster.nodes["a"].signal(signal.SIGKILL)
        futures += [session.submit(frame) for frame in frames[60:] for session in (first, second)]
        results = [future.result() for future in futures]
        assert results[::2] == results[1::2] == undisturbed
    server.wait_until_ready()
    assert workers(server, "node") == ["b"] * 4
