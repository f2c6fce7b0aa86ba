"""A stop, whenever it lands, changes no result in a replay."""

import pytest

from tests.simulation.world import Setup, World


@pytest.mark.parametrize("seed", range(20))
def test_stopped_frames_keep_every_promise_through_roll_backs(seed):
    with World(Setup(seed, snapshot_frames=50)) as world:
        client = world.open()
        for _ in range(12):
            client.send("batch", "emit", "plain", "raising")
            for _ in range(4):
                world.run(world.random.randrange(15))
                for pending in list(client.core._window.in_flight)[:1]:
                    client.core.stop(pending.reply)
        world.finish()
