"""Which frames are detected, and where the boxes go in between."""

import functools

import numpy as np
import pytest
from scipy import ndimage

from streamproc_tracking._motion import thumbnails
from tests.tracking.driving import opened, step
from tests.tracking.scenes import Squares, boxes, ids, scene, squares_in

HANDLER = Squares()


def track(frames, live=False, **options):
    stream = opened(HANDLER, live=live, **options)
    return [step(HANDLER, stream, frame) for frame in frames]


def detected(results):
    return [index for index, result in enumerate(results) if result["detected"]]


def pacing(count):
    """A square that turns round every 15 frames."""
    return [scene(abs(index % 30 - 15))[:60] for index in range(count)]


@functools.cache
def ground():
    noise = np.random.default_rng(0).normal(size=(300, 700))
    grey = 110 + 150 * ndimage.gaussian_filter(noise, 1.5)
    return grey.clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2)


def street(x, y=100, pan=0):
    """A mottled red thing on mottled ground, from a camera that has moved right by `pan`."""
    image = ground().copy()
    image[y : y + 48, x : x + 24] = ground()[:48, :24] * (0, 0.5, 1) + (255, 0, 0)
    return image[:240, pan : pan + 320]


def worst_error(frames, results):
    truth = [np.array(squares_in(frame))[0, :4] for frame in frames]
    return max(np.abs(boxes(result)[0] - box).max() for result, box in zip(results, truth, strict=True))


@pytest.mark.parametrize(("fps", "rate", "count"), [(30, 5, 20), (25, 10, 40), (30, 25, 100), (10, 50, 40)])
def test_detect_rate_is_per_second_of_video(fps, rate, count):
    frames = [{"image": x, "time": round(n / fps, 3)} for n, x in enumerate(pacing(4 * fps))]
    results = track(frames, detect_rate=rate)
    assert len(detected(results)) == count
    assert ids(results) == [[("red", 1)]] * len(frames)
    assert not any("warning" in result for result in results)


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param(lambda: pacing(45), id="flat"),
        pytest.param(lambda: [street(150 + 2 * abs(n % 16 - 8), 100 + n) for n in range(45)], id="textured"),
    ],
)
def test_boxes_follow_a_turn_between_detections(frames):
    results = track(frames := frames(), detect_rate=2)
    assert len(detected(results)) == 3 and ids(results) == [[("red", 1)]] * 45
    assert worst_error(frames, results) < 8  # A box that missed the turn would be 30 out.


def test_boxes_follow_a_camera_that_jolts_further_than_their_size():
    frames = [street(200, pan=pan) for pan in [0, 0, 40, 42, 90, 90, 30, 30, 70, 71]]
    for options in {"fps": 10}, {"fps": 30, "camera_motion": True}:
        results = track(frames, detect_every=100, **options)
        assert detected(results) == [0] and worst_error(frames, results) < 3


def test_a_lone_object_on_a_plain_background_is_not_the_camera():
    (red,) = track(pacing(15), detect_rate=5)[-1]["tracks"]
    assert red["velocity"] == pytest.approx([-60, 0], abs=10)


def test_a_list_gives_what_its_frames_give_one_by_one():
    frames = [street(150 + 2 * min(n, 10)) for n in range(30)]
    first, second = track([frames[:13], frames[13:]], detect_rate=5)
    assert first + second == track(frames, detect_rate=5)


def test_a_still_scene_rests_the_detector_until_something_moves():
    noise = np.random.default_rng(0).normal(0, 2, (7, 60, 160, 3))
    still = [(scene(0)[:60] + noise[n % 7]).clip(0, 255).astype(np.uint8) for n in range(73)]
    results = track([*still, scene(1)[:60]], detect_rate=5, fps=10)
    assert detected(results) == [0, 2, pytest.approx(52, abs=1), 73]
    assert ids(results) == [[("red", 1)]] * 74 and not any("warning" in result for result in results)
    assert len(detected(track(still[:10], detect_rate=5, fps=10, skip_still=False))) == 5
    assert len(detected(track(still[:10]))) == 10
    assert len(detected(track(still[:10], skip_still=True))) == 2


def test_in_a_still_scene_one_miss_ends_nothing_and_two_do():
    sees = iter([True, False, True, False, False])

    class Blinking(Squares):
        def find_objects(self, images):
            return super().find_objects(images) if next(sees) else [[]]

    stream = opened(handler := Blinking(), detect_rate=5, fps=5)
    results = [step(handler, stream, scene(0)) for _ in range(95)]
    last = detected(results)[4]
    assert ids(results[:last]) == [[("red", 1)]] * last and ids(results)[-1] == []


def test_no_thumbnail_is_made_where_nothing_needs_one(monkeypatch):
    monkeypatch.setattr(thumbnails, "grey", None)
    assert ids(track(pacing(3)))[-1] == [("red", 1)]
    assert ids(track([{"image": scene(0), "detections": squares_in(scene(0))}], detect_rate=5))[-1]


@pytest.mark.parametrize(("live", "backlog", "count"), [(False, 9, 60), (True, 0, 60), (True, 2, 6)])
def test_only_a_live_stream_that_is_behind_sheds_detections(live, backlog, count):
    stream = opened(HANDLER, live=live)
    stream.backlog = backlog
    results = [step(HANDLER, stream, frame) for frame in pacing(60)]
    assert len(detected(results)) == pytest.approx(count, abs=1) and ids(results) == [[("red", 1)]] * 60


@pytest.mark.parametrize(
    ("options", "backlog", "advice"),
    [
        ({"detect_rate": 1}, 0, "raise detect_rate"),
        ({"detect_every": 10}, 0, "lower detect_every"),
        ({"fps": 1}, 0, "send more frames"),
        ({"live": True}, 3, "lighter model"),
    ],
)
def test_too_few_detections_are_named_in_results_and_once_in_the_log(options, backlog, advice, caplog):
    stream = opened(HANDLER, "gate", **{"fps": 10} | options)
    stream.backlog = backlog
    results = [step(HANDLER, stream, frame) for frame in pacing(50)]
    assert all(advice in result["warning"] for result in results[30:])
    assert caplog.messages == [f"stream 'gate': {results[-1]['warning']}"]


def test_the_warning_ends_with_the_overload_and_an_outage_gives_none():
    stream = opened(HANDLER, live=True, fps=10)
    for stream.backlog, warns in (20, True), (0, False):
        assert ("warning" in [step(HANDLER, stream, frame) for frame in pacing(30)][-1]) == warns
    frames = [{"image": x, "time": n / 10 + 90 * (n > 14)} for n, x in enumerate(pacing(30))]
    assert not any("warning" in result for result in track(frames, detect_rate=5))
