import concurrent.futures
import contextlib

import numpy as np
import pytest

import streamproc
from streamproc import BadFrame, BadOptions
from streamproc_tracking import Tracking, _handler
from tests.tracking.driving import opened, run, step
from tests.tracking.scenes import Squares, boxes, clip, encode, ids, photo, scene, squares_in


@pytest.fixture(scope="module")
def client():
    with streamproc.local(Squares) as client:
        yield client


def test_a_result_is_in_pixels_and_pixels_per_second(client):
    results = run(client, clip(30), fps=10)
    assert ids(results)[2] == [("red", 1)] and ids(results)[8:] == [[("blue", 2), ("red", 1)]] * 22
    red = next(track for track in results[-1]["tracks"] if track["id"] == 1)
    assert red.keys() == {"id", "label", "score", "box", "velocity"} and results[-1]["ended"] == []
    assert red["box"] == pytest.approx([68, 20, 92, 50], abs=1)
    assert red["velocity"] == pytest.approx([20, 0], abs=2)


def test_a_track_that_leaves_ends_once(client):
    results = run(client, clip(5) + [{"detections": []}] * 40, fps=2)
    assert [ended for result in results for ended in result["ended"]] == [1]


def test_keep_lost_and_start_score_reach_the_tracker(client):
    seen, hidden = [{"detections": [[10, 10, 30, 30, 0.9, 0]]}] * 5, [{"detections": []}] * 40
    assert ids(run(client, seen + hidden + seen, fps=10, keep_lost=5))[-1] == [("red", 1)]
    assert ids(run(client, seen + hidden + seen, fps=10, keep_lost=3))[-1] == [("red", 2)]
    assert ids(run(client, seen, start_score=0.95))[-1] == []


def test_dropped_frames_count_towards_time():
    handler = Squares()
    counted, timed = opened(handler), opened(handler)
    for index in range(0, 18, 3):
        counted.skipped = 2 if index else 0
        results = (
            step(handler, counted, scene(index)),
            step(handler, timed, {"image": scene(index), "time": index / 30}),
        )
        assert results[0] == results[1]


def test_a_time_that_runs_backwards_keeps_the_tracks(client):
    times = [100 + index / 30 if index < 10 else index / 30 for index in range(20)]
    results = run(
        client, [{"image": image, "time": time} for image, time in zip(clip(20), times, strict=True)]
    )
    assert ids(results) == ids(run(client, clip(20)))
    np.testing.assert_allclose(boxes(results[-1]), squares_in(scene(19)) @ np.eye(6, 4), atol=2)


def test_the_same_ids_at_any_batch_size_and_as_lists(tiny_detr):
    frames = [encode(np.roll(photo(), 3 * index, axis=1)) for index in range(16)]
    runs = []
    for size in (1, 4, 8):
        settings = tiny_detr | {"runtime": "torch", "detect.max_size": size, "detect.max_wait": 0.2}
        with streamproc.local("tracking", settings=settings) as client:
            with concurrent.futures.ThreadPoolExecutor(size) as pool:
                runs += pool.map(lambda n: run(client, frames, f"camera-{n}", "tracking"), range(size))
            first, second = run(client, [frames[:8], frames[8:]], handler="tracking")
            runs.append(first + second)
    assert len(runs) == 16 and all(result["tracks"] for result in runs[0][2:])
    for results in runs:
        assert ids(results) == ids(runs[0])
        np.testing.assert_allclose(boxes(results[-1]), boxes(runs[0][-1]), atol=0.05)


def test_cameras_share_the_detectors_calls_and_only_one_notices_its_cut_off_jpeg():
    sizes = []

    class Counting(Squares):
        def find_objects(self, images):
            sizes.append(len(images))
            return super().find_objects(images)

    good = [encode(scene(index), "JPEG") for index in range(10)]
    with streamproc.local(Counting, settings={"detect.max_wait": 60}) as client:
        alone = run(client, good, handler="counting")
        sessions = [client.session("counting", name).__enter__() for name in "abc"]
        clips = [good, [*good[:4], good[4][:-300], *good[4:]], good]
        futures = [
            [session.submit(x) for x in frames] for session, frames in zip(sessions, clips, strict=True)
        ]
        with pytest.raises(BadFrame, match="cut off"):
            futures[1].pop(4).result()
        assert [[future.result() for future in each] for each in futures] == [alone] * 3
    assert sizes[10:] == [3] * 10


