"""When tracks start, show and end, and what they report."""

import numpy as np
import pytest

from streamproc_tracking._tracker import Tracker
from tests.tracking.tracker.scenes import all_ids, assert_one_id_each, box, plain, run, street


def test_a_track_reports_its_box_score_class_and_velocity():
    frames = [[box(100 + 4 * n, 200 - 2 * n, 0.87, 3)] for n in range(20)]
    last = run(frames)[-1]
    assert (last.ids.tolist(), last.scores.tolist(), last.classes.tolist()) == ([1], [0.87], [3])
    assert last.boxes[0] == pytest.approx(frames[-1][0][:4], abs=0.1)
    assert last.velocities[0] == pytest.approx([120, -60], abs=1)


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize("enters", [30, 31, 32])
def test_a_clear_object_has_a_track_by_its_third_frame_even_beside_a_clearer_one(every, enters):
    frames = [[box(100, score=1.0)] + [box(400 + 5 * n, score=0.8)] * (n >= enters) for n in range(36)]
    results = run([None if n % every else rows for n, rows in enumerate(frames)])
    assert all(tracks.ids.tolist() == [1, 2] for tracks in results[enters + 2 :])


def test_a_middling_box_seen_once_takes_no_id():
    tracker = Tracker()
    results = run([[box(100)] + [box(500, score=0.78)] * (n == 10) for n in range(20)], tracker=tracker)
    assert all_ids(results) == {1}
    assert tracker.next_id == 2


def test_a_faint_box_keeps_a_track_but_starts_none():
    frames = [[box(100 + 3 * n, score=0.15 if 10 <= n < 25 else 0.9), box(600, score=0.2)] for n in range(30)]
    results = run(frames)
    assert all(tracks.ids.tolist() == [1] for tracks in results)
    assert results[24].scores[0] == 0.15


@pytest.mark.parametrize("usual", [0.55, 0.95, 80.0])
def test_thresholds_follow_the_detectors_scores(usual):
    late = [box(400, score=0.9 * usual), box(700, score=0.6 * usual)]
    results = run([[box(100, score=usual)] + late * (n >= 10) for n in range(20)])
    assert results[-1].boxes[:, 0].round().tolist() == [80, 380]


def test_start_score_lets_a_faint_detector_start_tracks():
    frames = [[box(100 + n, score=0.3)] for n in range(30)]
    assert all_ids(run(frames)) == set()
    assert all(tracks.ids.tolist() == [1] for tracks in run(frames, tracker=Tracker(start_score=0.25)))


def test_an_object_keeps_its_id_behind_something_for_a_second():
    results = run([[] if 20 <= n < 50 else [box(100 + 5 * n)] for n in range(60)])
    assert [tracks.ids.tolist() for tracks in results] == [[1]] * 20 + [[]] * 30 + [[1]] * 10


def test_a_track_rides_out_a_blink_then_hides_then_ends_once():
    frames = [[box(900)] + [box(100 + 5 * n)] * (n < 20) for n in range(60)]
    results = run(frames, tracker=Tracker(keep_lost=0.45))
    assert [len(tracks.ids) for tracks in results] == [2] * 27 + [1] * 33
    assert results[22].boxes[:, 0].min() == pytest.approx(80 + 5 * 22, abs=0.5)
    assert [(n, tracks.ended) for n, tracks in enumerate(results) if tracks.ended] == [(33, [1])]


@pytest.mark.parametrize("after", [0, -10])
def test_a_sudden_stop_or_turn_keeps_the_id(after):
    assert all_ids(run([[box(100 + 10 * min(n, 40) + after * max(n - 40, 0))] for n in range(60)])) == {1}


def test_an_object_that_moves_its_own_width_per_frame_is_one_track():
    assert all_ids(run([[box(40 * n)] for n in range(20)])) == {1}


def test_frames_without_the_detector_coast_and_count_no_miss():
    results = run([[box(100 + 2 * n)] if n % 60 == 0 or n < 10 else None for n in range(130)])
    assert all(tracks.ids.tolist() == [1] and not tracks.ended for tracks in results)
    assert results[119].boxes[0] == pytest.approx(box(338)[:4], abs=1)


def test_a_second_box_on_an_object_is_no_second_track():
    frames = [[box(100 + n), box(103 + n, score=0.85), box(101 + n, score=0.85, kind=2)] for n in range(20)]
    assert all_ids(run(frames)) == {1}


def test_a_rider_and_a_bicycle_are_two_tracks():
    frames = [[box(100 + 5 * n), box(100 + 5 * n, 220, kind=1)] for n in range(20)]
    assert sorted(run(frames)[-1].classes) == [0, 1]


