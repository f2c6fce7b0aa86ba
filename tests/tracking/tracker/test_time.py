"""Motion follows capture time, whatever the camera does with it."""

import numpy as np
import pytest

from streamproc import BadFrame
from streamproc_tracking._tracker import Tracker
from tests.tracking.tracker.scenes import all_ids, assert_one_id_each, box, run, street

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


RATES = [0.1, 0.5, 1, 2, 5, 12, 60, 240]


@pytest.mark.parametrize("fps", RATES)
def test_parked_cars_that_are_often_missed_or_mislabelled_are_one_track_each(fps):
    rng = np.random.default_rng(7)
    frames = []
    for _ in range(150):
        cars = [box(x, kind=7 if rng.random() < 0.3 else 2, width=200) for x in (300, 520, 740)]
        cars += rng.normal(0, 2, (3, 6)) * [1, 1, 1, 1, 0.02, 0]
        frames.append(cars[rng.random(3) > 0.2])
    assert all_ids(run(frames, np.arange(150) / fps)) == {1, 2, 3}


@pytest.mark.parametrize("fps", RATES)
def test_movers_keep_their_ids_and_have_their_velocity_at_any_rate(fps):
    # Half a width in a frame, or four widths in a second if that is less.
    speed, rng = min(20 * fps, 160), np.random.default_rng(0)
    times = np.arange(max(30, fps)) / fps
    frames = [[box(speed * time), box(500 - speed * time, 330)] for time in times]
    frames += rng.normal(0, 0.5, (len(times), 2, 6)) * [1, 1, 1, 1, 0, 0]
    results = run(frames, times)
    assert_one_id_each(frames, results)
    assert results[-1].velocities[:, 0] == pytest.approx([speed, -speed], rel=0.1)


def test_a_slow_camera_reports_an_object_that_it_sees_once_and_ends_it_after_six_misses():
    frames = [[box(100)] + [box(900, score=0.75)] * (n == 3) for n in range(12)]
    results = run(frames, np.arange(12) * 10.0)
    assert results[3].ids.tolist() == [1, 2]
    assert [(n, tracks.ended) for n, tracks in enumerate(results) if tracks.ended] == [(10, [2])]


def test_a_keep_lost_that_was_asked_for_holds_on_a_slow_camera_too():
    results = run([[box(100)]] * 3 + [[]] * 3, np.arange(6.0), Tracker(keep_lost=1.5))
    assert [tracks.ended for tracks in results[3:]] == [[], [1], []]


@pytest.mark.parametrize(("before", "after"), [(30, 1), (1, 30), (0.2, 5), (240, 4)])
def test_a_change_of_rate_keeps_the_id_and_the_velocity(before, after):
    times = np.cumsum([1 / before] * 30 + [1 / after] * 30)
    results = run([[box(5 * time)] for time in times], times)
    assert all_ids(results) == {1}
    assert [tracks.velocities[0, 0] for tracks in results[29:]] == pytest.approx([5] * 31, rel=0.15)


@pytest.mark.parametrize("fps", [0.28, 0.7, 1.5, 2.5, 7.5, 10, 25, 60])
@pytest.mark.parametrize("start", [0.0, 0.55, 0.97])
@pytest.mark.parametrize("given", [False, True])
def test_times_in_whole_seconds_give_steady_velocities(fps, start, given):
    times = np.arange(max(40, 6 * fps)) / fps
    frames = [[box(20 * time)] for time in times]
    results = run(frames, np.floor(1.8e9 + start + times), Tracker(fps=fps if given else None))
    assert all_ids(results) == {1}
    speeds = [tracks.velocities[0, 0] for tracks in results[len(results) * 2 // 3 :]]
    assert speeds == pytest.approx([20] * len(speeds), rel=0.15)


def test_the_users_fps_is_the_step_until_whole_seconds_tell_better():
    results = run([[box(3 * n)] for n in range(30)], (7 + np.arange(30)) // 10, Tracker(fps=10))
    assert [tracks.velocities[0, 0] for tracks in results[4:]] == pytest.approx([30] * 26, rel=0.05)


def test_a_gap_in_whole_seconds_is_not_averaged_away():
    times = np.delete(np.arange(120) / 10, range(60, 80))
    results = run([[box(30 * time)] for time in times], np.floor(times), Tracker(keep_lost=5))
    assert all_ids(results) == {1}
    assert [tracks.velocities[0, 0] for tracks in results[55:]] == pytest.approx([30] * 45, rel=0.15)


def refused(times, fps=None):
    tracker, numbers = Tracker(fps=fps), []
    for number, time in enumerate(times):
        try:
            tracker.clock.check([time])
        except BadFrame as error:
            assert "milliseconds" in str(error)
            numbers.append(number)
        else:
            run([[box(100)]], [time], tracker)
    return numbers


@pytest.mark.parametrize("unit", [1e3, 1e6])
def test_unix_times_in_a_finer_unit_are_refused_at_once(unit):
    assert refused(unit * (1.8e9 + STEADY[:3])) == [0, 1, 2]


@pytest.mark.parametrize(("step", "fps"), [(16.7, None), (33, None), (40, 25), (1000, None), (4.17, 240)])
def test_milliseconds_from_any_start_are_refused_from_the_fourth_frame_on(step, fps):
    times = 5000 + step * np.arange(8)
    assert refused(times, fps) == [3, 4, 5, 6, 7]
    with pytest.raises(BadFrame, match="milliseconds"):
        Tracker(fps=fps).clock.check(times.tolist())


@pytest.mark.parametrize(
    ("times", "fps"),
    [
        pytest.param(np.arange(8) * 10.0, None, id="slow"),
        pytest.param(np.arange(8) * 60.0, None, id="round"),
        pytest.param(np.arange(8) * 40.0, 1 / 40, id="as-fps-says"),
        pytest.param(1.8e9 + np.arange(8) * 40.0, None, id="unix"),
        pytest.param([0, 400, 400.1, 440, 480, 520, 560], None, id="outages"),
    ],
)
def test_long_steps_in_seconds_are_not_refused(times, fps):
    assert refused(times, fps) == []
