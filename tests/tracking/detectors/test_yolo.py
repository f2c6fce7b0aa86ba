import os
from pathlib import Path

import av
import numpy as np
import pytest

import streamproc
from streamproc import SetupError
from streamproc_tracking import Tracking
from streamproc_tracking._detectors.layouts import grid
from streamproc_tracking._detectors.yolo import YoloDetector
from tests.tracking.models import save_yolo, save_yolox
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


def test_a_stream_that_asks_for_weak_boxes_gets_them_and_no_other_does(tmp_path):
    weak = TABLE * [1, 1, 1, 1, 0.09, 0.5, 0]
    with streamproc.local(
        "tracking", settings={"model": save_yolo(tmp_path / "a.onnx", weak.T, NAMES)}
    ) as client:
        for options, labels in ({}, {"car"}), ({"min_score": 0.05}, {"car", "person"}), ({}, {"car"}):
            result = client.call("tracking", photo(size=(64, 64)), options={"start_score": 0.05, **options})
            assert {track["label"] for track in result["tracks"]} == labels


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


def detect(detector, image, bgr=False):
    return detector.detect([(detector.prepare(image), bgr)])[0]


def record_inputs(monkeypatch, detector):
    inputs, run = [], detector._session.run
    monkeypatch.setattr(
        detector._session, "run", lambda _, feed: inputs.append(feed["images"][0]) or run(None, feed)
    )
    return inputs


def blue_square(height, width, top, left, side):
    image = np.full((height, width, 3), 90, np.uint8)
    image[top : top + side, left : left + side] = 0, 0, 255
    return image


def test_yolox_takes_bgr_in_the_corner_and_gives_offsets_on_a_grid(tmp_path):
    path = save_yolox(tmp_path / "a.onnx")
    with streamproc.local("tracking", settings={"model": path}) as client:
        (track,) = client.call("tracking", [blue_square(144, 256, 64, 128, 64)] * 3)[-1]["tracks"]
    assert track["label"] == "car"
    np.testing.assert_allclose(track["box"], [128, 64, 192, 128])


@pytest.mark.parametrize(
    ("side", "image", "canvas"),
    [(None, (72, 128), (96, 128)), (None, (128, 64), (128, 64)), (256, (144, 256), (160, 256))],
)
def test_yolox_runs_at_any_side_with_no_more_padding_than_it_needs(
    tmp_path, monkeypatch, side, image, canvas
):
    detector = YoloDetector(save_yolox(tmp_path / "a.onnx"), "cpu", side)
    inputs, picture = record_inputs(monkeypatch, detector), blue_square(*image, 32, 32, 32)
    assert detector.prepare(picture) is picture
    for rows in detect(detector, picture), detect(detector, picture[..., ::-1], bgr=True):
        np.testing.assert_allclose(rows * [*image[::-1] * 2, 1, 1], [[32, 32, 64, 64, 1, 2]], atol=1e-4)
    assert inputs[0].shape == (3, *canvas)


def test_a_side_is_rounded_up_to_whole_cells(tmp_path):
    detector = YoloDetector(save_yolox(tmp_path / "a.onnx"), "cpu", 150)
    assert detector.input_size(1080, 1920) == (90, 160)


