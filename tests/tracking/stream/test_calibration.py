"""What a detector's scores mean, and the unit of a stream's times, are found from the stream itself."""

import pickle
from time import time as now

import numpy as np
import pytest

from streamproc import BadFrame
from tests.tracking.counting.scenes import HANDLER, count, filmed, types
from tests.tracking.driving import opened, step
from tests.tracking.scenes import Squares, scene

GATE = {"gate": [[400, 0], [400, 400]]}


def walker(time, score=0.9, lane=0):
    return [100 + 80 * time, 20 + 120 * lane, 140 + 80 * time, 120 + 120 * lane, score, 0]


@pytest.mark.parametrize("fps", [2, 15])
@pytest.mark.parametrize("usual", [0.05, 0.15, 0.35])
def test_a_faint_detector_s_objects_are_counted_and_its_noise_is_not(fps, usual):
    random = np.random.default_rng(1)

    def boxes(time):
        x = random.uniform(0, 900)
        people = [
            walker(time - 2 * n, usual * random.uniform(0.9, 1.1), n) for n in range(3) if time >= 2 * n
        ]
        return [*people, [x, 380, x + 40, 480, usual / 3, 0]]

    events, last = count(filmed(boxes, 9, fps), lines=GATE)
    assert types(events) == ["in"] * 3 and [each["id"] for each in last["tracks"]] == [1, 2, 3]


def test_a_supplied_faint_box_is_tracked_even_if_it_stands_still():
    assert len(count(filmed(lambda _: [walker(0, 0.3)], 1, 10))[1]["tracks"]) == 1


def test_noise_in_an_empty_scene_starts_no_track():
    random = np.random.default_rng(0)

    def boxes(_):
        scattered = [
            [x, y, x + 40, y + 100, random.uniform(0.1, 0.35), 0] for x, y in random.uniform(0, 900, (3, 2))
        ]
        return [*scattered, walker(0, 0.18)]

    count(filmed(boxes, 30, 15), stream := opened(HANDLER))
    assert stream.state.tracker.next_id == 1


def test_faint_boxes_start_no_track_once_the_detector_has_shown_high_scores():
    last = count(filmed(lambda time: [walker(time, 0.9 if time < 1 else 0.3, 2 * (time >= 1))], 6, 10))[1]
    assert last["tracks"] == []


@pytest.mark.parametrize(("default", "score"), [(0.1, 0.3), (0.9, 0.3), (0.9, 0.7)])
@pytest.mark.parametrize("moves", [False, True])
def test_a_model_s_faint_box_is_an_object_only_if_it_moves(default, score, moves):
    class Faint(Squares):
        def find_objects(self, images):
            return [
                np.array(rows[:1]) * [1, 1, 1, 1, score / 0.95, 1] for rows in super().find_objects(images)
            ]

    stream = opened(handler := Faint())
    handler._default_min_score = default
    results = [step(handler, stream, scene(index * moves)) for index in range(30)]
    assert len(results[-1]["tracks"]) == moves


def refused(times, boxes, wall_times=None, **options):
    """The numbers of the frames that are refused. The state is restored before each."""
    stream, numbers = opened(HANDLER, **options), []
    for number, (time, frame) in enumerate(zip(times, boxes, strict=True)):
        stream.state = HANDLER.restore(pickle.loads(pickle.dumps(HANDLER.snapshot(stream.state))))
        try:
            step(
                HANDLER, stream, frame | {"time": float(time), "wall_time": wall_times and wall_times[number]}
            )
        except BadFrame as error:
            assert "milliseconds" in str(error) and "fps" in str(error)
            numbers.append(number)
    return numbers


@pytest.mark.parametrize("fps", [240, 100, 1000 / 30, 25, 2])
@pytest.mark.parametrize("start", [0, 1.7e9])
@pytest.mark.parametrize("given", [False, True])
def test_milliseconds_are_refused_at_any_rate_and_from_any_start(fps, start, given):
    frames = filmed(lambda time: [walker(time)], max(1, 10 / fps), fps)
    numbers = refused(
        [round(start + 1000 * each["time"]) for each in frames], frames, fps=fps if given else None
    )
    assert numbers == list(range(numbers[0], len(frames))) and numbers[0] <= max(6, 0.5 * fps)


def test_a_stream_goes_on_once_its_times_are_corrected():
    frames = filmed(lambda time: [walker(time)], 1, 100)
    numbers = refused([each["time"] * (1000 if n < 60 else 1) for n, each in enumerate(frames)], frames)
    assert numbers[-1] == 59


@pytest.mark.parametrize("seconds", [5, 60])
def test_a_slow_camera_is_not_refused(seconds):
    times = [1.7e9 + seconds * n for n in range(150)]
    parked = filmed(lambda time: [walker(0), walker(2 * (time // 20), lane=2)], 150, 1, noise=2)
    assert refused(times, parked) == []
    crawling = filmed(lambda time: [walker(time / 40)], 150, 1)
    assert refused(times, crawling, fps=1 / seconds) == refused(times, crawling, wall_times=times) == []
    assert refused([now() + seconds * n for n in range(150)], crawling) == []
