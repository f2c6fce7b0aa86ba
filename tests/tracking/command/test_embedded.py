import json
import os
import signal
import socket
import subprocess
import sys

import av
import numpy as np
import pytest

from tests.tracking.models import save_yolo
from tests.tracking.scenes import clip, encode, scene, write_video

pytestmark = pytest.mark.slow

TRACK = [sys.executable, "-m", "streamproc", "track"]


def track(*args, cwd=None):
    return subprocess.run([*TRACK, *map(str, args)], capture_output=True, text=True, cwd=cwd)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def model(tmp_path):
    """Always sees a car at 40, 40 to 80, 80 of a 160 x 120 image, and a person to its right."""
    table = [[16, 24, 32, 40, 0.9, 1], [40, 24, 56, 40, 0.9, 0]]
    return "--set=model=" + save_yolo(tmp_path / "model.onnx", table, {0: "person", 1: "car"})


def test_embedded_and_served_agree_and_equal_names_stay_apart(serve, tiny_detr, tmp_path):
    sources = []
    for folder, count in ("left", 8), ("right", 12):
        (tmp_path / folder).mkdir()
        sources.append(write_video(tmp_path / folder / "gate.mp4", [scene(index) for index in range(count)]))
    server = serve("tracking", *(f"--set=tracking.{key}={value}" for key, value in tiny_detr.items()))
    ways = {
        "here": [f"--set={key}={value}" for key, value in tiny_detr.items()],
        "there": ["--server", server.url],
    }
    for name, flags in ways.items():
        done = track(*sources, "--out", tmp_path / name, "--detect-every=2", *flags)
        assert done.returncode == 0, done.stderr
    for name, count in ("gate.jsonl", 8), ("gate-2.jsonl", 12):
        here = rows(tmp_path / "here" / name)
        assert [row["frame"] for row in here] == list(range(1, count + 1)) and here[-1]["tracks"]
        assert here == rows(tmp_path / "there" / name)


def test_mot_files_and_a_rendered_video(model, tmp_path):
    times = [0, 40, 80, 300, 340, 1000]
    source = write_video(tmp_path / "gate.mp4", [scene(0)[:119]] * 6, milliseconds=times)
    done = track(source, model, "--out", tmp_path, "--format=mot", "--render", "--classes=car", "--frames=5")
    assert done.returncode == 0 and "5 frames, 1 IDs" in done.stderr
    last = np.loadtxt(tmp_path / "gate.txt", delimiter=",")[-1]
    assert last[:7] == pytest.approx([5, 1, 40, 40, 40, 40, 0.9], abs=0.5)
    with av.open(tmp_path / "gate.tracked.mp4") as container:
        pictures = list(container.decode(video=0))
    assert [round(1000 * picture.time) for picture in pictures] == times[:5]
    drawn = np.abs(pictures[-1].to_ndarray(format="rgb24").astype(int) - scene(0)).max(-1) > 60
    assert (
        drawn[79:81, 45:75].any(axis=0).all() and not drawn[66:75, 45:75].any() and not drawn[:, 130:].any()
    )


def test_a_damaged_image_is_reported_and_the_rest_are_tracked(model, tmp_path):
    for number, image in enumerate([*clip(4), encode(scene(4), "JPEG")[:-300], *clip(6)], start=1):
        (tmp_path / f"frame{number}.png").write_bytes(image)
    done = track(tmp_path, model)
    assert [json.loads(line)["frame"] for line in done.stdout.splitlines()] == [1, 2, 3, 4, *range(6, 12)]
    assert done.returncode == 1 and "frame 5: the image is cut off" in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("name", ["a.jsonl", "a.tracked.mp4"])
def test_a_full_disk_gets_one_line(model, tmp_path, name):
    source = write_video(tmp_path / "a.mp4", [scene(index) for index in range(40)])
    (tmp_path / name).symlink_to("/dev/full")
    done = track(source, model, "--out", tmp_path, "--render")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and f"{name}: No space left" in done.stderr


def test_detections_are_tracked_with_no_model(tmp_path):
    lines = [f"{frame},-1,{10 + 3 * frame},20,30,60,0.9\n" for frame in range(1, 21) if frame != 9]
    (tmp_path / "det.txt").write_text("".join(lines))
    done = track("--detections", tmp_path / "det.txt", "--fps=10", "--out", tmp_path / "out", "--format=mot")
    assert done.returncode == 0, done.stderr
    table = np.loadtxt(tmp_path / "out/det.txt", delimiter=",")
    assert set(table[:, 1]) == {1} and table[-1, :6] == pytest.approx([20, 1, 70, 20, 30, 60], abs=1)


def test_ctrl_c_leaves_a_video_that_plays(model, tmp_path):
    folder = tmp_path / "long"
    folder.mkdir()
    (folder / "0.png").write_bytes(encode(scene(0)))
    for number in range(1, 3000):
        (folder / f"{number}.png").hardlink_to(folder / "0.png")
    (tmp_path / "long.jsonl").symlink_to("/dev/stdout")
    command = [*TRACK, folder, model, "--out", tmp_path, "--render"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test run in the background ignores SIGINT, and its children would too.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode and "Traceback" not in errors
    with av.open(tmp_path / "long.tracked.mp4") as container:
        assert 0 < len(list(container.decode(video=0))) < 3000


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ("", "give a source"),
        ("gone.mp4", "gone.mp4: No such file"),
        ("a.mp4 det.txt", "cannot read det.txt"),
        ("a.mp4 --render", "--render needs --out"),
        ("a.mp4 --out det.txt", "cannot make the folder det.txt"),
        ("a.mp4 --set model=./gone", "no model folder ./gone"),
        ("a.mp4 a.mp4 --set model=model.onnx --classes cars", "did you mean 'car'"),
        ("a.mp4 --set model=none", "no detector"),
        ("a.mp4 --server ws://127.0.0.1:{port}", "127.0.0.1:{port}"),
        ("--detections det.txt --format mot --out .", "would overwrite det.txt"),
    ],
)
def test_bad_input_gets_one_line(model, tmp_path, args, reason):
    write_video(tmp_path / "a.mp4", [scene(0)] * 3)
    (tmp_path / "det.txt").write_text("1,-1,0,0,5,5,1\n")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        port = refusing.getsockname()[1]
        done = track(*args.format(port=port).split(), cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode and reason.format(port=port) in line and not done.stdout
