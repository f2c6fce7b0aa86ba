"""Small objects that move further than their own size in a frame."""

import numpy as np
import pytest

from tests.tracking.tracker.scenes import all_ids, assert_one_id_each, box, run


def ball(x, y=300.0, size=10.0):
    return box(x, y, width=size, height=size)


def jittered(frames, pixels=0.4):
    return frames + np.random.default_rng(0).normal(0, pixels, np.shape(frames)) * [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("fps", [5, 30, 240])
@pytest.mark.parametrize("step", [8, 15, 40, 150])
@pytest.mark.parametrize("rests", [0, 20, 20.6])
def test_a_ball_keeps_its_id_and_gains_its_velocity(fps, step, rests):
    flown = [step * max(0, n - rests) for n in range(45)]
    results = run(jittered([[ball(0.8 * far, -0.6 * far)] for far in flown]), np.arange(45) / fps)
    assert all(tracks.ids.tolist() == [1] for tracks in results[int(rests) + 4 :])
    assert all_ids(results) == {1}
    assert results[-1].velocities[0] == pytest.approx([0.8 * step * fps, -0.6 * step * fps], rel=0.1)


@pytest.mark.parametrize("gravity", [0.5, 2, 4])
def test_a_bouncing_ball_is_one_track(gravity):
    flights = [(n + 0.4) % 25 for n in range(100)]
    frames = [[ball(25 * n, 900 - gravity * t * (25 - t) / 2)] for n, t in enumerate(flights)]
    results = run(jittered(frames))
    assert all_ids(results) == {1}
    assert sum(len(tracks.ids) for tracks in results) >= 90


def test_a_fast_ball_survives_missed_frames():
    assert all_ids(run([[ball(35 * n)] * (n % 7 < 5) for n in range(50)])) == {1}


def test_balls_that_fly_at_once_keep_apart():
    frames = [[ball(30 * n, 300), ball(40 + 45 * n, 360), ball(150 - 35 * n, 440)] for n in range(30)]
    results = run(frames)
    assert_one_id_each(frames, results)
    assert sorted(results[-1].velocities[:, 0]) == pytest.approx([-1050, 900, 1350], rel=0.02)


def test_an_object_that_appears_as_another_vanishes_is_not_that_one():
    results = run([[ball(100 if n < 10 else 160)] for n in range(20)])
    assert results[-1].ids.tolist() == [2]
    assert results[-1].velocities[0] == pytest.approx([0, 0])
