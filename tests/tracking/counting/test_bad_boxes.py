"""A box that shows too much or too little of an object is not a movement."""

import numpy as np
import pytest

from tests.tracking.counting.scenes import count, filmed, types

RATES = pytest.mark.parametrize("fps", [2, 10, 60])
#: 60 x 160, with its feet at 330, 260.
STANDING = np.array([300, 100, 360, 260, 0.9, 0])


def around(x1, y1, x2, y2):
    """A zone, and a line on each of its sides."""
    corners = [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]
    return {"zones": {"zone": corners}, "lines": {str(n): [corners[n - 1], corners[n]] for n in range(4)}}


def changed(by, when):
    return lambda time: [STANDING + np.array([*by, 0, 0]) * when(time)]


@RATES
@pytest.mark.parametrize(
    "by",
    [
        pytest.param((0, 0, 0, 60), id="too tall"),
        pytest.param((0, 0, 0, 30), id="a little too tall"),
        pytest.param((0, 0, 0, -70), id="too short"),
        pytest.param((0, -60, 0, 0), id="too high"),
        pytest.param((0, 0, 60, 0), id="too wide"),
        pytest.param((-15, -40, 15, 40), id="too large"),
    ],
)
@pytest.mark.parametrize("first", [False, True])
def test_single_bad_boxes_give_no_event(fps, by, first):
    # At 2 frames a second, a first box that is too large looks just like an object that goes away.
    first &= not (fps == 2 and by[0])
    boxes = changed(by, lambda time: round(time * fps) % (2 * fps) == (0 if first else fps + 1))
    assert types(count(filmed(boxes, 4, fps), **around(100, 270, 600, 400))[0]) == []
    events, last = count(filmed(boxes, 4, fps), **around(322, 252, 338, 268))
    assert types(events) == ["enter"] and last["counts"]["zone"]["inside"] == 1


@pytest.mark.parametrize("fps", [5, 30])
def test_a_box_that_is_out_of_place_for_one_detection_gives_no_event(fps):
    boxes = changed((0, 45, 0, 45), lambda time: 1 <= round(time % 2, 3) < 1.19)
    assert types(count(filmed(boxes, 4, fps), **around(100, 270, 600, 400))[0]) == []


@RATES
@pytest.mark.parametrize(
    "hidden",
    [
        pytest.param(lambda time: time % 3 >= 2, id="now and then"),
        pytest.param(lambda time: time % 3 >= 1, id="mostly"),
        pytest.param(lambda time: 1 <= time < 8, id="for long"),
        pytest.param(lambda time: np.clip(3 * np.sin(time - 1), 0, 1), id="gradually"),
        pytest.param(lambda time: np.clip(np.sin(time - 1), 0, 1), id="over a second"),
    ],
)
def test_somebody_whose_legs_are_hidden_stays_where_they_are(fps, hidden):
    events, last = count(filmed(changed((0, 0, 0, -75), hidden), 9, fps), **around(200, 235, 500, 350))
    assert types(events) == ["enter"] and last["counts"]["zone"] == {"inside": 1, "entered": 1}


def test_a_shopkeeper_who_paces_behind_a_long_counter_never_leaves():
    def boxes(time):
        x = 600 + 500 * np.sin(time / 8)
        return [[x - 30, 100, x + 30, 260 if time < 2 else 190, 0.9, 0]]

    assert types(count(filmed(boxes, 200, 3), zones=around(0, 235, 1300, 350)["zones"])[0]) == ["enter"]


def test_somebody_who_passes_a_row_of_obstacles_keeps_their_height():
    def boxes(time):
        x, y = 100 + 80 * time, 260 + 30 * time
        return [[x - 30, y - 160, x + 30, y - 70 * (time > 1 and time % 2 > 0.5), 0.9, 0]]

    events, _ = count(filmed(boxes, 16, 10), lines={str(y): [[0, y], [2000, y]] for y in range(300, 700, 50)})
    assert types(events) == ["out"] * 8


@RATES
def test_somebody_first_seen_with_hidden_legs_crosses_nothing_when_they_show(fps):
    boxes = changed((0, 0, 0, -75), lambda time: time % 3 < 1)
    assert types(count(filmed(boxes, 10, fps), **around(200, 235, 500, 350))[0]) == ["enter"]


@RATES
def test_somebody_who_walks_behind_an_obstacle_stays_in_the_zone_and_crosses_there(fps):
    def boxes(time):
        x = 100 + 80 * time
        return [[x - 30, 100, x + 30, 190 if 250 < x < 450 else 260, 0.9, 0]]

    places = {"zones": around(0, 235, 800, 350)["zones"], "lines": {"door": [[350, 235], [350, 350]]}}
    assert types(count(filmed(boxes, 7, fps), **places)[0]) == ["enter", "in"]


def perspective(feet, horizon):
    height = 160 * (feet - horizon) / (300 - horizon)
    return [330 - height * 0.19, feet - height, 330 + height * 0.19, feet, 0.9, 0]


MOVES = {
    "down": lambda gone: [300, 140 + gone, 360, 300 + gone, 0.9, 0],
    "up": lambda gone: [300, 140 - gone, 360, 300 - gone, 0.9, 0],
    "up, with hidden legs": lambda gone: [300, 140 - gone, 360, 300 - gone - 60 * (gone > -60), 0.9, 0],
    "nearer to a high camera": lambda gone: perspective(300 + gone, -500),
    "nearer to a level camera": lambda gone: perspective(140 + 160 * np.exp(gone / 400), 140),
    "away from a level camera": lambda gone: perspective(140 + 160 * np.exp(-gone / 400), 140),
    "in at the top": lambda gone: [310, max(gone - 60, 0), 350, 300 + gone, 0.9, 0],
}


@RATES
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("at", [2.02, 2.3])
def test_a_real_crossing_is_counted_once_and_within_half_a_second(fps, move, at):
    frames = filmed(lambda time: [MOVES[move](120 * (time - at))], 3.6, fps)
    (event,), _ = count(frames, lines={"door": [[0, 300], [640, 300]]})
    # Under a level camera feet move slowly, so they pass the margin later.
    assert 0 <= event["time"] - at <= 0.5 + (1 / fps if "level" in move else 0)


@RATES
def test_somebody_who_has_stood_still_is_counted_when_they_set_off(fps):
    frames = filmed(changed((0, 1, 0, 1), lambda time: 120 * max(time - 5, 0)), 7, fps)
    (event,), _ = count(frames, lines={"door": [[0, 290], [640, 290]]})
    assert 0 <= event["time"] - 5.25 <= 0.5


@RATES
def test_a_bad_box_does_not_carry_somebody_on_who_has_just_stopped(fps):
    def boxes(time):
        feet = 385 - 80 * max(3 - time, 0)
        return [[270, feet - 180, 330, feet + 60 * (round(time * fps) == 3 * fps + 1), 0.9, 0]]

    assert count(filmed(boxes, 5, fps), **around(100, 400, 600, 700))[0] == []


def test_a_fast_car_is_counted_in_a_zone_that_it_passes_in_three_frames():
    frames = filmed(lambda time: [[900 * time, 100, 900 * time + 120, 180, 0.9, 0]], 1.5, 30)
    assert types(count(frames, zones=around(700, 0, 790, 400)["zones"])[0]) == ["enter", "leave"]


@RATES
def test_a_box_that_is_seen_once_enters_no_zone(fps):
    frames = filmed(lambda time: [STANDING] * (round(time * fps) == fps), 8, fps)
    assert count(frames, **around(200, 235, 500, 350))[0] == []
