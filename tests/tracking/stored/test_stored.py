"""What earlier releases stored opens whole, and carries on. The files here are never made again."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from streamproc_tracking._tracker import Tracker
from tests.tracking.driving import opened, step
from tests.tracking.peers import LINE, Track, rows
from tests.tracking.scenes import Squares, boxes, ids, scene
from tests.tracking.tracker.scenes import box, run

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("tracker-1.json", lambda data: Tracker.restore(json.loads(data))),
        ("tracker-1.pickle", pickle.loads),
    ],
)
def test_a_tracker_s_version_1_snapshot_carries_on(name, load):
    # Taken after frame 29 of this scene. The second object was last seen in frame 19.
    saved = (HERE / name).read_bytes()
    frames = [[box(100 + 5 * n), box(900 - 3 * n, 400, kind=2), box(50, 700)] for n in range(30, 35)]
    results = run(frames, np.arange(30, 35) / 30, load(saved))
    assert all(tracks.ids.tolist() == [1, 2, 3] for tracks in results)
    assert results[0].classes.tolist() == [0, 2, 0]
    assert results[0].velocities == pytest.approx(np.array([[150, 0], [-90, 0], [0, 0]]), abs=1)
    coasted = load(saved).predict(1.0)
    assert coasted.ids.tolist() == [1]
    assert coasted.boxes[0] == pytest.approx(box(250)[:4], abs=0.1)


def test_a_handler_s_version_1_snapshot_carries_on():
    def arrays(value):
        return np.array(value["array"], value["dtype"]) if "dtype" in value else value

    handler = Squares()
    stream = opened(handler)
    stream.state = handler.restore(json.loads((HERE / "handler-1.json").read_text(), object_hook=arrays))
    results = [step(handler, stream, scene(index)[..., ::-1]) for index in range(10, 14)]
    assert ids(results) == [[("blue", 2), ("red", 1)]] * 4
    np.testing.assert_allclose(boxes(results[-1])[0], [36, 20, 60, 50], atol=2)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_handler_s_version_2_snapshot_carries_on_with_its_video_lines_and_zones(order):
    saved = pickle.loads((HERE / "handler-2.pickle").read_bytes())
    last_look = saved["snapshot"]["last_look"]
    last_look["thumbnail"] = last_look["thumbnail"].copy(order)
    stream = opened(handler := Squares())
    stream.state = handler.restore(saved["snapshot"])
    assert not saved["frames"][0]["keyframe"] and [each["type"] for each in saved["events"]] == [
        "in",
        "enter",
    ]
    assert step(handler, stream, {"recall": True})["recalled"] == saved["events"]
    results = [step(handler, stream, frame) for frame in saved["frames"]]
    assert ids(results) == ids(saved["results"])
    np.testing.assert_allclose(boxes(results[-1]), boxes(saved["results"][-1]), atol=1)
    events, expected = ([e for each in some for e in each["events"]] for some in (results, saved["results"]))
    assert [each["type"] for each in events] == ["leave", "out"]
    assert events == [pytest.approx(each, abs=0.1) for each in expected]
    for field in "counts", "label_counts":
        assert results[-1][field] == saved["results"][-1][field]


def test_a_site_s_version_1_state_delivers_its_backlog_and_counts_on(server, camera, tmp_path):
    shutil.copy(HERE / "site-1.sqlite", tmp_path / "site.sqlite")
    waiting, delivered = rows(HERE / "site-1.jsonl"), tmp_path / "late.jsonl"
    (site := tmp_path / "site.toml").write_text(
        f'[cameras.gate]\nsource = "{camera.url}"\n{LINE}\n[receivers.late]\nfile = "late.jsonl"\n'
    )
    camera.up.set()
    with Track(site, "--server", server.url) as track:
        track.until(lambda: len(rows(delivered)) > len(waiting))
    *old, new = rows(delivered)[: len(waiting) + 1]
    assert old == waiting and sum(new["counts"].values()) == len(waiting) + 1
