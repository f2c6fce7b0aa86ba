"""`streamproc bench` against real servers. Nothing here depends on how fast they are."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import streamproc
from streamproc._cli import main
from streamproc._client.remote import _DirectChannel
from tests.servers import ROOT, Server, cli, eventually

pytestmark = pytest.mark.slow

# Long enough for a result even on a crowded machine.
BRIEF = ("--seconds", "1", "--warm-up", "0.05")


class Forgetful(streamproc.Handler):
    """Answers the sleeper's frames with no memory of the earlier ones."""

    async def process(self, stream, frame):
        return frame


class Picky(streamproc.Handler):
    def open(self, *, word: str):
        return word

    async def process(self, stream, frame):
        wanted = [stream.state.encode(), {"word": stream.state}, [1, 2]][stream.seq % 3]
        if (frame.tolist() if isinstance(frame, np.ndarray) else frame) != wanted:
            raise streamproc.BadFrame("not\nthat")


@pytest.fixture(scope="module")
def server():
    server = Server(
        "frames=streamproc._bench.workloads:Frames",
        "sleeper=tests.bench.test_command:Forgetful",
        "picky=tests.bench.test_command:Picky",
    )
    yield server
    server.kill()


def bench(*args, status=0):
    done = cli("bench", *BRIEF, "--format", "jsonl", *args)
    assert done.returncode == status, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_closed_loop_reports_every_figure_and_leaves_no_stream(server):
    one, three = bench("frames", "--server", server.url, "--streams", "1,3")
    assert (one["streams"], three["streams"]) == (1, 3)
    assert three["results"] > 0
    assert (three["wrong"], three["errors"]) == (0, {})
    assert 0 < three["p50_ms"] <= three["p99_ms"]
    assert one["mean_batch"] == {"step": 1}
    assert three["server_cpu_us"] > 0
    eventually(lambda: not any(worker["streams"] for worker in server.status()["workers"]))


def test_wrong_replies_fail_the_command(server):
    done = cli("bench", "sleeper", "--server", server.url, "--streams", "1", *BRIEF)
    assert done.returncode == 1
    assert "WRONG" in done.stdout
    assert "stand-in" in done.stdout


def test_the_users_own_frames_and_options_reach_their_handler(server, tmp_path):
    (tmp_path / "a.txt").write_text("hello")
    (tmp_path / "b.json").write_text('{"word": "hello"}')
    np.save(tmp_path / "c.npy", [1, 2])
    common = ("picky", "--server", server.url, "--streams", "2", "--options", '{"word": "hello"}')
    (measured,) = bench(*common, "--rate", "50", "--frames", *sorted(tmp_path.iterdir()))
    assert measured["results"] > 0
    (measured,) = bench(*common, "--data", "0", status=1)
    assert list(measured["errors"]) == ["bad_frame"]


def test_the_search_starts_a_server_and_stops_at_its_limit():
    *tried, found = bench(
        "sleeper", "--set", "max_streams=2", "--rate", "5", "--latency", "60000", "--streams", "2"
    )
    assert found == {"most_streams": 2}
    assert [(run["streams"], run["verdict"]) for run in tried] == [
        (2, "holds"),
        (4, "overloaded"),
        (3, "overloaded"),
    ]


def test_a_live_overload_gives_drops_and_right_replies():
    (measured,) = bench("sleeper", "--set", "batch_ms=30", "--live", "--rate", "500", "--streams", "2")
    assert measured["dropped"] > 0
    assert measured["wrong"] == 0


def test_a_terminated_bench_stops_its_server(tmp_path):
    (tmp_path / "telling.py").write_text(
        "import os, pathlib, streamproc\n"
        "class Telling(streamproc.Handler):\n"
        "    async def process(self, stream, frame):\n"
        "        print('x' * 100_000)\n"
        "        if stream.seq == 5:\n"
        "            pathlib.Path(__file__).with_name('pid').write_text(str(os.getppid()))\n"
    )
    arguments = [f"t={tmp_path / 'telling.py'}:Telling", "--data=0", "--streams=1", "--seconds=100"]
    with subprocess.Popen([sys.executable, "-m", "streamproc", "bench", *arguments], cwd=ROOT) as process:
        try:
            pid = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        finally:
            process.terminate()
    assert process.returncode == 143
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_server_that_cannot_start_says_why():
    done = cli("bench", "sleeper", "--set", "batch_ms=-1")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("\n") == 1
    assert "cannot be negative" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tracking", "--frames FILE or --data JSON"),
        ("gru --latency 10", "needs --rate"),
        ("gru --rate 0.1", "sends no frame"),
        ("gru --server ws://127.0.0.1:1 --set a=1", "no effect with --server"),
        ("gru --frames missing.jpg", "cannot read missing.jpg"),
        ("gru --data {", "--data is not JSON"),
        ("gru --options []", "JSON object"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause, capsys):
    assert main(["bench", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_only_the_gru_workload_needs_torch():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import streamproc._cli.bench\n"
        "from streamproc._bench.workloads import Frames, Gru, Sleeper\n"
        "Frames(), Sleeper(), Gru()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "SetupError: the gru workload needs torch" in done.stderr


def test_sigterm_is_not_lost_in_a_sockets_callback(monkeypatch):
    get_buffer, signals = _DirectChannel.get_buffer, [signal.SIGTERM]

    def interrupted(socket, hint):
        if signals:
            signal.raise_signal(signals.pop())
        return get_buffer(socket, hint)

    monkeypatch.setattr(_DirectChannel, "get_buffer", interrupted)
    before = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SystemExit, match="143"):
            main(["bench", "sleeper", "--streams=1", *BRIEF])
    finally:
        signal.signal(signal.SIGTERM, before)
