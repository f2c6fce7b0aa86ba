import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamproc
from streamproc.media import video
from tests.tracking.scenes import encode, photo, scene, write_video

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_tracks_through_a_killed_worker_equal_an_undisturbed_runs(serve, tiny_detr):
    frames = [encode(np.roll(photo(), 4 * index, axis=1)) for index in range(60)]
    options = {"camera_motion": True, "detect_every": 2}
    with (
        streamproc.local("tracking", settings=tiny_detr) as client,
        client.session("tracking", "gate", options=options) as session,
    ):
        undisturbed = list(session.map(frames))
    assert all(result["tracks"] for result in undisturbed[6:])

    server = serve("tracking", *(f"--set=tracking.{key}={value}" for key, value in tiny_detr.items()))
    first_pid = server.status()["workers"][0]["pid"]
    with (
        streamproc.connect(server.url) as client,
        client.session("tracking", "gate", options=options) as session,
    ):
        futures = [session.submit(frame) for frame in frames[:40]]
        futures[20].result()
        server.kill_worker()
        futures += [session.submit(frame) for frame in frames[40:]]
        assert [future.result() for future in futures] == undisturbed
    assert server.status()["workers"][0]["pid"] != first_pid


@pytest.mark.slow
def test_the_examples(serve, tmp_path):
    dark = np.zeros_like(scene(0))
    path = write_video(
        tmp_path / "a.mkv",
        [*map(scene, range(12)), *[dark] * 12],
        milliseconds=[*range(0, 480, 40), *range(1000, 13000, 1000)],
    )

    def lines(name, *args):
        command = [sys.executable, EXAMPLES / name, path, *args]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    tracked = lines("own_detector.py")
    assert len(tracked) == 24 and "1: [" in tracked[11] and "2: [" in tracked[11] and tracked[-1] == "{}"
    server = serve(f"tracking={EXAMPLES / 'own_detector.py'}:Lights")
    events = [line.partition(" s ")[2] for line in lines("camera_client.py", "--server", server.url)]
    assert events == ["light #1 came", "light #2 came", "light #1 left", "light #2 left"]


@pytest.mark.slow
def test_the_default_detector_finds_the_people_in_real_footage():
    if not (data := os.environ.get("STREAMPROC_DATA")):
        pytest.skip("STREAMPROC_DATA is not set")
    frames = list(itertools.islice(video(Path(data, "video/PETS09-S2L1.avi")), 3))
    with (
        streamproc.local("tracking", settings={"side": 480}) as client,
        client.session("tracking", options={"classes": ["person"]}) as session,
    ):
        found = np.array([track["box"] for track in list(session.map(frames))[-1]["tracks"]])
    truth = np.loadtxt(Path(data, "video/first150/PETS09-S2L1/gt/gt.txt"), delimiter=",")
    truth = truth[truth[:, 0] == 3]
    centres = (found[:, None, :2] + found[:, None, 2:]) / 2
    inside = ((centres > truth[:, 2:4]) & (centres < truth[:, 2:4] + truth[:, 4:6])).all(axis=-1)
    assert len(found) == len(truth) == 3 and inside.any(axis=0).all()
