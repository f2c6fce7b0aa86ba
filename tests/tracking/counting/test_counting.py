"""Lines and zones."""

import pickle

import numpy as np
import pytest

import streamproc
from streamproc import BadFrame, BadOptions
from streamproc_tracking._counting.geometry import outside_zone
from tests.tracking.counting.scenes import DOOR, GONE, HANDLER, TILL, count, person, types, walk
from tests.tracking.driving import opened, run, step
from tests.tracking.scenes import Squares, scene


def test_crossings_by_direction_and_label():
    events, last = count(
        walk((200, 400), (200, 200), (200, 400)) + GONE + walk((150, 350), (150, 250), kind=1), lines=DOOR
    )
    assert [(each["type"], each["id"], each["label"]) for each in events] == [
        ("in", 1, "red"),
        ("out", 1, "red"),
        ("in", 2, "blue"),
    ]
    assert events[0].keys() == {"key", "type", "name", "id", "label", "time"} and events[0]["name"] == "door"
    assert events[0]["time"] == pytest.approx(2.3, abs=0.11) and len({each["key"] for each in events}) == 3
    assert last["counts"] == {"door": {"in": 2, "out": 1}}
    assert last["label_counts"] == {"door": {"red": {"in": 1, "out": 1}, "blue": {"in": 1, "out": 0}}}


def test_a_result_has_the_current_places_in_its_own_picture_s_pixels():
    stream = opened(handler := Squares(), lines={"door": [[10, 0], [10, 50]]})
    small, large = (np.zeros((side, side, 3), np.uint8) for side in (60, 120))
    assert step(handler, stream, small)["places"] == {"door": [[10, 0], [10, 50]]}
    till = [[0, 0], [0.5, 0], [0.5, 0.5]]
    step(handler, stream, {"lines": {"door": [[20, 0], [20, 50]]}, "zones": {"till": till}})
    first, last = step(handler, stream, [large, large])
    assert "places" not in first and last["places"] == {"door": [[40, 0], [40, 100]], "till": till}
    assert "places" not in step(handler, stream, {"lines": {}, "zones": {}})


SWAY = [(200, 292), (200, 308)] * 10


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        pytest.param(walk((200, 400), *SWAY, (200, 200)), ["in"], id="sways, and goes on"),
        pytest.param(walk((200, 400), *SWAY, (200, 400)), [], id="sways, and turns back"),
        pytest.param(walk((350, 400), (350, 200), (200, 200), (200, 400)), ["out"], id="round the end"),
        pytest.param(walk((200, 400), (200, 287)) + GONE, ["in"], id="vanishes just past it"),
        pytest.param(walk((200, 400), (200, 305)) + GONE, [], id="vanishes before it"),
        pytest.param(
            walk((200, 400), (200, 320)) + GONE[:8] + walk((200, 280), (200, 200)), ["in"], id="hidden"
        ),
    ],
)
def test_what_counts_as_a_crossing(frames, expected):
    assert types(count(frames, lines=DOOR)[0]) == expected


def test_a_visit_has_one_entry_one_exit_and_its_length():
    sway = [(200, 345), (200, 358)] * 10
    events, last = count(walk((200, 400), *sway, (200, 300)), zones=TILL)
    assert types(events) == ["enter"] and last["counts"] == {"till": {"inside": 1, "entered": 1}}
    events, last = count(walk((50, 300), (350, 300)) + GONE + walk((200, 300), (250, 300)) + GONE, zones=TILL)
    assert types(events) == ["enter", "leave"] * 2 and last["counts"] == {"till": {"inside": 0, "entered": 2}}
    assert [events[1]["seconds"], events[3]["seconds"]] == pytest.approx([4, 1], abs=0.21)


def test_a_zone_need_not_be_convex():
    notched = np.array([[0, 0], [30, 0], [30, 30], [20, 30], [20, 10], [10, 10], [10, 30], [0, 30]], float)
    points = np.array([[5, 20], [15, 20], [25, 10], [15, 5], [-3, 34], [-2, 10], [30, 15]], float)
    for corners in notched, notched[::-1]:
        assert outside_zone(points, corners).tolist() == [0, 5, 0, 0, 5, 2, 0]


def test_places_from_0_to_1_are_fractions_of_the_picture():
    frames = [scene(index) for index in range(30)]
    pixels, _ = count(frames, lines={"gate": [[40, 0], [40, 120]]})
    assert types(pixels) == ["in"] and count(frames, lines={"gate": [[0.25, 0], [0.25, 1]]})[0] == pixels
    with pytest.raises(BadFrame, match="one unit"):
        count(walk((200, 400), (200, 200)), lines={"gate": [[0.25, 0], [0.25, 1]]})
    with pytest.raises(BadFrame, match="one unit"):
        count([{"detections": [[0.1, 0.1, 0.2, 0.3, 0.9, 0]]}], lines=DOOR)


