"""Motion follows capture time, whatever the camera does with it."""

import numpy as np
import pytest

from tests.tracker.scenes import all_ids, assert_one_id_each, box, run, street

STEADY = np.arange(120) / 30


@pytest.mark.parametrize("seed", range(3))
def test_dropping_two_frames_of_three_switches_no_id(seed):
    frames = street(STEADY, seed)[::3]
    assert_one_id_each(frames, run(frames, STEADY[::3]))


@pytest.mark.parametrize("seed", range(3))
def test_an_uneven_rate_switches_no_id(seed):
    times = STEADY[np.random.default_rng(seed).random(120) < 0.35]
    frames = street(times, seed)
    assert_one_id_each(frames, run(frames, times))


@pytest.mark.parametrize("start", [0.0, 1.8e9])
def test_a_millisecond_of_jitter_changes_no_id(start):
    frames = street(STEADY)
    jittery = run(frames, start + STEADY + np.random.default_rng(0).uniform(-1e-3, 1e-3, 120))
    assert [tracks.ids.tolist() for tracks in jittery] == [tracks.ids.tolist() for tracks in run(frames)]
    assert_one_id_each(frames, jittery)


@pytest.mark.parametrize(
    "times",
    [
        pytest.param(np.where(np.arange(120) == 50, -1000, STEADY), id="one-glitch"),
        pytest.param(STEADY - 500 * np.isin(np.arange(120), [50, 51, 52]), id="three-glitches"),
        pytest.param(STEADY - 3600 * (np.arange(120) >= 50), id="reset"),
        pytest.param(np.where(np.arange(120) == 50, STEADY[49], STEADY), id="repeat"),
        pytest.param(np.zeros(120), id="stuck"),
    ],
)
def test_a_time_that_does_not_advance_does_not_corrupt_the_filter(times):
    frames = street(STEADY)
    for got, expected in zip(run(frames, times), run(frames), strict=True):
        assert got.ids.tolist() == expected.ids.tolist()
        assert got.boxes == pytest.approx(expected.boxes, abs=3)
        assert got.velocities == pytest.approx(expected.velocities, abs=30)


def test_two_frames_in_the_wrong_order_keep_their_ids():
    times = STEADY.copy()
    times[[50, 51]] = times[[51, 50]]
    frames = street(times)
    results = run(frames, times)
    assert_one_id_each(frames, results)
    assert results[-1].velocities == pytest.approx(run(frames)[-1].velocities, abs=30)


def test_a_camera_slower_than_keep_lost_keeps_ids():
    assert all_ids(run([[box(100 + 15 * n), box(600)] for n in range(10)], np.arange(10) * 3.0)) == {1, 2}


@pytest.mark.parametrize("first", [[box(100)], None])
def test_a_long_outage_ends_every_track(first):
    results = run([[box(100)]] * 5 + [first, [box(100)]], [*STEADY[:5], 3600, 3600.03])
    assert results[5].ended == [1]
    assert results[6].ids.tolist() == [2]
