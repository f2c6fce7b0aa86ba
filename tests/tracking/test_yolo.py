import numpy as np
import pytest

import streamproc
from streamproc import SetupError
from streamproc_tracking import Tracking
from streamproc_tracking._yolo import YoloDetector
from tests.tracking.models import save_yolo
from tests.tracking.scenes import photo

NAMES = {0: "person", 1: "car", 2: "dog"}
CELLS = 8 * 8 + 4 * 4 + 2 * 2
# Centre, size and a score for each class, in the 64 x 64 input: a car, the same as a dog, and a person.
FOUND = np.array([[16, 32, 16, 8, 0, 0.9, 0], [16.2, 32, 16, 8, 0, 0, 0.8], [48, 30, 8, 12, 0.85, 0.1, 0]])
TABLE = np.concatenate([FOUND, np.zeros((CELLS - 3, 7))])
LAYOUTS = {
    "v8 and v11": TABLE.T,
    "transposed": TABLE,
    "v5 and v7": np.tile(np.insert(TABLE * [1, 1, 1, 1, *[1 / 0.95] * 3], 4, 0.95, axis=1), (3, 1)),
    "end to end": [[8, 28, 24, 36, 0.9, 1], [44, 24, 52, 36, 0.85, 0], *[[0] * 6] * 298],
}


@pytest.mark.parametrize("names", [NAMES, None])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_boxes_in_the_images_pixels(tmp_path, layout, names):
    path = save_yolo(tmp_path / "a.onnx", LAYOUTS[layout], names)
    with streamproc.local("tracking", settings={"model": path}) as client:
        # 256 x 128 is shrunk four times, and gets 16 rows of padding above.
        tracks = client.call("tracking", [photo(size=(256, 128))] * 3)[-1]["tracks"]
    assert [track["label"] for track in tracks] == (["car", "person"] if names else ["1", "0"])
    np.testing.assert_allclose([track["box"] for track in tracks], [[32, 48, 96, 80], [176, 32, 208, 80]])
    np.testing.assert_allclose([track["score"] for track in tracks], [0.9, 0.85], atol=1e-3)


def test_one_class_with_objectness_is_not_taken_for_end_to_end(tmp_path):
    table = np.zeros((3 * CELLS, 6))
    table[5] = 32, 32, 16, 16, 0.9, 1
    detector = YoloDetector(save_yolo(tmp_path / "a.onnx", table), "cpu", None)
    (rows,) = detector.detect([(detector.prepare(photo(size=(64, 64))), False)])
    np.testing.assert_allclose(rows, [[0.375, 0.375, 0.625, 0.625, 0.9, 0]])


@pytest.mark.parametrize("batch", [1, 2, "any"])
def test_the_input_is_letterboxed_rgb_from_0_to_1(tmp_path, monkeypatch, batch):
    detector = YoloDetector(save_yolo(tmp_path / "a.onnx", TABLE.T, NAMES, batch), "cpu", None)
    inputs, run = [], detector._session.run
    monkeypatch.setattr(detector._session, "run", lambda _, feed: inputs.append(feed) or run(None, feed))
    tall = np.full((128, 64, 3), (0, 51, 255), np.uint8)
    assert len(detector.detect([(detector.prepare(tall), True)] * 3)) == 3
    expected = np.full((3, 64, 64), 114 / 255)
    expected[:, :, 16:48] = np.array([1, 0.2, 0])[:, None, None]
    np.testing.assert_allclose(inputs[-1]["images"][0], expected, atol=1e-6)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "a.onnx").write_text("hello")
    with pytest.raises(SetupError, match=r"cannot use .*a.onnx as a YOLO-style detector"):
        Tracking(model=str(tmp_path / "a.onnx"))
    with pytest.raises(SetupError, match="does not fit 3 classes"):
        Tracking(model=save_yolo(tmp_path / "b.onnx", np.zeros((39, CELLS)), NAMES))
    with pytest.raises(SetupError, match="fixed at 64 x 64"):
        Tracking(model=save_yolo(tmp_path / "c.onnx", TABLE.T, NAMES), side=320)
