"""What a tracker holds: its own, bounded, and able to move."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamproc_tracking._tracker import Tracker
from tests.tracking.tracker.scenes import NOTHING, box, plain, run, street


def test_resetting_one_cameras_tracker_leaves_anothers_ids_alone():
    frames = [[box(100 * k) for k in range(n // 5 + 1)] for n in range(30)]
    tracker, results = Tracker(), []
    for n, rows in enumerate(frames):
        assert run([[box(50), box(300)]])[0].ids.tolist() == [1, 2]
        results.append(tracker.update(np.array(rows), n / 30))
    assert results[-1].ids.tolist() == [1, 2, 3, 4, 5, 6]
    assert list(map(plain, results)) == list(map(plain, run(frames)))


@pytest.mark.slow
def test_the_snapshots_size_is_flat_over_100_000_frames():
    # Every 100 frames two walkers and a false box come and go.
    visit = [
        np.array([box(5 * n), box(900 - 5 * n, 500)] + [box(50, 900, 0.75)] * (n == 9)) for n in range(20)
    ]
    visit += [NOTHING] * 80
    tracker, sizes, ended = Tracker(), [], 0
    for n in range(100_000):
        ended += len(tracker.update(visit[n % 100], n / 30).ended)
        if n % 1000 == 10:
            sizes.append(len(pickle.dumps(tracker.snapshot())))
    assert ended == tracker.next_id - 1 == 2000
    assert max(sizes) <= sizes[0] + 8  # counters take more bytes as they grow


def test_lost_tracks_are_bounded_however_long_they_may_be_kept():
    tracker = Tracker(keep_lost=1e9)
    frames = [[box(1e4 * k, 1e5 * n) for k in range(100)] for n in range(15)]
    ended = [each for tracks in run(frames, tracker=tracker) for each in tracks.ended]
    assert ended == list(range(1, 401))
    assert len(tracker.snapshot()["tracks"]) == 1100


coordinates = st.one_of(st.floats(0, 60), st.floats(-1e7, 1e7))
sizes = st.one_of(st.floats(20, 40), st.floats(0, 1e7))
scores = st.one_of(st.floats(0.5, 1), st.floats(-1e7, 1e7))
boxes = st.builds(box, coordinates, coordinates, scores, st.integers(0, 2), sizes, sizes)
steps = st.one_of(st.floats(-0.1, 1), st.floats(-1e14, 1e14))


@settings(max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.none() | st.lists(boxes, max_size=5), steps), min_size=1, max_size=12))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_frames_give_sound_tracks_and_a_restored_tracker_gives_the_same(script):
    frames, times = [rows for rows, _ in script], np.cumsum([step for _, step in script])
    copy, started, ended = Tracker(), set(), set()
    for rows, time, tracks in zip(frames, times, run(frames, times), strict=True):
        copy = Tracker.restore(copy.snapshot())
        assert plain(run([rows], [time], copy)[0]) == plain(tracks)
        ids = set(tracks.ids.tolist())
        assert len(ids) == len(tracks.ids)
        assert set(tracks.ended) <= started - ended
        started, ended = started | ids, ended | set(tracks.ended)
        assert not ids & ended
        assert np.isfinite(tracks.boxes).all() and np.isfinite(tracks.velocities).all()
        assert (tracks.boxes[:, 2:] >= tracks.boxes[:, :2]).all()


def test_results_and_snapshots_do_not_change_afterwards():
    tracker, frames = Tracker(), street(np.arange(20) / 30)
    tracks, snapshot = run(frames[:10], tracker=tracker)[-1], tracker.snapshot()
    before = pickle.dumps((tracks, snapshot, frames))
    for each in (tracker, Tracker.restore(snapshot)):
        each.predict(0.32, np.array([[1.1, 0, 5], [0, 1.1, 5]]))
        run(frames[10:], np.arange(10, 20) / 30, each)
    assert pickle.dumps((tracks, snapshot, frames)) == before


@pytest.mark.parametrize("times", [np.arange(60) / 30, np.arange(60) // 7, np.arange(60) ** 1.2])
def test_a_pickled_tracker_carries_on_bit_for_bit(times):
    ball = [box(30 * abs(n - 30.5), 900, width=10, height=10) for n in range(60)]
    frames = [[*rows[n % 3 :], ball[n]] for n, rows in enumerate(street(np.arange(60) / 30))]
    copy = Tracker()
    for rows, time, tracks in zip(frames, times, run(frames, times), strict=True):
        copy = pickle.loads(pickle.dumps(copy))
        assert plain(run([rows], [time], copy)[0]) == plain(tracks)


def test_only_the_best_of_very_many_boxes_are_tracked():
    rows = np.tile(box(0, score=0.7), (200_000, 1))
    rows[:, 0:4:2] += 100 * np.arange(len(rows))[:, None]
    rows[::200, 4] = 0.9
    tracker = Tracker()
    for time in (0, 0.04):
        tracks = tracker.update(rows, time)
        assert tracks.ids.tolist() == list(range(1, 1001))
        assert set(tracks.scores) == {0.9}
    assert len(Tracker().update(rows, 0, max_boxes=1200).ids) == 1200


def test_a_snapshot_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="version 99"):
        Tracker.restore(Tracker().snapshot() | {"version": 99})
