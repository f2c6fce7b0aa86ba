"""A camera's own compressed video in the tracking handler."""

import pickle

import numpy as np
import pytest

import streamproc
from streamproc import BadFrame
from streamproc.media import packets, video
from streamproc.testing import check_handler
from tests.tracking.driving import run
from tests.tracking.scenes import Squares, boxes, ids, scene, write_video

KEYFRAME = 30


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """With B-frames. The squares stop for a while, and then go back."""
    images = [scene(n) for n in [*range(25), *[25] * 25, *range(25, 5, -1)]]
    path = tmp_path_factory.mktemp("packets") / "squares.mp4"
    return write_video(path, images, codec="libx264", pixels="yuv420p", crf="12", group=KEYFRAME)


@pytest.fixture(scope="module")
def frames(path):
    frames = list(packets(path))
    assert [n for n, frame in enumerate(frames) if frame["keyframe"]] == [0, KEYFRAME, 2 * KEYFRAME]
    return frames


@pytest.fixture(scope="module")
def client():
    with streamproc.local(Squares) as client:
        yield client


def test_packets_give_the_tracks_that_their_pictures_give(client, path, frames):
    results, expected = run(client, frames), run(client, video(path, quality=None))
    assert ids(results) == ids(expected) and ids(results)[-1] == [("blue", 2), ("red", 1)]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(boxes(result), boxes(wanted), atol=2)
    assert [result["detected"] for result in results] == [not 26 < n <= 50 for n in range(70)]


def test_only_what_the_detector_sees_is_converted_and_at_its_size(frames):
    shapes = []

    class Small(Squares):
        longest_side = 80

        def find_objects(self, images):
            shapes.extend(image.shape for image in images)
            return super().find_objects(images)

    with streamproc.local(Small, settings={"detect_rate": 5}) as client:
        results = run(client, frames[:25], handler="small")
    assert shapes == [(60, 80, 3)] * 5
    np.testing.assert_allclose(boxes(results[-1])[0], [58, 20, 82, 50], atol=3)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"codec": "vp9"}, "codec"),
        ({"packets": [b"GIF89a"]}, "not h264"),
        ({"packets": [b"\0\0\0\1\x0c\xff\xff"]}, "damaged|cannot be decoded"),
        ({"keyframe": True, "size": [20_000, 20_000]}, "limit"),
    ],
)
def test_a_bad_packet_is_refused_and_ids_go_on_from_the_next_keyframe(client, frames, damage, reason):
    with client.session("squares", options={"detect_rate": 5}) as session:
        futures = [session.submit(frame | damage if n == 26 else frame) for n, frame in enumerate(frames)]
        with pytest.raises(BadFrame, match=reason):
            futures[26].result()
        with pytest.raises(BadFrame, match="keyframe"):
            futures[KEYFRAME - 1].result()
        assert ids([future.result() for future in futures[KEYFRAME:]]) == [[("blue", 2), ("red", 1)]] * 40


def test_packets_in_a_list_are_refused(client, frames):
    with pytest.raises(BadFrame, match="by itself"):
        run(client, [frames[:2]])


def test_the_handler_passes_its_check(frames):
    check_handler(Squares, frames[:44], options={"detect_rate": 5}, tolerance=0)


def test_a_snapshot_names_no_class_of_ours(frames):
    handler = Squares()
    state = handler.restore(handler.snapshot(handler.open()))
    state.decoder = streamproc.media.Decoder()
    state.decoder.decode(frames[0])
    assert b"streamproc" not in pickle.dumps(handler.snapshot(state))


def test_results_through_a_kill_a_drain_and_a_restart_equal_an_undisturbed_runs(
    client, frames, serve, tmp_path
):
    server = serve("tracking=tests.tracking.scenes:Squares", "--state-dir", tmp_path)

    def restart():
        server.kill()
        server.start()

    def drain():
        server.wait_until_ready()
        assert server.get(f"/v1/workers/{server.status()['workers'][0]['id']}/drain", "POST")[0] < 300

    faults, futures = {13: server.kill_worker, 41: drain, 57: restart}, []
    with (
        streamproc.connect(server.url) as remote,
        remote.session("tracking", options={"detect_rate": 5}) as session,
    ):
        for number, frame in enumerate(frames):
            futures.append(session.submit(frame))
            if number in faults:
                futures[-3].result()
                faults[number]()
        assert [future.result() for future in futures] == run(client, frames, detect_rate=5)
