"""The built-in handlers' models with no server around them."""

import io
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import transformers
from PIL import Image

from streamproc.media import packets
from streamproc_speech import Speech
from streamproc_speech._whisper.step import ATTENTION, DecoderStep
from streamproc_tracking import Tracking

CAMERA = (720, 1280)


def write_detector(folder: Path, toy: bool) -> Path:
    """DETR with a ResNet-50, or a toy of the same build, with random weights."""
    backbone: dict[str, Any] = {}
    shape: dict[str, Any] = {}
    if toy:
        backbone = {
            "embedding_size": 8,
            "hidden_sizes": [8, 8, 16, 16],
            "depths": [1] * 4,
            "layer_type": "basic",
        }
        sizes = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
        shape = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
        shape["d_model"] = 32
    torch.manual_seed(0)
    # With the usual 0.02, images differ by no more than half precision's rounding, and any check would pass.
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(out_indices=[4], **backbone),
        num_labels=91,
        init_std=0.17 if toy else 0.06,
        **shape,
    )
    model = transformers.DetrForObjectDetection(config)
    with torch.no_grad():
        # Sure of its boxes, so that the tracker has work to do.
        model.class_labels_classifier.bias[1] = 10
    model.save_pretrained(folder)
    return folder


def pictures(count: int) -> list[np.ndarray]:
    """Camera frames of coloured patches and grain, each with its own tint."""
    random = np.random.default_rng(0)
    frames = []
    for _ in range(count):
        patches = random.integers(0, 100, (9, 16, 3)) + random.integers(0, 140, 3)
        frames.append(patches.repeat(80, axis=0).repeat(80, axis=1) + random.integers(0, 16, (*CAMERA, 1)))
    return [frame.astype(np.uint8) for frame in frames]


def jpeg(picture: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=80)
    return file.getvalue()


def h264(path: Path, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Two seconds of a camera that pans over one of those pictures, at a real camera's bit rate."""
    height, width = size
    picture = np.asarray(Image.fromarray(*pictures(1)).resize((width, height)))
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast", "bf": "0", "g": "60"})
        stream.width, stream.height, stream.bit_rate = width, height, 2 * width * height
        for step in range(60):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 4 * step, axis=1), "rgb24")))
        file.mux(stream.encode())
    return list(packets(path))


def detections(handler: Tracking, batched: bool) -> np.ndarray:
    """Boxes and scores for five pictures: a count that needs padding."""
    detector: Any = handler._detector
    images = [(detector.prepare(picture), False) for picture in pictures(5)]
    rows = detector.detect(images) if batched else [detector.detect([image])[0] for image in images]
    return np.stack(rows)[..., :5]


def attention(handler: Speech, batched: bool) -> np.ndarray:
    """Where the decoder looks in three sounds, after a prompt and then after each of three single tokens."""
    whisper = handler._whisper
    times = np.arange(2 * 16000) / 16000
    sounds = [(8000 * np.sin(hertz * times * (1 + times))).astype(np.int16) for hertz in (900, 3000, 8000)]
    found: list[list[np.ndarray]] = [[] for _ in sounds]
    for rows in [[0, 1, 2]] if batched else [[0], [1], [2]]:
        whisper.encode([sounds[row] for row in rows], rows)
        # The tokens are given, so that a near-tie cannot send the two devices different ways.
        for start, tokens in [(0, [whisper.vocabulary.start, 300]), (2, [301]), (3, [302]), (4, [303])]:
            for row, lines in zip(
                rows, whisper.step([DecoderStep.chain(row, start, tokens) for row in rows]), strict=True
            ):
                found[row].append(lines[-1, ATTENTION][:100])
    return np.array(found)


def disagreement(wanted: np.ndarray, found: np.ndarray) -> float:
    """The worst input's mean error, as a share of how much the outputs differ between inputs.

    Random weights give outputs of no natural scale. On this one, swapping two inputs scores about 1 or more.
    """
    errors = np.abs(found - wanted).reshape(len(wanted), -1).mean(axis=1)
    return float(errors.max() / wanted.std(axis=0).mean())


def bare_frames_per_second(handler: Tracking, batch: int, seconds: float) -> float:
    """The detector's graph, replayed on frames that are already resized and on the device."""
    detector: Any = handler._detector
    size = detector._checkpoint.input_size(*CAMERA)
    frames = torch.stack([detector.prepare(picture).tensor() for picture in pictures(1) * batch])
    resident = detector._resize(frames, size, False)
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        # Queued in runs, so that the device does not wait for the host.
        for _ in range(4):
            output = detector._graphs[size](resident)
            count += batch
        output.cpu()
    return count / (time.perf_counter() - start)
