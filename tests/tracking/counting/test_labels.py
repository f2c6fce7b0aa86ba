"""An object is counted under the label that its track has voted for."""

import pytest

from tests.tracking.counting.scenes import HANDLER, count, filmed, types
from tests.tracking.driving import opened, step
from tests.tracking.scenes import Squares, scene

PLACES = {
    "labels": ["car", "truck", "bus"],
    "lines": {"road": [[400, 0], [400, 360]]},
    "zones": {"yard": [[0, 0], [900, 0], [900, 360], [0, 360]]},
}


def vehicle(kinds, fps):
    return filmed(
        lambda time: [[60 * time, 100, 120 + 60 * time, 180, 0.9, kinds(round(time * fps))]], 10, fps
    )


@pytest.mark.parametrize("fps", [2, 15])
@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param(lambda n: n % 4 == 0, id="one in four"),
        pytest.param(lambda n: n < 2, id="the first two"),
        pytest.param(lambda n: n < 4, id="the first four"),
        pytest.param(lambda n: n % 60 >= 45, id="in spells"),
        pytest.param(lambda n: [0, 1, 0, 2, 0, 1, 2][n % 7], id="among three"),
    ],
)
def test_a_car_that_is_sometimes_called_a_truck_is_a_car(fps, kinds):
    as_car = {"road": {"car": {"in": 1, "out": 0}}, "yard": {"car": {"inside": 1, "entered": 1}}}
    for classes in None, ["car"]:
        assert count(vehicle(kinds, fps), classes=classes, **PLACES)[1]["label_counts"] == as_car
    last = count(vehicle(kinds, fps), classes=["truck"], **PLACES)[1]
    assert last["tracks"] == [] and last["label_counts"] == {"road": {}, "yard": {}}
    assert last["counts"] == {"road": {"in": 0, "out": 0}, "yard": {"inside": 0, "entered": 0}}


def test_a_wrong_label_in_the_first_frames_reaches_no_event():
    frames = vehicle(lambda n: n < 2, 10)
    assert [(each["type"], each["label"]) for each in count(frames, **PLACES)[0]] == [
        ("enter", "car"),
        ("in", "car"),
    ]
    assert count(frames, classes=["truck"], **PLACES)[0] == []


def test_a_vote_that_changes_after_the_entry_is_told_in_the_leave():
    frames = vehicle(lambda n: n < 10, 10) + [{"detections": []}] * 20
    enter, _, leave = count(frames, **PLACES)[0]
    assert (enter["label"], leave["label"], leave["entered_as"]) == ("truck", "car", "truck")
    events, _ = count(frames, classes=["truck"], **PLACES)
    assert types(events) == ["enter", "leave"] and events[1]["withdrawn"]


def test_classes_that_are_not_asked_for_take_no_ids_and_set_no_threshold():
    def boxes(time):
        return [
            [10, 10, 60, 60, 0.95, 0],
            [200, 10, 260, 60, 0.95, 2],
            *[[400, 10, 420, 30, 0.5, 1]] * (time > 0.5),
        ]

    stream = opened(HANDLER, classes=["1"])
    results = [
        step(HANDLER, stream, frame) for frame in filmed(boxes, 2, 10, noise=0) + [{"detections": []}] * 60
    ]
    assert [each["id"] for each in results[19]["tracks"]] == [1]
    assert [id for result in results for id in result["ended"]] == [1]


def test_boxes_that_are_carried_between_detections_do_not_vote():
    class WrongAtFirst(Squares):
        def find_objects(self, images):
            return [[[*rows[0][:5], index == 0]] for rows in super().find_objects(images)]

    stream, labels = opened(handler := WrongAtFirst(), detect_rate=2), []
    for index in range(31):
        labels += [each["label"] for each in step(handler, stream, scene(index))["tracks"]]
    assert labels == ["blue"] * 30 + ["red"]
