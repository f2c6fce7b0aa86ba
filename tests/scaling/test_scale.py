import os

import streamproc
from tests.scaling.traffic import TALLY, traffic, workers
from tests.servers import cli, eventually


def scale(server, count, handler="tally"):
    return cli("scale", handler, count, "--server", server.url)


def test_scaling_up_and_down_evens_the_load_and_loses_nothing(serve):
    server = serve(TALLY, "--device=cpu")
    with traffic(server.url, 7) as running:
        grown = scale(server, 3)
        assert sorted(int(line.split()[4]) for line in grown.stdout.splitlines()[1:]) == [2, 2, 3]
        running.advance()
        pids = workers(server, "pid")
        assert scale(server, 2).returncode == 0
        assert sorted(workers(server, "streams")) == [3, 4]
        (gone,) = set(pids) - set(workers(server, "pid"))
        assert not os.path.exists(f"/proc/{gone}")

        # Orders that overtake each other: the last one counts.
        for count in (4, 1, 3, 1, 2):
            assert server.get(f"/v1/handlers/tally/scale?workers={count}", "POST")[0] == 202
        eventually(lambda: sorted(workers(server, "streams")) == [3, 4])
    assert server.status()["handlers"]["tally"]["replayed_frames"] == 0


def test_the_same_count_evens_out_what_a_crash_left_and_a_restart_gets_its_new_share(serve, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    server = serve(TALLY, "--device=cpu")
    assert scale(server, 2).returncode == 0
    with streamproc.connect(server.url) as client, traffic(server.url, 4):
        server.kill_worker("tally-0")
        server.wait_until_ready()
        assert workers(server, "streams") == [0, 4]
        assert client.call("tally", "where")["OMP_NUM_THREADS"] == str(
            max(1, len(os.sched_getaffinity(0)) // 2)
        )
        assert scale(server, 2).returncode == 0
        assert workers(server, "streams") == [2, 2]


def test_a_worker_that_cannot_start_is_reported_and_can_be_taken_back(serve, tmp_path):
    server = serve(TALLY, "--device=cpu", f"--set=tally.refuse_if={tmp_path / 'full'}")
    (tmp_path / "full").touch()
    with traffic(server.url, 2):
        refused = scale(server, 2)
        assert refused.returncode == 1 and "the model does not fit" in refused.stderr
        assert scale(server, 1).returncode == 0
        assert workers(server, "id") == ["tally-0"]
        assert server.status()["handlers"]["tally"]["start_error"] is None


def test_refusals_change_nothing_and_shrinking_keeps_each_device_in_use(serve):
    server = serve(TALLY, "--device=cuda:0,cuda:1", "--workers=3", "--set=tally.max_streams=1")
    assert workers(server, "device") == ["cuda:0", "cuda:1", "cuda:0"]
    with streamproc.connect(server.url) as client:
        _first, middle, _last = (client.session("tally") for _ in range(3))
        assert "needs 3 workers, not 2" in scale(server, 2).stderr
        assert "from 1 to" in scale(server, 0).stderr
        assert "this server has: tally" in scale(server, 2, "nothing").stderr
        assert workers(server, "state") == ["ready"] * 3
        middle.close()
        assert workers(server, "streams") == [1, 0, 1]
        assert scale(server, 2).returncode == 0
        assert workers(server, "device") == ["cuda:0", "cuda:1"]
        assert workers(server, "streams") == [1, 1]