def test_a_frame_changes_the_places_and_names_that_stay_keep_their_counts():
    stream = opened(HANDLER, fps=10, lines=DOOR | {"old": [[0, 10], [10, 10]]})
    count(walk((200, 400), (200, 260)), stream)
    events, last = count([{"lines": {"door": [[100, 200], [300, 200]]}, "zones": TILL}], stream)
    assert types(events) == ["enter"] and len(last["tracks"]) == 1
    assert last["counts"] == {"door": {"in": 1, "out": 0}, "till": {"inside": 1, "entered": 1}}
    events, last = count([frame | {"zones": {}} for frame in walk((200, 260), (200, 150))], stream)
    assert types(events) == ["leave", "in"] and last["counts"] == {"door": {"in": 2, "out": 0}}
    with pytest.raises(BadFrame, match="both a line and a zone"):
        count([{"zones": {"door": TILL["till"]}}], stream)
    assert count([{"lines": {}}], stream)[1].keys() == {"tracks", "ended", "detected"}


def test_a_new_client_can_start_from_old_counts_and_recall_events():
    before = {"door": {"in": 5, "out": 2}, "till": {"inside": 3, "entered": 7}, "gone": {"in": 1}}
    by_label = {"door": {"red": {"in": 4, "out": 2}}, "till": {"blue": {"inside": 3, "entered": 7}}}
    stream = opened(
        HANDLER, fps=10, lines=DOOR, zones=TILL, counts=before, label_counts=by_label, first_id=41
    )
    events, last = count(walk((200, 400), (200, 200)), stream)
    assert last["counts"] == {"door": {"in": 6, "out": 2}, "till": {"inside": 0, "entered": 8}}
    assert last["label_counts"] == {
        "door": {"red": {"in": 5, "out": 2}},
        "till": {"blue": {"inside": 0, "entered": 7}, "red": {"inside": 0, "entered": 1}},
    }
    assert [event["id"] for event in events] == [41] * 3 and count([{"recall": True}], stream)[1][
        "recalled"
    ] == events


def test_a_visit_keeps_its_length_when_time_starts_again():
    times = [500 + n / 10 for n in range(30)] + [n / 10 for n in range(30)]
    frames = [frame | {"time": time} for frame, time in zip(walk((50, 300), (350, 300)), times, strict=True)]
    assert count(frames, zones=TILL)[0][1]["seconds"] == pytest.approx(4, abs=0.31)


def test_each_event_is_checkpointed_and_a_restore_anywhere_gives_the_same():
    frames = walk((200, 400), (200, 200), (200, 330)) + GONE
    expected, events = count(frames, lines=DOOR, zones=TILL)[0], []
    stream = opened(HANDLER, fps=10, lines=DOOR, zones=TILL)
    for number, frame in enumerate(frames):
        stream.state = HANDLER.restore(pickle.loads(pickle.dumps(HANDLER.snapshot(stream.state))))
        stream._checkpoint = False
        events += (new := step(HANDLER, stream, frame)["events"])
        assert stream._checkpoint == bool(new or number == 0)
    assert events == expected and types(events) == ["enter", "in", "leave", "enter", "out", "leave"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lines": {"door": [[0, 0]]}}, "'door' has 1 points"),
        ({"lines": {"door": [0, 0, 5, 5]}}, r"each \[x, y\]"),
        ({"lines": {"door": [[0, 0], [float("nan"), 1]]}}, "finite"),
        ({"lines": {"door": [[3, 3], [3, 3]]}}, "no length"),
        ({"zones": {"till": [[0, 0], [5, 5], [9, 9]]}}, "no area"),
        ({"zones": {"x" * 500: TILL["till"]}}, "1 to 100 characters"),
        ({"lines": {str(n): DOOR["door"] for n in range(40)}}, "limit is 32"),
        ({"lines": DOOR, "zones": {"door": TILL["till"]}}, "both"),
    ],
)
def test_bad_places(options, reason):
    with pytest.raises(BadOptions, match=reason):
        HANDLER.open(**options)
    with pytest.raises(BadFrame, match=reason):
        count([options])


def test_keys_differ_between_sessions():
    with streamproc.local(Squares) as client:
        runs = [run(client, [walk((200, 400), (200, 200))], lines=DOOR)[0] for _ in range(2)]
    assert len({event["key"] for results in runs for result in results for event in result["events"]}) == 2


def test_a_list_cannot_repeat_the_counts_by_label_without_end():
    zones = {f"zone {number}": TILL["till"] for number in range(32)}
    crowd = {"detections": [person(110 + 9 * kind, 300, kind) for kind in range(20)]}
    with streamproc.local("tracking", settings={"model": "none"}) as client:
        session = client.session("tracking", options={"zones": zones})
        assert len(list(session.map([crowd] * 4))[-1]["label_counts"]["zone 0"]) == 20
        with pytest.raises(streamproc.HandlerError, match="over 50,000 events and counts"):
            session.submit([{"detections": []}] * 256).result()


PICTURE = np.zeros((360, 640, 3), np.uint8)


