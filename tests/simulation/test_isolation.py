"""Single stories of one stream's trouble, and of what its neighbours are spared."""

import pytest

from streamproc._router.assignment import Assignment
from streamproc._router.limits import Limits
from streamproc._router.log_quota import LogQuota
from streamproc._router.record import StreamName
from tests.simulation.machine import simulate
from tests.simulation.test_scenarios import started
from tests.simulation.world import Setup, World


@pytest.fixture(params=range(4))
def seed(request):
    return request.param


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("where", ["decode", "process", "a batch", "a thread"])
def test_a_camera_that_keeps_killing_workers_is_ended_and_its_neighbours_lose_nothing(seed, where, live):
    with World(Setup(seed, workers=1, decodes=True, background=seed % 2 == 1)) as world:
        camera, *neighbours = started(world, live=live), started(world), started(world)
        for neighbour in neighbours:
            neighbour.send(*["thread", "batch"] * 10)

        for _ in range(1000):
            if not camera.core.done:
                camera.send(f"killer in {where}")
                world.run(10)
                world.now += 0.03
        assert camera.core.done
        world.finish()
        assert not any(world.excuses.values())
    assert "3 of the stream's frames killed or hung a worker" in str(camera.core.error)
    assert [neighbour.outcomes for neighbour in neighbours] == [["result"] * 21] * 2


@pytest.mark.parametrize("killer_first", [False, True])
def test_a_slow_neighbour_does_not_keep_a_killer_from_its_trial(seed, killer_first):
    with World(Setup(seed, workers=1)) as world:
        killer, slow = [started(world), started(world)][:: 1 if killer_first else -1]
        # So that it has frames to replay, and comes to its trial second.
        killer.send("batch")
        world.run_until(lambda: len(killer.outcomes) == 2)
        slow.send("thread")

        def with_endless_threads(condition):
            for process in world.server.living():
                process.host.pools[1].started.clear()
            return condition

        world.run_until(lambda: with_endless_threads(world.server.living()[0].host.pools[1].busy))
        killer.send("killer in process")
        since = world.now
        world.run_until(lambda: with_endless_threads(len(killer.outcomes) == 3))
        assert killer.outcomes[-1] == "worker_crashed" and world.now - since < 10


@pytest.mark.slow
def test_streams_that_wait_for_the_store_at_every_checkpoint_keep_every_promise(monkeypatch):
    monkeypatch.setattr("streamproc._worker.task._CHECKPOINTED_BYTES", 0)
    wait_at, waits = Assignment.wait_at, []
    monkeypatch.setattr(Assignment, "wait_at", lambda stay, position: waits.append(wait_at(stay, position)))
    simulate(examples=60)
    assert len(waits) > 10


def test_one_crash_costs_no_stream_its_threads(seed):
    with World(Setup(seed, workers=1)) as world:
        clients = [started(world) for _ in range(3)]
        for client in clients:
            client.send("thread")

        def all_run_at_once():
            for process in world.server.living():
                threads = process.host.pools[1]
                threads._run = lambda: None
                if len(threads.started) == 3:
                    return process

        world.run_until(all_run_at_once)
        world.crash(all_run_at_once())
        world.run_until(all_run_at_once)


def test_a_frozen_worker_is_unhealthy_has_its_deadlines_answered_and_is_replaced(seed):
    with World(Setup(seed, workers=1)) as world:
        client, (process,) = started(world), world.server.living()
        process.frozen_at = world.now
        client.send("batch", "batch", timeout=1)
        client.send("batch")
        world.run_until(lambda: len(client.outcomes) == 3)
        assert process.alive and world.now < process.frozen_at + 2
        world.run_until(lambda: not world.server.pool.healthy)
        assert process.alive
        world.run_until(lambda: len(client.outcomes) == 4)
        world.finish()
    assert client.outcomes == ["result", "deadline", "deadline", "result"]


def test_a_restore_that_is_refused_as_overloaded_is_tried_again_elsewhere(seed):
    with World(Setup(seed, workers=2)) as world:
        client = started(world)
        home = world.server.homes[client.core.opened.uid]
        home.is_full = home.may_lose_streams = True
        client.send("raising", "batch")
        world.run_until(lambda: len(client.outcomes) == 3)
        assert world.reached["a worker had no room for a state"] == 1
        world.finish()
    assert client.outcomes == ["result", "handler_error", "result"]


def test_an_open_that_is_refused_as_overloaded_may_be_tried_again():
    with World(Setup(workers=1)) as world:
        world.server.living()[0].is_full = True
        client = world.open()
        world.run_until(lambda: client.core.done or client.core.refusal)
        error = client.core.error or client.core.refusal
    assert (error.code, error.retryable, error.retry_after) == ("overloaded", True, 1)


def test_a_frame_that_never_ends_is_cancelled_long_after_its_client_has_gone_and_the_state_is_kept():
    with World(Setup(workers=1)) as world:
        client, (process,) = started(world), world.server.living()
        client.send("thread")
        threads = process.host.pools[1]
        world.run_until(lambda: threads.started)
        threads.started.clear()
        world.clients.remove(client)
        world.cut(client.link, "server")
        world.now += 620
        world.run(100)
        assert world.server.sessions[0].busy
        world.run_until(lambda: not world.server.sessions)
    (record,) = world.store.disk.values()
    assert (record.asleep, record.position) == (True, 2)


def test_full_logs_are_held_against_the_key_that_filled_them():
    logs = LogQuota(Limits(max_log_bytes=1000, window_bytes=100))
    light, small, large = (StreamName(space, "h", id) for space, id in ["la", "ha", "hb"])
    assert logs.weigh({light: 10, small: 300, large: 600}) == []
    assert not logs.are_full_for("h")
    assert logs.weigh({light: 10, small: 300, large: 1600}) == []
    assert [logs.are_full_for(space) for space in ("h", "l", "new")] == [True, False, False]
    assert logs.weigh({light: 10, small: 400, large: 1600}) == [large]
    assert logs.total == 410