def test_images_that_run_at_once_keep_their_own_boxes(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    detector = YoloDetector(save_yolox(tmp_path / "a.onnx"), "cpu", None)
    images = [blue_square(height, 128, 0, left, 32) for height in (64, 128) for left in (0, 32, 64, 96)]
    found = detector.detect([(image, False) for image in images])
    assert [rows[:, 0].tolist() for rows in found] == [[0], [0.25], [0.5], [0.75]] * 2


def test_idle_threads_do_not_spin_and_a_missing_gpu_is_reported(tmp_path, caplog):
    detector = YoloDetector(save_yolox(tmp_path / "a.onnx"), "cuda:99", None)
    options = detector._session.get_session_options()
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert "detecting on the CPU: cuda:99 needs onnxruntime-gpu" in caplog.text


@pytest.mark.skipif("STREAMPROC_DATA" not in os.environ, reason="needs the evaluation data")
def test_yolox_nano_finds_the_people_that_annotators_marked():
    data = Path(os.environ["STREAMPROC_DATA"])
    detector = YoloDetector(str(data / "models/yolox_nano.onnx"), "cpu", None)
    with av.open(data / "camera/MOT16-09.mp4") as clip:
        rows = detect(detector, next(clip.decode(video=0)).to_ndarray(format="rgb24"))
    sure = rows[rows[:, 4] > 0.35]
    assert len(sure) >= 3 and {detector.labels[int(row[5])] for row in sure} == {"person"}
    truth = np.loadtxt(next((data / "camera/MOT16-09").rglob("gt.txt")), delimiter=",")
    marked = truth[truth[:, 0] == 1, 2:6]
    marked[:, 2:] += marked[:, :2]
    errors = np.abs(sure[:, None, :4] - marked / [1920, 1080, 1920, 1080]).max(-1).min(-1)
    # Not all: it boxes only the visible part of somebody at the picture's edge.
    assert (errors < 0.03).sum() >= 2


def background(after_box, anchors=1, size=(64, 64)):
    """A table as a trained model gives it for nothing: a box on each cell, then those numbers."""
    cells = np.tile(grid(size, (8, 16, 32)), (anchors, 1))
    boxes = np.column_stack([(cells[:, :2] + 0.5) * cells[:, 2:], cells[:, 2], cells[:, 2]])
    return np.column_stack([boxes, np.tile(after_box, (len(cells), 1))])


@pytest.mark.parametrize("anchors", [1, 3])
@pytest.mark.parametrize("classes", [1, 3, 80])
def test_objectness_is_not_read_as_a_class_where_there_are_no_names(tmp_path, anchors, classes):
    table = background([1e-4, *[0.3] * classes], anchors, (128, 128))
    table[7, :5], table[7, -1] = (64, 64, 32, 32, 0.9), 0.8
    detector = YoloDetector(save_yolo(tmp_path / "a.onnx", table, size=(128, 128)), "cpu", None)
    rows = detect(detector, photo(size=(64, 64)))
    np.testing.assert_allclose(rows, [[0.375, 0.375, 0.625, 0.625, 0.72, classes - 1]], atol=1e-6)


def queries(after_box):
    """300 rows as Ultralytics' RT-DETR gives them: a centre and a size, as fractions."""
    rng = np.random.default_rng(0)
    boxes = np.column_stack([rng.uniform(0, 1, (300, 2)), rng.uniform(0, 0.4, (300, 2))])
    boxes[0] = 0.25, 0.5, 0.1, 0.2
    return np.column_stack([boxes, [after_box, *[[0] * len(after_box)] * 299]])


@pytest.mark.parametrize(
    "after_box", [[0.9, 1], [0.1, 0.9], [0.1, 0.9, 0]], ids=["best", "2 classes", "3 classes"]
)
@pytest.mark.parametrize("metadata", [{}, {"head": "RTDETRDecoder"}])
def test_rt_detr_is_stretched_and_gives_fractions(tmp_path, monkeypatch, after_box, metadata):
    names = ["person", "car"] if after_box == [0.1, 0.9] else NAMES
    path = save_yolo(tmp_path / "a.onnx", queries(after_box), names, task="detect", **metadata)
    detector = YoloDetector(path, "cpu", None)
    inputs = record_inputs(monkeypatch, detector)
    rows = detect(detector, np.full((30, 200, 3), (0, 51, 255), np.uint8))
    np.testing.assert_allclose(rows, [[0.2, 0.4, 0.3, 0.6, 0.9, 1]], atol=1e-6)
    np.testing.assert_allclose(inputs[0].reshape(3, -1).T, [[0, 0.2, 1]] * 64 * 64, atol=1e-6)


REFUSED = [
    ("a segmentation model", {"table": TABLE.T, "names": NAMES, "task": "segment"}),
    ("a segmentation model", {"table": np.zeros((39, CELLS)), "second": (1, 32, 16, 16)}),
    ("a pose model", {"table": TABLE.T, "names": NAMES, "task": "pose"}),
    ("a pose model", {"table": background([0.01, *[30, 40, 0.5] * 17]).T}),
    ("a pose model", {"table": background([0.01, *[30, 40, 0.5] * 17]).T, "names": ["person"]}),
    ("oriented boxes", {"table": TABLE.T, "names": NAMES, "task": "obb"}),
    ("oriented boxes", {"table": background([0, 0, 0, 1.5]).T}),
    ("oriented boxes", {"table": background([0, 0, 0, 0.3]).T}),
    ("oriented boxes", {"table": background([0, 0, 0, 0.3]).T, "names": NAMES}),
    ("a classification model", {"table": np.zeros(1000)}),
    ("unclear .* objectness", {"table": background([0, 0.3, 0.3], anchors=3).T}),
    ("logits", {"table": background([-9, -9, -9]).T}),
    ("boxes apart from their scores", {"table": np.zeros((100, 92)), "second": (1, 100, 4)}),
    ("unclear .*set layout to one of", {"table": queries([0.9, 1])}),
    ("unclear .*set layout to one of", {"table": background([0.02, 0.02, 0.02])}),
]


@pytest.mark.parametrize(("reason", "file"), REFUSED)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, reason, file):
    with pytest.raises(SetupError, match=reason):
        YoloDetector(save_yolo(tmp_path / "a.onnx", **file), "cpu", None)


def test_the_layout_setting_settles_an_unclear_file_and_is_checked(tmp_path):
    table = background([0.005, 0.005, 0.009])
    table[:, 4], table[7, 4:] = 0.02, (0.9, 0.5, 0.8)
    path = save_yolo(tmp_path / "a.onnx", table)
    for layout, best in ("yolov5", [0.72, 1]), ("yolov8", [0.9, 0]):
        rows = detect(YoloDetector(path, "cpu", None, layout), photo(size=(64, 64)))
        np.testing.assert_allclose(rows[0, 4:], best, atol=1e-6)
    for layout in "yolox", "rt-detr", "end-to-end":
        with pytest.raises(SetupError, match=f"as layout={layout} needs"):
            Tracking(model=path, layout=layout)
    with pytest.raises(SetupError, match="layout must be one of auto, yolox"):
        YoloDetector(path, "cpu", None, "ssd")