def test_classes_and_min_score(client):
    assert ids(run(client, clip(), classes=["blue"]))[-1] == [("blue", 1)]
    assert ids(run(client, clip(), classes=["0"]))[-1] == [("red", 1)]
    assert ids(run(client, clip(), min_score=0.99))[-1] == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"classes": ["Blue"]}, "did you mean 'blue'"),
        ({"classes": ["giraffe"]}, "the classes are red, blue"),
        # Long names are too slow to compare.
        ({"classes": ["a" * 30], "labels": ["a" * 31]}, "^(?!.*did you mean).*the classes are"),
        ({"fps": 0}, "fps"),
        ({"keep_lost": -1}, "keep_lost"),
        ({"min_score": 90}, "min_score"),
        ({"detect_every": 0}, "detect_every"),
        ({"detect_rate": 0}, "detect_rate"),
        ({"labels": ["x" * 1000]}, "1,000 characters"),
        ({"model": "other/model"}, "model"),
    ],
)
def test_bad_options(client, options, reason):
    with pytest.raises(BadOptions, match=reason):
        run(client, clip(1), **options)


def test_detections_alone_need_no_model(client):
    frames = [{"detections": squares_in(scene(index))} for index in range(16)]
    with streamproc.local("tracking", settings={"model": "none"}) as bare:
        assert run(bare, frames, handler="tracking", labels=["red", "blue"]) == run(client, clip())
        assert ids(run(bare, frames, handler="tracking"))[-1] == [("0", 1), ("1", 2)]
        with pytest.raises(BadFrame, match="no detector"):
            run(bare, clip(1), handler="tracking")


def test_detect_every_takes_turns_by_id_and_follows_between():
    calls = []

    class Counting(Squares):
        def find_objects(self, images):
            calls.append(index)
            return super().find_objects(images)

    handler = Counting(detect_every=4)
    streams = [opened(handler, f"camera-{number}") for number in range(40)]
    for index in range(25):
        results = [step(handler, stream, scene(index)) for stream in streams]
    load = np.bincount(calls)
    assert load[0] == 40 and load[1:].sum() == 40 * 6 and load[1:].max() <= 14
    for result in results:
        assert ids([result]) == [[("blue", 2), ("red", 1)]]
        np.testing.assert_allclose(boxes(result)[0], [58, 20, 82, 50], atol=2)


def test_camera_motion_keeps_ids_through_jolts(client):
    ground = np.random.default_rng(0).integers(0, 256, (60, 110, 3), np.uint8).repeat(5, 0).repeat(5, 1)
    frames = [
        {"image": ground[:240, x : x + 320], "detections": [[250 - x, 100, 262 - x, 130, 0.95, 0]]}
        for x in [0] * 5 + [50] * 5 + [100] * 5
    ]
    assert ids(run(client, frames, camera_motion=True))[2:] == [[("red", 1)]] * 13
    assert ids(run(client, frames))[2:] != [[("red", 1)]] * 13


def test_a_checkpoint_goes_with_each_new_id_and_no_other_frame():
    handler, seen = Squares(), set()
    stream = opened(handler)
    for index in range(16):
        stream._checkpoint = False
        fresh = {track["id"] for track in step(handler, stream, scene(index))["tracks"]} - seen
        assert stream._checkpoint == bool(fresh)
        seen |= fresh
    assert seen == {1, 2}