@pytest.mark.parametrize("turn_back", [False, True])
def test_classes_that_meet_do_not_swap_ids(turn_back):
    gaps = [6 * (abs(n) if turn_back else -n) for n in range(-20, 20)]
    frames = [[box(300 - gap, kind=0), box(300 + gap, kind=1)] for gap in gaps]
    last = run(frames)[-1]
    assert (last.ids.tolist(), last.classes.tolist()) == ([1, 2], [0, 1])
    assert last.boxes == pytest.approx(np.array(frames[-1])[:, :4], abs=2)


def test_a_lost_track_does_not_go_to_another_class():
    frames = [[box(100)]] * 10 + [[]] * 20
    assert run([*frames, [box(105, kind=0)]])[-1].ids.tolist() == [1]
    assert run([*frames, [box(105, kind=1)]])[-1].ids.tolist() == [2]


def test_a_label_may_flicker_on_a_slow_camera():
    assert all_ids(run([[box(100 + n, kind=n % 2)] for n in range(10)], np.arange(10.0))) == {1}


def test_a_flickering_label_neither_splits_a_track_nor_shows():
    results = run(
        [[box(100 + 8 * n, kind=7 if n in (1, 3) or (n > 6 and n % 5 > 2) else 2)] for n in range(60)]
    )
    assert all((tracks.ids.tolist(), tracks.classes.tolist()) == ([1], [2]) for tracks in results)


def test_labels_that_flicker_in_a_crowd_keep_their_ids():
    rng = np.random.default_rng(1)
    frames = street(np.arange(120) / 30)
    for rows in frames:
        rows[:, 5] = rng.random(8) < 0.3
    assert_one_id_each(frames, run(frames))


def test_a_label_outlasts_a_spell_of_another_and_gives_way_to_one_that_lasts():
    results = run([[box(100, kind=int(n >= 300))] for n in range(410)])
    assert all_ids(results) == {1}
    assert [results[n].classes[0] for n in (345, 409)] == [0, 1]


def test_the_order_of_the_boxes_changes_nothing():
    frames = street(np.arange(40) / 30)
    shuffled = [np.random.default_rng(n).permutation(rows) for n, rows in enumerate(frames)]
    assert list(map(plain, run(shuffled))) == list(map(plain, run(frames)))


def test_boxes_may_be_fractions_of_the_image():
    frames = street(np.arange(40) / 30)
    small = [rows / [1920, 1080, 1920, 1080, 1, 1] for rows in frames]
    for got, expected in zip(run(small), run(frames), strict=True):
        assert got.ids.tolist() == expected.ids.tolist()
        assert got.boxes * [1920, 1080, 1920, 1080] == pytest.approx(expected.boxes)
        assert got.velocities * [1920, 1080] == pytest.approx(expected.velocities)


def test_of_two_who_dance_close_together_the_one_behind_stays_behind():
    rng, never_swapped = np.random.default_rng(0), 0
    for _ in range(20):
        gaps, hops = [*range(26, 6, -2), *rng.uniform(-6, 6, 30)], rng.normal(0, 3, 40)
        # Their scores, which barely differ, say which box each track took.
        frames = [[box(-gap, hop), box(gap, hop + 2, 0.89)] for gap, hop in zip(gaps, hops, strict=True)]
        never_swapped += all(tracks.scores.tolist() == [0.9, 0.89] for tracks in run(frames))
    assert never_swapped >= 15


def test_appearance_tells_apart_two_who_changed_places_unseen():
    red, blue = np.eye(2, dtype=np.float32)
    pair = np.array([box(100), box(145)])

    def ids_afterwards(before, after):
        tracker = Tracker()
        for n in range(6):
            tracker.update(pair, n / 30, appearance=before)
        tracks = Tracker.restore(tracker.snapshot()).update(pair, 1.2, appearance=after)
        return tracks.ids[tracks.boxes[:, 0].argsort()].tolist()

    assert ids_afterwards(np.array([red, blue]), np.array([blue, red])) == [2, 1]
    assert ids_afterwards(np.array([red, blue]), None) == [1, 2]
    assert ids_afterwards(None, np.array([blue, red])) == [1, 2]


@pytest.mark.parametrize("score", [0.9, 0.5])
def test_somebody_of_whom_a_wall_hides_two_thirds_keeps_their_id(score):
    frames = [
        [[80 + 2 * n, 150, 120 + 2 * n, *([183, score] if 30 <= n < 100 else [250, 0.9]), 0]]
        for n in range(130)
    ]
    assert all(tracks.ids.tolist() == [1] for tracks in run(frames))
