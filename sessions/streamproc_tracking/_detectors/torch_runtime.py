"""A checkpoint in torch: the CUDA path, which runs on a CPU too."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import interpolate

from streamproc import SetupError
from streamproc.media import YuvPlanes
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


class UploadedPlanes(NamedTuple):
    luma: Upload
    chroma: Upload
    #: The bytes of `YuvPlanes.to_rgb`, by which pictures are grouped.
    to_rgb: bytes
    #: The height and width for the model.
    size: tuple[int, int]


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
                graphed = Graphed(self._forward, blank, sizes=buckets)
                if graphed.captured:
                    graphed.verify(_test_pictures(buckets[-1], blank))
                self._graphs[size] = graphed
            except RuntimeError as error:
                # Out of memory, or a release of transformers that cannot be captured, or not faithfully.
                _log.warning("running %d x %d images without CUDA graphs: %s", size[1], size[0], error)
        self.batch_size = _BUCKETS[-1] if on_gpu else 1
        # The first call also warms up the scaling of video, and the last that of images.
        luma = np.zeros(CAMERA, np.uint8)
        planes = YuvPlanes(luma, luma[::2, ::2], luma[::2, ::2], np.eye(3, 4))
        batch: list[Any] = [(self.prepare_planes(planes, self.input_size(*CAMERA)), False)] * self.batch_size
        self.seconds = time_call(lambda: self.detect(batch), None if on_gpu else cores()) / len(batch)
        self._from_rgb([self.prepare(np.zeros((*CAMERA, 3), np.uint8))], self.input_size(*CAMERA), bgr=False)

    def prepare(self, image: Pixels) -> Upload:
        return self._uploader.upload(image)

    def prepare_planes(self, planes: YuvPlanes, size: tuple[int, int]) -> UploadedPlanes:
        luma, chroma = self._uploader.upload(planes.y), self._uploader.upload([planes.u, planes.v])
        return UploadedPlanes(luma, chroma, planes.to_rgb.tobytes(), size)

    @torch.no_grad()
    def detect(self, images: list[tuple[Upload | UploadedPlanes, bool]], min_score: float = 0) -> list[Rows]:
        # Images are never padded to a neighbour's size, which would change their boxes.
        groups: dict[tuple[int, int], dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (image, bgr) in enumerate(images):
            if isinstance(image, UploadedPlanes):
                groups[image.size][image.luma.shape, image.to_rgb].append(index)
            else:
                groups[self.input_size(*image.shape[:2])][image.shape, bgr].append(index)
        order: list[int] = []
        outputs = []
        for size, cameras in groups.items():
            parts = []
            for indices in cameras.values():
                alike: list[Any] = [images[index][0] for index in indices]
                if isinstance(alike[0], UploadedPlanes):
                    parts.append(self._from_planes(alike, size))
                else:
                    parts.append(self._from_rgb(alike, size, bgr=images[indices[0]][1]))
                order += indices
            outputs.append(self._graphs.get(size, self._forward)(torch.cat(parts)))
        # This is the only copy back to the host, so a batch waits for the device once.
        rows = dict(zip(order, torch.cat(outputs).cpu().numpy(), strict=True))
        return [rows[index] for index in range(len(images))]

    def _forward(self, pixels: Tensor) -> Tensor:
        with sdpa_kernel(_ATTENTION):
            rows: Tensor = self.network(pixels)
        return rows

    def _from_rgb(self, images: list[Upload], size: tuple[int, int], bgr: bool) -> Tensor:
        planes = torch.stack([image.tensor() for image in images]).permute(0, 3, 1, 2)
        pixels = self._resize(planes, size).permute(0, 2, 3, 1)
        return pixels.flip(-1) if bgr else pixels

    def _from_planes(self, pictures: list[UploadedPlanes], size: tuple[int, int]) -> Tensor:
        """Scaling comes first, so that fewer pixels are converted."""
        y = self._resize(torch.stack([each.luma.tensor() for each in pictures])[:, None], size)[:, 0]
        u, v = self._resize(torch.stack([each.chroma.tensor() for each in pictures]), size).unbind(1)
        # The factors go as plain numbers, since a tensor of them would be one more copy to the device.
        to_rgb = np.frombuffer(pictures[0].to_rgb).reshape(3, 4).tolist()
        channels = [(y * a + offset).add_(u, alpha=b).add_(v, alpha=c) for a, b, c, offset in to_rgb]
        return torch.stack(channels, -1).clamp_(0, 255)

    def _resize(self, planes: Tensor, size: tuple[int, int]) -> Tensor:
        planes = planes.to(self._dtype)
        if planes.shape[2:] == size:
            return planes
        mode = "bicubic" if self._checkpoint.bicubic else "bilinear"
        return interpolate(planes, size, mode=mode, antialias=True).clamp_(0, 255)


def _test_pictures(count: int, blank: Tensor) -> Tensor:
    """Blocks of colour, unlike each other and unlike the blank picture that a graph is captured with."""
    blocks = torch.rand((count, 3, 6, 8), generator=torch.Generator().manual_seed(0)) * 255
    return interpolate(blocks.to(blank), blank.shape[:2]).permute(0, 2, 3, 1)


def _plan_graphs(checkpoint: DetectorCheckpoint, on_gpu: bool) -> dict[tuple[int, int], tuple[int, ...]]:
    """The batch sizes to capture for each input size. A CPU has no graphs, and warms up the common sizes."""
    if checkpoint.kind not in _CAPTURABLE:
        return {}
    plan: dict[tuple[int, int], tuple[int, ...]]
    plan = {checkpoint.input_size(*camera): _BUCKETS for camera in _COMMON_CAMERAS}
    for camera in _OTHER_CAMERAS if on_gpu else ():
        plan.setdefault(checkpoint.input_size(*camera), _SMALL_BUCKETS)
    return plan
