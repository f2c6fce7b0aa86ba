"""Host arrays to the device, through reused pinned buffers and a side stream."""

from __future__ import annotations

import queue
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch


class Uploader:
    """Copies arrays to the device while the model runs. Thread-safe.

        def decode(self, data):  # on the thread pool, ahead of the batch
            return self.uploader.upload(to_rgb(data))

        @streamproc.batched
        def step(self, uploads):
            images = torch.stack([upload.tensor() for upload in uploads])

    Up to `buffers` copies are in flight; one more waits for the oldest. Each buffer is pinned host memory
    that grows to the largest array it has carried.
    """

    def __init__(self, device: str | torch.device, *, buffers: int = 4) -> None:
        if buffers < 1:
            raise ValueError(f"an Uploader needs buffers >= 1, not {buffers}")
        device = torch.device(device)
        self._copier = _CudaCopier(device) if device.type == "cuda" else _Copier(device)
        # Each buffer, with the event of the last copy out of it. A thread owns the one it has taken.
        self._buffers: queue.SimpleQueue[tuple[torch.Tensor, Any]] = queue.SimpleQueue()
        for _ in range(buffers):
            self._buffers.put((torch.empty(0, dtype=torch.uint8), None))

    def upload(self, array: npt.NDArray[Any] | Sequence[npt.NDArray[Any]]) -> Upload:
        """Start copying an array, or a list of like arrays as one stacked tensor.

        Any strides will do, and the arrays may be changed as soon as this returns.
        """
        if isinstance(array, np.ndarray):
            first, shape = array, array.shape
        elif array:
            first, shape = array[0], (len(array), *array[0].shape)
        else:
            raise ValueError("there are no arrays to upload")
        dtype = torch.from_numpy(np.empty(0, first.dtype.newbyteorder("="))).dtype
        size = first.nbytes if first is array else first.nbytes * len(array)

        buffer, copied = self._buffers.get()
        try:
            if copied is not None:
                copied.synchronize()
            if len(buffer) < max(size, 1):
                # Pinning is slow, so sizes that creep upwards should not pay for it each time.
                buffer = self._copier.allocate(1 << max(size - 1, 63).bit_length())
            staged = buffer[:size].view(dtype).view(shape)
            if isinstance(array, np.ndarray):
                np.copyto(staged.numpy(), array)
            else:
                np.stack(array, out=staged.numpy(), casting="equiv")
            tensor, copied = self._copier.start(staged)
        finally:
            self._buffers.put((buffer, copied))
        return Upload(self._copier, tensor, copied)


class Upload:
    """A copy to the device that may still be under way, from `Uploader.upload`."""

    __slots__ = ("_copied", "_copier", "_tensor", "shape")

    def __init__(self, copier: _Copier, tensor: torch.Tensor, copied: Any) -> None:
        self._copier = copier
        self._tensor = tensor
        self._copied = copied
        #: The tensor's shape, which is known at once: for a batched method's `key`, say.
        self.shape = tuple(tensor.shape)

    def tensor(self) -> torch.Tensor:
        """Return the tensor. The device's later work waits for the copy; the calling thread does not."""
        self._copier.hand_over(self._tensor, self._copied)
        return self._tensor


class _Copier:
    """The calls that differ by device. Without CUDA, a copy is complete once started."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def start(self, staged: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Return the copy, and the event of its end if that is still to come."""
        return staged.to(self.device, copy=True), None

    def hand_over(self, tensor: torch.Tensor, copied: Any) -> None:
        """Make the copy safe to use from the calling thread."""


class _CudaCopier(_Copier):
    def __init__(self, device: torch.device) -> None:
        self.side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # The stream's device has an index, whereas a bare "cuda" means device 0 on a new thread.
        super().__init__(self.side.device)

    def allocate(self, size: int) -> torch.Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def start(self, staged: torch.Tensor) -> tuple[torch.Tensor, Any]:
        with torch.cuda.device(self.device), torch.cuda.stream(self.side):
            return staged.to(self.device, non_blocking=True), self.side.record_event()

    def hand_over(self, tensor: torch.Tensor, copied: Any) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(copied)
        # Otherwise the allocator would reuse the memory on the side stream while this one still reads it.
        tensor.record_stream(stream)
