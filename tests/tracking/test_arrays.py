import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

import streamproc
from streamproc_tracking import to_arrays
from tests.tracking.tracker.scenes import box


def test_a_result_becomes_arrays():
    track = {"id": 4, "label": "car", "score": 0.5, "box": [1, 2, 3, 4], "velocity": [5, 6]}
    arrays = to_arrays({"tracks": [track], "ended": [2, 3]})
    assert len(arrays) == 1
    assert (arrays.ids.tolist(), arrays.labels.tolist(), arrays.scores.tolist()) == ([4], ["car"], [0.5])
    assert (arrays.boxes.tolist(), arrays.velocities.tolist()) == ([[1, 2, 3, 4]], [[5, 6]])
    assert arrays.ended.tolist() == [2, 3]


def test_no_tracks_keep_their_shapes_and_types():
    arrays = to_arrays({"tracks": [], "ended": []})
    assert (arrays.boxes.shape, arrays.velocities.shape, arrays.ids.dtype) == ((0, 4), (0, 2), np.int64)


def test_it_loads_no_torch():
    code = "import sys; from streamproc_tracking import to_arrays; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_line_crossing_example_counts_each_way():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "line_crossing.py"))

    def scene(n):  # Two go right, one goes left, and one stops short of the line.
        rows = [
            box(300 + 5 * n, 100),
            box(250 + 6 * n, 250),
            box(520 - 5 * n, 400),
            box(min(300 + 3 * n, 370), 550),
        ]
        return {"detections": np.array(rows if n >= 3 else []).reshape(-1, 6)}

    with (
        streamproc.local("tracking", settings={"model": "none"}) as client,
        client.session("tracking", "street") as session,
    ):
        assert example["count_crossings"](session.map(map(scene, range(50))), 400, 0, 400, 700) == (2, 1)
