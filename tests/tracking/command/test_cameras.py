"""`track` with a camera that nobody attends."""

import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import av
import pytest

from tests.servers import PATIENCE, eventually
from tests.tracking.peers import lose_sessions, rows
from tests.tracking.scenes import SQUARES


def test_it_waits_for_a_camera_that_is_down_and_never_shows_its_password(track, camera, tmp_path):
    began, url = time.time(), camera.url.replace("//", "//admin:secret@") + "?token=secret"
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(track, url, "--out", tmp_path / "out", "--frames=10")
        refused = [camera.refused.acquire(timeout=PATIENCE) for _ in range(3)]
        camera.up.set()
        status, printed = run.result()
    assert all(refused) and status == 0 and f"{camera.url}: " in printed.err and "waiting" in printed.err
    assert f"{camera.url} is connected" in printed.err
    (path,) = (tmp_path / "out").iterdir()
    assert path.name == "gate.jsonl" and "secret" not in printed.err + path.read_text()
    assert rows(path) and all(began <= row["wall_time"] <= time.time() for row in rows(path))


@pytest.mark.parametrize(("seconds", "words"), [(0, "cannot read"), (0.1, "gave up after 0.1 s")])
def test_it_gives_up_when_told_to(track, camera, seconds, words):
    status, printed = track(camera.url, "--retry-for", seconds)
    assert status == 1 and words in printed.err.splitlines()[-1]


def test_an_earlier_run_s_files_are_never_overwritten(track, camera, tmp_path):
    camera.up.set()
    recording, kept = (tmp_path / "clip.ts").rename(tmp_path / "gate.ts"), {}
    for source in camera.url, camera.url, camera.url, recording:
        status, printed = track(source, "--out", tmp_path / "out", "--frames=5", "--render")
        files = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
        assert status == 0 and files.items() > kept.items() and len(files) == len(kept) + 2
        assert all(str(path) in printed.err for path in files.keys() - kept.keys())
        kept = files


@pytest.mark.slow
def test_counts_and_ids_outlast_a_session_and_a_kill_leaves_a_video(serve, camera, tmp_path):
    camera.up.set()
    server, results = serve(SQUARES), tmp_path / "gate.jsonl"
    command = [sys.executable, "-m", "streamproc", "track", camera.url, "--server", server.url]
    command += ["--line=door=60,0,60,60", "--zone=all=0,0,1,0,1,1,0,1", "--out", tmp_path, "--render"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: any(row["counts"]["door"]["in"] for row in rows(results)))
            lose_sessions(server, tmp_path)
            first = next(line for line in process.stderr if b"the session was lost" in line).split()[-3][:-1]
            count = len(rows(results))
            eventually(lambda: len(rows(results)) > count + 120)
        finally:
            process.kill()
    written = rows(results)
    ids = [[track["id"] for track in row["tracks"]] for row in written]
    assert int(first) > 1 and min(id for each in ids[count:] for id in each) >= int(first)
    events = Counter(event["type"] for row in written for event in row["events"])
    assert written[-1]["counts"] == {
        "door": {"in": events["in"], "out": events["out"]},
        "all": {"inside": events["enter"] - events["leave"], "entered": events["enter"]},
    }
    assert written[-1]["label_counts"]["door"] == {"red": written[-1]["counts"]["door"]}
    with av.open(tmp_path / "gate.tracked.mp4") as container:
        assert next(container.decode(video=0)).width == 160
