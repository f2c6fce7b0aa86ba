"""What the torch detector does for a GPU, on a CPU."""

import numpy as np
import pytest

from streamproc.media import Decoder, YuvPlanes, packets
from streamproc_tracking import Tracking
from streamproc_tracking._detectors import torch_runtime
from streamproc_tracking._detectors.checkpoint import find
from streamproc_tracking._motion.thumbnails import coloured
from tests.media.clips import write
from tests.tensors.test_graphed import stale
from tests.tracking.detectors.test_checkpoints import detect, operations_of
from tests.tracking.driving import opened, step
from tests.tracking.scenes import photo


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(torch_runtime, "_BUCKETS", (1, 2))
    monkeypatch.setattr(torch_runtime, "CAMERA", (90, 160))


@pytest.fixture
def load(checkpoint):
    return lambda: torch_runtime.TorchDetector(find(str(checkpoint("detr")[0])), "cpu")


@pytest.fixture(scope="module")
def keyframes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    paths = [folder / f"{seed}.mp4" for seed in range(2)]
    for seed, path in enumerate(paths):
        write(path, images=[photo(seed, (320, 180))])
    first, second = (next(packets(path)) for path in paths)
    return [first, second, first | {"turns": 1, "mirror": True}, second | {"aspect": 0.75}]


@pytest.mark.parametrize(("capture", "graphs"), [(lambda calls, _: list(calls), 2), (stale, 0)])
def test_graphs_that_differ_from_the_model_are_not_used(load, monkeypatch, caplog, capture, graphs):
    images = [photo(seed, (160, 90)) for seed in range(2)]
    expected = detect(load(), *images)
    monkeypatch.setattr("streamproc.tensors._graphed._capture", capture)
    detector = load()
    assert len(detector._graphs) == graphs
    assert ("without CUDA graphs: the graph for a batch of 2 differs" in caplog.text) == (not graphs)
    np.testing.assert_allclose(detect(detector, *images), expected, atol=1e-5)


def test_planes_give_the_pixels_of_rgb_and_share_a_batch_without_touching(load, keyframes):
    detector, prepared = load(), []
    for frame in keyframes:
        picture = Decoder().decode(frame)
        size = detector.input_size(*picture.size[::-1])
        prepared.append(planes := detector.prepare_planes(picture.planes(), size))
        ours = detector._from_planes([planes], size).numpy()
        theirs = detector._from_rgb([detector.prepare(picture.rgb())], size, bgr=False).numpy()
        assert np.abs(ours - theirs).mean() < 3 < np.abs(ours - theirs[..., ::-1]).mean()
    batch = [(each, False) for each in [*prepared, detector.prepare(photo(size=(320, 180)))]]
    np.testing.assert_allclose(detector.detect(batch), [detector.detect([x])[0] for x in batch], atol=1e-5)


def test_converting_planes_neither_waits_for_the_device_nor_copies_to_it(load):
    detector, plane = load(), np.zeros((36, 64), np.uint8)
    detector._uploader = torch_runtime.Uploader("meta")
    planes = detector.prepare_planes(
        YuvPlanes(plane, plane[::2, ::2], plane[::2, ::2], np.eye(3, 4)), (18, 32)
    )
    assert operations_of(lambda each: detector._from_planes([each] * 2, (18, 32)), planes)


def test_the_colours_of_planes_are_those_of_the_picture(keyframes):
    picture = Decoder().decode(keyframes[2])
    assert np.abs(coloured(*picture.planes(), 3) - picture.rgb()[::3, ::3].astype(int)).mean() < 2


def test_a_camera_is_tracked_with_no_scaling_on_the_host(checkpoint, keyframes, monkeypatch):
    handler = Tracking(model=str(checkpoint("detr")[0]), runtime="torch", min_score=0)
    monkeypatch.setattr("streamproc.media.Picture.rgb", None)
    assert step(handler, opened(handler), keyframes[0])["tracks"]
