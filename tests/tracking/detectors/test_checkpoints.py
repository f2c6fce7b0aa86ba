import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from streamproc import SetupError
from streamproc_tracking import Tracking
from streamproc_tracking._detectors import checkpoint as _checkpoint
from streamproc_tracking._detectors import export as _export
from streamproc_tracking._detectors.detector import load_detector
from streamproc_tracking._detectors.network import DetectorNetwork
from streamproc_tracking._detectors.torch_runtime import _CAPTURABLE, TorchDetector, _plan_graphs
from streamproc_tracking._images import resize
from tests.tracking.models import export_in_process
from tests.tracking.scenes import photo


def detect(detector, *images, bgr=False):
    return detector.detect([(detector.prepare(image), bgr) for image in images])


@pytest.mark.parametrize("runtime", ["onnx", "torch"])
@pytest.mark.parametrize("kind", ["detr", "yolos", "rt_detr", "d_fine"])
@pytest.mark.slow
def test_boxes_are_those_of_transformers(checkpoint, cache, kind, runtime):
    folder, model, processor = checkpoint(kind)
    if runtime == "onnx":
        export_in_process(folder)
    detector = load_detector(str(folder), "cpu", runtime, None, False)
    assert detector.labels == ["person", "car", "dog"]
    assert detector.min_score == (0.9 if kind in ("detr", "yolos") else 0.1)
    for image in photo(0, (201, 120)), photo(1, (90, 130)):
        with torch.no_grad():
            output = model(pixel_values=processor(image, return_tensors="pt")["pixel_values"])
        (theirs,) = processor.post_process_object_detection(output, threshold=0)
        # A sigmoid head lists a box again for its second class; we keep the first.
        firsts = np.unique(theirs["boxes"], axis=0, return_index=True)[1]
        expected = np.column_stack([theirs["boxes"], theirs["scores"], theirs["labels"]])[firsts]

        def misses(rows, expected=expected):
            return np.abs(rows[None] - expected[:, None]).max(-1).min(-1)

        # torch resizes without rounding to 8 bits, which can swap one of the queries that a model picks.
        tolerance, spare = (1e-3, 0) if runtime == "onnx" else (5e-3, 1)
        assert (misses(detect(detector, image)[0]) > tolerance).sum() <= spare
        assert (misses(detect(detector, image[..., ::-1], bgr=True)[0]) > tolerance).sum() <= spare
        # The comparison can fail: these weights do notice a wrong input.
        assert np.median(misses(detect(detector, image[..., ::-1])[0])) > tolerance


@pytest.mark.parametrize(("kind", "runtime"), [("detr", "onnx"), ("yolos", "torch"), ("rt_detr", "torch")])
def test_a_fine_tuned_checkpoint_sees_the_padding_it_was_trained_on(
    checkpoint, cache, tmp_path, kind, runtime
):
    folder, model, processor = checkpoint(kind)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    # What transformers' run_object_detection.py asks for. It trains without the pixel mask.
    size, pad_size = {"max_height": 96, "max_width": 96}, {"height": 96, "width": 96}
    processor = type(processor).from_pretrained(folder, size=size, do_pad=True, pad_size=pad_size)
    processor.save_pretrained(tmp_path)
    if runtime == "onnx":
        export_in_process(tmp_path)
    detector = load_detector(str(tmp_path), "cpu", runtime, None, False)
    for image in photo(0, (192, 108)), photo(1, (72, 144)):
        with torch.no_grad():
            output = model(pixel_values=processor(image, return_tensors="pt")["pixel_values"])
        # Its boxes are fractions of the square, whose side is the image's longer one.
        side = max(image.shape)
        (theirs,) = processor.post_process_object_detection(output, 0, [(side, side)])
        scaled = detector.input_size(*image.shape[:2])
        assert detector.input_size(*scaled) == scaled
        ours = detect(detector, resize(image, scaled))[0][:, :4] * (image.shape[1::-1] * 2)
        assert np.abs(ours[None] - theirs["boxes"].numpy()[:, None]).max(-1).min(-1).max() < 0.1


@pytest.mark.parametrize("runtime", ["onnx", "torch"])
def test_cameras_of_all_shapes_share_a_batch_and_do_not_touch(tiny_detr, runtime):
    detector = load_detector(tiny_detr["model"], "cpu", runtime, None, False)
    sizes = [
        (320, 180),
        (90, 130),
        (160, 90),
        (160, 120),
        (320, 180),
        (1, 1),
        (900, 7),
        (160, 90),
        (320, 180),
    ]
    images = [photo(seed, size) for seed, size in enumerate(sizes)]
    alone = [detect(detector, image)[0] for image in images]
    np.testing.assert_allclose(detect(detector, *images), alone, atol=1e-5)


def test_half_precision_stays_close(checkpoint):
    network = DetectorNetwork(_checkpoint.find(str(checkpoint("detr")[0])))
    pixels = torch.tensor(photo(size=(96, 64)))[None]
    np.testing.assert_allclose(network(pixels)[..., :5], network.half()(pixels)[..., :5], atol=0.02)