def test_a_users_detector_that_misbehaves():
    class Odd(Tracking):
        def find_objects(self, images):
            return [
                [[np.nan] * 6, [9, 9, 1, 1, 1, 0], [-5, 0, 20, 20, 1, 0]] if len(x) > 1 else [[1]]
                for x in images
            ]

    with streamproc.local(Odd) as client:
        np.testing.assert_allclose(boxes(run(client, clip(3), handler="odd")[-1]), [[0, 0, 20, 20]])
        with pytest.raises(streamproc.errors.HandlerError, match="find_objects must give N x 6"):
            run(client, [scene(0)[:1]], handler="odd")


def test_boxes_from_0_to_1_keep_their_precision_and_are_refused_beside_pixels(client):
    box = [0.1234, 0.4041, 0.1376, 0.4762]
    frame = {"detections": [[*box, 0.9, 0]]}
    np.testing.assert_allclose(boxes(run(client, [frame] * 3)[-1]), [box], atol=1e-5)
    with pytest.raises(BadFrame, match="from 0 to 1"):
        run(client, [frame | {"image": scene(0)}])

    class Fractions(Tracking):
        def find_objects(self, images):
            return [frame["detections"]] * len(images)

    with pytest.raises(ValueError, match="from 0 to 1"):
        step(handler := Fractions(), opened(handler), scene(0))


@pytest.mark.parametrize("start", [0, 1_790_000_000_000])
def test_times_in_milliseconds_are_refused(client, start):
    with pytest.raises(BadFrame, match="milliseconds"):
        run(client, [{"detections": [], "time": start + 33 * index} for index in range(8)])


def test_a_camera_is_as_slow_as_its_fps_says(client):
    frames = [{"detections": [[10, 10, 30, 30, 0.9, 0]], "time": 33 * index} for index in range(8)]
    assert ids(run(client, frames, fps=1 / 33)) == [[("red", 1)]] * 8


def test_a_decoded_frame_gives_its_rgb_image(monkeypatch):
    monkeypatch.setattr("streamproc_tracking._stream.frames._MAX_KEPT_PIXELS", 2 * 160 * 120)
    handler = Squares()
    frames = handler.decode([scene(0)[..., ::-1], encode(scene(1)), encode(scene(2)), {"detections": []}])
    monkeypatch.setattr(handler, "decode", lambda frames: frames)
    step(handler, opened(handler, bgr=True), frames)
    assert all(np.array_equal(frames[n].image, scene(n)) for n in range(3)) and frames[3].image is None


def test_wall_time_is_echoed(client):
    results = run(client, [{"image": scene(0), "wall_time": 1_790_000_000.25}, scene(1)])
    assert results[0]["wall_time"] == 1_790_000_000.25 and "wall_time" not in results[1]
    with pytest.raises(BadFrame, match="wall_time"):
        run(client, [{"image": scene(0), "wall_time": "noon"}])


def test_a_long_list_takes_turns_with_other_streams(monkeypatch):
    monkeypatch.setattr(_handler, "_SECONDS_A_TURN", -1)
    handler = Squares()
    running, answer, waits = handler.process(opened(handler), handler.decode([scene(0)] * 20)), None, []
    with contextlib.suppress(StopIteration):
        while True:
            call = running.send(answer)
            waits.append(len(getattr(call, "items", [])))
            answer = handler.detect.fn(call.items) if waits[-1] else call.fn(*call.args)
    assert waits == [8, 8, 4] + [0] * 19


def test_colours_keep_ids_where_two_meet_unseen_and_turn_back(client):
    def frame(index, pixels):
        image, apart = np.full((120, 320, 3), 60, np.uint8), 3 * abs(index - 20)
        rows = [[148 + side * apart, 30, 172 + side * apart, 90, 0.9, 0] for side in (-1, 1) if apart > 15]
        for row, coat in zip(rows, [(200, 30, 30), (30, 30, 200)], strict=False):
            image[30:90, row[0] : row[2]] = coat
        return {"detections": rows} | ({"image": image} if pixels else {})

    def left_ids(pixels):
        results = run(client, [frame(index, pixels) for index in range(40)], fps=15)
        return [min(result["tracks"], key=lambda track: track["box"])["id"] for result in results[::39]]

    assert left_ids(pixels=True) == [1, 1] and left_ids(pixels=False) == [1, 2]
