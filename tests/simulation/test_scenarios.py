"""Single stories in the simulated world: limits that the machine leaves alone, and bugs that it found."""

import pytest

from streamproc._router.limits import Limits
from tests.simulation.world import Setup, World


@pytest.fixture(params=range(5))
def seed(request):
    return request.param


def started(world, **options):
    client = world.open(**options)
    client.send("batch")
    world.run_until(lambda: client.outcomes)
    return client


def roll_out(world, **traits):
    """Replace the only worker with one that runs new code."""
    ((slot, old),) = world.server.processes.items()
    world.upgrade(**traits)
    world.drain(slot)
    world.run_until(lambda: world.server.processes[slot] is not old and slot.serving)


def test_a_cancel_of_a_running_frame_rolls_back_and_spares_the_worker(seed):
    with World(Setup(seed, workers=1)) as world:
        client, (process,) = started(world), world.server.living()
        client.send("emit", "batch")
        world.run_until(lambda: process.batch)
        client.cancel(client.unanswered[0])
        while not process.inbox or b"cancelled" not in process.inbox[-1]:
            world.step(frozen=process)
        world.finish()
        assert client.outcomes == ["result", "cancelled", "result"]
        assert world.reached["a roll-back after cancelled"] == 1 and process.alive


def test_an_open_that_arrives_late_does_not_end_the_session(seed):
    with World(Setup(seed)) as world:
        client = started(world)
        world.cut(client.link, "client")
        world.run_until(lambda: client.link)
        (late := client.link).uplink_stalled = True
        late.drop_client_end()
        world.run_until(lambda: client.core.attached)
        late.uplink_stalled = False
        world.run_until(lambda: not late.server_is_on)
        client.send("batch")
        world.finish()
    assert world.reached["a connection ended with superseded"]
    assert (client.outcomes, client.core.error) == (["result"] * 2, None)


def test_a_camera_that_reopens_waits_for_a_server_that_is_still_stopping(seed):
    with World(Setup(seed, stored=False)) as world:
        client = started(world, reopen=True)
        uid = client.core.opened.uid
        world.server.router.wind_down()
        world.run_until(lambda: world.reached["a connection ended with shutting_down"] > 2)
        world.restart(lands=False)
        world.run_until(lambda: client.core.attached)
        assert client.core.opened.uid != uid


def test_reconnecting_does_not_get_frames_past_the_window(seed):
    with World(Setup(seed, workers=1, window=2, snapshot_frames=50)) as world:
        client = started(world)
        client.send(*["batch"] * 19)
        world.run_until(lambda: len(client.outcomes) == 20)
        world.restart(lands=True)
        world.run_until(lambda: world.server.pool.healthy)
        (process,) = world.server.living()
        for _ in range(10):
            while world.step(frozen=process) or not client.core.attached:
                world.now += 0.01
            world.cut(client.link, "client")
        (session,) = world.server.sessions
        assert session._log.next_seq == 3
        world.finish()
    assert client.core.error is None


def test_a_smaller_window_in_new_code_loses_no_outcome(seed):
    with World(Setup(seed, workers=1, window=8)) as world:
        client = started(world)
        roll_out(world, window=1)
        client.link.downlink_stalled = True
        client.send(*["batch"] * 8)
        world.run_until(lambda: not world.step())
        world.cut(client.link, "client")
        world.finish()
    assert (client.outcomes, client.core.error) == (["result"] * 9, None)


def test_code_that_becomes_recoverable_does_not_restart_an_older_stream_from_nothing(seed):
    with World(Setup(seed, recoverable=False)) as world:
        client = started(world)
        busy, idle = sorted(world.server.processes, key=lambda slot: not slot.streams)
        world.upgrade(recoverable=True)
        world.drain(idle)
        world.run_until(lambda: idle.serving)
        world.crash(world.server.processes[busy])
        client.send("batch")
        world.finish()
    assert (client.outcomes, client.core.error.code) == (["result"], "session_lost")


def test_code_that_stops_being_recoverable_says_so_and_keeps_the_snapshot(seed):
    with World(Setup(seed, workers=1)) as world:
        client = started(world)
        roll_out(world, recoverable=False)
        world.run_until(lambda: client.done and not world.step())
    assert "not recoverable" in str(client.core.error)
    assert list(world.store.disk) == [client.core.opened.uid]


def test_a_client_that_never_reads_is_ended_alone(seed):
    with World(Setup(seed, window=16, limits=Limits(max_unread_bytes=200))) as world:
        deaf, neighbour = started(world), started(world)
        deaf.link.downlink_stalled, deaf.link.capacity = True, 1
        deaf.send(*["batch"] * 16)
        neighbour.send("batch")
        world.excuse(deaf.id, "too_large")
        world.run_until(lambda: world.reached["a connection ended with too_large"])
        world.finish()
    assert deaf.core.error.code == "too_large"
    assert (neighbour.outcomes, neighbour.core.error) == (["result"] * 2, None)


def test_the_final_result_survives_a_cut_during_close(seed):
    with World(Setup(seed)) as world:
        client = started(world)
        client.link.downlink_stalled = client.wants_to_end = True
        world.run_until(lambda: client.link.closed)
        assert not world.server.sessions
        world.cut(client.link, "client")
        world.finish()
    assert client.core.final is not None and client.core.error is None


@pytest.mark.parametrize("point", ["in open or restore", "in a snapshot", "in a frame"])
@pytest.mark.parametrize("opened", [False, True])
def test_a_step_that_always_kills_its_worker_ends_in_a_named_error(point, opened):
    with World(Setup(snapshot_frames=2)) as world:
        client = started(world) if opened else world.open()
        world.excuse(client.id, "handler_error", "session_lost", "worker_crashed")
        client.send("batch", "raising", "batch")
        client.wants_to_end = True

        def ended():
            for process in world.server.living():
                process.dies = point
            return client.core.done

        world.run_until(ended)
        world.finish()
    assert "killed a worker twice" in str(client.core.error)


def test_a_release_that_kills_its_worker_does_not_cost_the_final_result():
    with World(Setup(workers=1)) as world:
        client, (process,) = started(world), world.server.living()
        process.dies, client.wants_to_end = "in release", True
        world.run_until(lambda: process not in world.server.living())
        world.finish()
    assert client.core.final is not None and client.core.error is None


def test_a_new_stream_waits_until_the_state_whose_place_it_takes_is_released(seed):
    with World(Setup(seed, workers=1, max_streams=1)) as world:
        old, (process,) = started(world), world.server.living()
        old.send("thread")
        threads = process.host.pools[1]
        world.run_until(lambda: threads.started)
        slow, threads.started = threads.started, {}
        world.abort(old)
        world.run_until(lambda: not world.step())
        new = world.open()
        new.send("batch")
        world.run_until(lambda: not world.step())
        threads.started |= slow
        world.finish()
    assert (new.outcomes, new.core.error) == (["result"], None)


def test_a_close_survives_a_shutdown_in_the_middle_of_a_replay(seed):
    with World(Setup(seed)) as world:
        client = started(world)
        client.wants_to_end = True
        world.restart(lands=True)
        world.run_until(
            lambda: client.core.ending and any(each._attachment.greeted for each in world.server.sessions)
        )
        world.server.router.stopping = True
        world.run_until(lambda: not world.step())
        world.terminate(patience=100)
        world.finish()
    assert client.core.final is not None and client.core.error is None