def pictured(frames, picture=PICTURE):
    return [frame | {"image": picture} for frame in frames]


def test_everybody_inside_leaves_when_the_stream_closes():
    frames = [{"detections": [person(150, 300), *[person(250, 300, 1)] * (10 <= n < 25)]} for n in range(31)]
    with streamproc.local(Squares) as client:
        with client.session("squares", options={"zones": TILL, "fps": 10}) as session:
            last = list(session.map(frames))[-1]
        with client.session("squares", options={"lines": DOOR}) as quiet:
            list(quiet.map(frames))
    final = session.final
    assert last["counts"] == {"till": {"inside": 2, "entered": 2}} and quiet.final is None
    assert (final["tracks"], final["ended"], final["counts"]["till"]) == (
        [],
        [1, 2],
        {"inside": 0, "entered": 2},
    )
    assert [(each["type"], each["label"]) for each in final["events"]] == [
        ("leave", "red"),
        ("leave", "blue"),
    ]
    assert [each["seconds"] for each in final["events"]] == pytest.approx([3, 1.5], abs=0.11)


def test_whoever_was_inside_before_an_outage_leaves_at_its_start():
    frames = [{"detections": [person(150, 300)], "time": n / 10} for n in range(21)]
    (_, leave), _ = count([*frames, {"detections": [], "time": 7200}], zones=TILL)
    assert (leave["type"], leave["time"], leave["seconds"]) == ("leave", pytest.approx(2), 2)


def test_a_crossing_in_the_last_frame_is_counted_at_the_close():
    stream = opened(HANDLER, fps=10, lines=DOOR)
    assert count(walk((200, 400), (200, 287)), stream)[0] == []
    assert types(stream.state.end("uid")["events"]) == ["in"]


@pytest.mark.parametrize(
    "change",
    [
        {"zones": {}},
        {"zones": {"other": [[0, 0], [9, 0], [9, 9]]}},
        {"zones": {}, "lines": {"till": DOOR["door"]}},
    ],
)
def test_everybody_inside_leaves_a_zone_that_is_removed(change):
    (enter, leave), _ = count([{"detections": [person(150, 280)]}] * 21 + [change], zones=TILL)
    assert (enter["time"], leave["type"], leave["name"], leave["seconds"]) == (0, "leave", "till", 2)


@pytest.mark.parametrize("edge", [1.02, 1.5])
def test_fractions_may_reach_past_the_picture(edge):
    places = {"zones": {"z": [[-0.05, 0.9], [edge, 0.9], [edge, edge], [-0.05, edge]]}}
    events, _ = count(
        pictured(walk((200, 250), (200, 355))), lines={"l": [[-0.01, 0.8], [edge, 0.8]]}, **places
    )
    assert types(events) == ["out", "enter"]


@pytest.mark.parametrize(
    "corners",
    [
        pytest.param([[400, 700], [1500, 700], [1500, 1080]], id="drawn on a larger picture"),
        pytest.param([[600, 500], [800, 300], [900, 600]], id="off a corner"),
        pytest.param([[1.1, 0], [1.5, 0], [1.5, 1]], id="fractions outside"),
        pytest.param([[0.2, 0.7], [0.8, 0.7], [0.8, 8.5], [2.5, 0.9]], id="a slip in a fraction"),
        pytest.param([[0.5, 0], [0.5, 360]], id="two units"),
        pytest.param([[0.2, 100], [1.02, 100], [1.02, 300]], id="two units, past the edge"),
        pytest.param([[0, 1], [1, 1]], id="along the edge"),
        pytest.param([[0, 500], [640, 500]], id="below"),
    ],
)
def test_a_place_that_could_never_count_is_refused_by_name(corners):
    places = {"lines" if len(corners) == 2 else "zones": {"drive": corners}}
    frames = pictured(walk((200, 340), (200, 250)))
    with pytest.raises(BadFrame, match=r"'drive' could never count.* 640 x 360"):
        count(frames, **places)
    count(frames[:2], stream := opened(HANDLER, fps=10, lines=DOOR))
    with pytest.raises(BadFrame, match="'drive' could never count"):
        count([places], stream)
    assert types(count(frames[2:], stream)[0]) == ["in"]


def test_a_zone_may_be_larger_than_the_picture():
    around = {"all": [[-100, -100], [2000, -100], [2000, 2000], [-100, 2000]]}
    assert types(count(pictured(walk((200, 340), (200, 300))), zones=around)[0]) == ["enter"]


def test_places_in_pixels_stay_on_the_scene_when_the_picture_shrinks():
    frames = pictured(walk((200, 345), (200, 200)))
    small = [
        {"image": PICTURE[::2, ::2], "detections": each["detections"] / np.array([2, 2, 2, 2, 1, 1])}
        for each in frames
    ]
    expected = count(frames, lines=DOOR, zones=TILL)[0]
    assert types(expected) == ["enter", "in", "leave"]
    assert count(frames[:5] + small[5:], lines=DOOR, zones=TILL)[0] == expected