class MetaOperations(TorchDispatchMode):
    """Lists what runs, and refuses what would break a CUDA graph. The meta device stands in for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        # A wait for the device raises here, because a meta tensor has no values to read.
        result = operation(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        # A kernel takes a single number as an argument, with no copy.
        on_host = [each for each in tensors if not each.is_meta and (each.dim() or "copy" in str(operation))]
        if on_host and any(each.is_meta for each in tensors):
            raise RuntimeError(f"{operation} copies from the host")
        self.seen.append((operation, [each.shape for each in tensors]))
        return result


def operations_of(function, pixels):
    class NoLiterals(torch.overrides.TorchFunctionMode):
        # On the meta device, `torch.tensor` skips the copy that a GPU would need.
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor):
                raise RuntimeError(f"{function.__name__} copies from the host")
            return function(*args, **kwargs or {})

    with NoLiterals(), MetaOperations() as mode:
        function(pixels)
    return mode.seen


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: torch.ones(2).to(x.device),
        lambda x: x[torch.arange(2)],
        lambda x: torch.tensor([1.0], device=x.device),
    ],
)
def test_the_meta_device_notices_waits_and_copies(fault):
    with pytest.raises(RuntimeError):
        operations_of(fault, torch.zeros(2, device="meta"))


@pytest.mark.parametrize("padded", [None, (96, 96)])
@pytest.mark.parametrize("kind", sorted(_CAPTURABLE))
def test_a_graph_holds_what_was_warmed_up_with_no_wait_copy_or_mask(checkpoint, monkeypatch, kind, padded):
    detector = TorchDetector(_checkpoint.find(str(checkpoint(kind)[0])), "cpu")
    detector.network.to("meta", torch.float16).padded = padded
    attention, calls = torch.nn.functional.scaled_dot_product_attention, []

    def watch(*args, attn_mask=None, **kwargs):
        calls.append((attn_mask, torch.backends.cuda.cudnn_sdp_enabled()))
        return attention(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watch)
    pixels = torch.zeros((2, 64, 96, 3), dtype=torch.float16, device="meta")
    warm_up = operations_of(detector._forward, pixels)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert operations_of(detector._forward, pixels) == warm_up
    assert set(calls) == {(None, False)}


@pytest.mark.parametrize(
    "camera", [(720, 1280), (2160, 3840), (1280, 720), (1944, 2592), (1440, 2560), (960, 960)]
)
def test_common_cameras_get_graphs(checkpoint, camera):
    detr = _checkpoint.find(str(checkpoint("detr")[0]), side=480)
    assert detr.input_size(*camera) in _plan_graphs(detr, on_gpu=True)


@pytest.mark.slow
def test_workers_that_start_together_export_once_and_never_import_torch(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMPROC_CACHE", str(tmp_path))
    code = (
        "import os, sys, streamproc_tracking as t; t.Tracking(model='none'); t.Tracking(model=sys.argv[1]);"
        "assert not {'torch', 'transformers'} & set(sys.modules); assert os.environ['ORT_DISABLE_TELEMETRY']"
    )
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    command = [sys.executable, "-c", code, checkpoint("yolos")[0]]
    workers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert "Exporting" in "".join(worker.communicate()[1] for worker in workers)
    assert [worker.returncode for worker in workers] == [0, 0]
    suffixes = sorted(path.suffix for path in (tmp_path / "tracking").iterdir())
    assert suffixes == [".lock", ".onnx", ".seconds"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


def test_new_weights_in_the_same_folder_are_exported_again(checkpoint, tmp_path):
    shutil.copytree(checkpoint("detr")[0], tmp_path, dirs_exist_ok=True)
    before = _export._cache_path(_checkpoint.find(str(tmp_path)), False)
    shutil.copy(checkpoint("yolos")[0] / "model.safetensors", tmp_path)
    assert _export._cache_path(_checkpoint.find(str(tmp_path)), False) != before


def test_a_model_that_cannot_be_exported_runs_in_torch(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("STREAMPROC_CACHE", str(tmp_path))
    monkeypatch.setattr(_export, "_run_showing_time", lambda *args: (1, "an operator is unknown"))
    folder = str(checkpoint("detr")[0])
    assert detect(load_detector(folder, "cpu", "auto", None, False), photo())[0].shape == (10, 6)
    assert "an operator is unknown; running it in torch" in caplog.text
    with pytest.raises(SetupError, match="an operator is unknown"):
        load_detector(folder, "cpu", "onnx", None, False)


def test_missing_weights_are_refused_not_made_up(checkpoint, tmp_path):
    shutil.copytree(checkpoint("detr")[0], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"encoder_layers": 2}))
    with pytest.raises(SetupError, match=r"lacks \d+ of its weights"):
        Tracking(model=str(tmp_path), runtime="torch")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(SetupError, match="'bert', not an object detector"):
        Tracking(model=str(tmp_path), runtime="torch")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": "./nowhere"}, "no model folder"),
        ({"model": "nowhere.onnx"}, "no model file"),
        ({"model": __file__}, "not an .onnx one"),
        ({"model": "/"}, "lacks config.json or weights"),
        ({"runtime": "tensorrt"}, "auto, onnx or torch"),
        ({"side": 0}, "side must be"),
        ({"runtime": "torch", "int8": True}, "int8 is for"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"detect_every": 0}, "detect_every must be"),
    ],
)
def test_bad_settings(checkpoint, settings, reason):
    with pytest.raises(SetupError, match=reason):
        Tracking(**{"model": str(checkpoint("detr")[0])} | settings)


@pytest.mark.slow
def test_int8_is_close_and_a_neighbour_changes_nothing(checkpoint, cache):
    folder = checkpoint("detr")[0]
    export_in_process(folder)
    export_in_process(folder, int8=True)
    exact, quantised = (load_detector(str(folder), "cpu", "onnx", None, int8) for int8 in (False, True))
    dim, glaring = photo() // 2, np.full_like(photo(), 255)
    (alone,) = detect(quantised, dim)
    assert 1e-5 < np.abs(alone - detect(exact, dim)[0])[:, :5].max() < 0.05
    np.testing.assert_array_equal(detect(quantised, glaring, dim)[1], alone)
