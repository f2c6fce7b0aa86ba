"""A checkpoint in torch: the CUDA path, which runs on a CPU too."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import interpolate

from streamproc import SetupError
from streamproc.tensors import Graphed, Upload, Uploader
from streamproc_tracking._detectors.checkpoint import DetectorCheckpoint
from streamproc_tracking._detectors.network import DetectorNetwork
from streamproc_tracking._detectors.timing import CAMERA, cores, time_call
from streamproc_tracking._types import Pixels, Rows

# The batch sizes that get a graph. They lie close together, because padding costs as much as real images.
_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# Heights and widths of cameras. Only a camera's shape matters: 720p runs in the graphs of 1080p.
_COMMON_CAMERAS = ((1080, 1920), (480, 640))
# Portrait, square, 5:4, 4 megapixels and analogue. Each shape's graphs keep the memory for their largest
# batch, so these get small batches only.
_OTHER_CAMERAS = ((1920, 1080), (640, 480), (1080, 1080), (1024, 1280), (1520, 2688), (576, 704), (480, 704))
_SMALL_BUCKETS = (1, 2, 3, 4, 6)
# Every attention kernel but cuDNN's, which takes tens of milliseconds to plan each new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Other models cannot be captured: in a forward pass they copy from the host, or wait for the device.
_CAPTURABLE = {"detr", "yolos"}

_log = logging.getLogger("streamproc.tracking")


class TorchDetector:
    def __init__(self, checkpoint: DetectorCheckpoint, device: str) -> None:
        self.labels: Sequence[str] = checkpoint.labels
        self.min_score, self.input_size = checkpoint.min_score, checkpoint.input_size
        self._checkpoint = checkpoint
        if device.startswith("cuda") and (torch.device(device).index or 0) >= torch.cuda.device_count():
            raise SetupError(f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs")
        self._uploader = Uploader(device)
        on_gpu = device.startswith("cuda")
        self._dtype = torch.float16 if on_gpu else torch.float32
        self.network = DetectorNetwork(checkpoint).to(device, self._dtype)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Other sizes run without a graph: a capture while serving would stall every stream.
        self._graphs: dict[tuple[int, int], Callable[[Tensor], Tensor]] = {}
        for size, buckets in _plan_graphs(checkpoint, on_gpu).items():
            blank = torch.zeros((*size, 3), dtype=self._dtype, device=device)
            try:
                self._graphs[size] = Graphed(self._forward, blank, sizes=buckets)
            except RuntimeError as error:
                # Out of memory, or a release of transformers that cannot be captured.
                _log.warning("running %d x %d images without CUDA graphs: %s", size[1], size[0], error)
        self.batch_size = _BUCKETS[-1] if on_gpu else 1
        batch = [(self.prepare(np.zeros((*self.input_size(*CAMERA), 3), np.uint8)), False)] * self.batch_size
        self.seconds = time_call(lambda: self.detect(batch), None if on_gpu else cores()) / len(batch)
        # This warms up the resizing too.
        self.detect([(self.prepare(np.zeros((*CAMERA, 3), np.uint8)), False)])

    def prepare(self, image: Pixels) -> Upload:
        return self._uploader.upload(image)

    @torch.no_grad()
    def detect(self, images: list[tuple[Upload, bool]], min_score: float = 0) -> list[Rows]:
        # Images are never padded to a neighbour's size, which would change their boxes.
        groups: dict[tuple[int, int], dict[tuple[tuple[int, ...], bool], list[int]]] = defaultdict(dict)
        for index, (upload, bgr) in enumerate(images):
            size = self.input_size(*upload.shape[:2])
            groups[size].setdefault((upload.shape, bgr), []).append(index)
        order: list[int] = []
        outputs = []
        for size, cameras in groups.items():
            parts = []
            for (_, bgr), indices in cameras.items():
                parts.append(self._resize(torch.stack([images[i][0].tensor() for i in indices]), size, bgr))
                order += indices
            outputs.append(self._graphs.get(size, self._forward)(torch.cat(parts)))
        # This is the only copy back to the host, so a batch waits for the device once.
        rows = dict(zip(order, torch.cat(outputs).cpu().numpy(), strict=True))
        return [rows[index] for index in range(len(images))]

    def _forward(self, pixels: Tensor) -> Tensor:
        with sdpa_kernel(_ATTENTION):
            rows: Tensor = self.network(pixels)
        return rows

    def _resize(self, pixels: Tensor, size: tuple[int, int], bgr: bool) -> Tensor:
        pixels = pixels.to(self._dtype)
        if pixels.shape[1:3] != size:
            mode = "bicubic" if self._checkpoint.bicubic else "bilinear"
            planes = interpolate(pixels.permute(0, 3, 1, 2), size, mode=mode, antialias=True)
            pixels = planes.clamp_(0, 255).permute(0, 2, 3, 1)
        return pixels.flip(-1) if bgr else pixels


def _plan_graphs(checkpoint: DetectorCheckpoint, on_gpu: bool) -> dict[tuple[int, int], tuple[int, ...]]:
    """The batch sizes to capture for each input size. A CPU has no graphs, and warms up the common sizes."""
    if checkpoint.kind not in _CAPTURABLE:
        return {}
    plan: dict[tuple[int, int], tuple[int, ...]]
    plan = {checkpoint.input_size(*camera): _BUCKETS for camera in _COMMON_CAMERAS}
    for camera in _OTHER_CAMERAS if on_gpu else ():
        plan.setdefault(checkpoint.input_size(*camera), _SMALL_BUCKETS)
    return plan
