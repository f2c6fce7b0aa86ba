from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from streamproc.tensors import Uploader, _upload

IMAGE = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
ARRAYS = {
    "plain": IMAGE,
    "reversed": IMAGE[..., ::-1],
    "read-only": np.frombuffer(b"abcd", np.int16),
    "big-endian": np.arange(3, dtype=">f4"),
    "empty": np.zeros((0, 6), np.float32),
    "scalar": np.array(True),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_alone_or_stacked(device, name):
    array, uploader = ARRAYS[name], Uploader(device)
    alone, stacked = uploader.upload(array), uploader.upload([array, array])
    assert (alone.shape, stacked.shape) == (array.shape, (2, *array.shape))
    assert alone.tensor().device.type == device
    assert alone.tensor().tolist() == array.tolist()
    assert stacked.tensor().tolist() == [array.tolist()] * 2


def test_threads_share_few_buffers(device):
    uploader = Uploader(device, buffers=2)
    with ThreadPoolExecutor(4) as pool:
        uploads = list(pool.map(lambda n: uploader.upload(np.full(1000 * n, n)), range(60)))
    for n, upload in enumerate(uploads):
        assert torch.equal(upload.tensor().cpu(), torch.full((1000 * n,), n))


class LateCopier(_upload._Copier):
    """Like a GPU at its slowest: it reads the buffer only once somebody waits for the copy."""

    allocations = 0

    def allocate(self, size):
        self.allocations += 1
        return super().allocate(size)

    def start(self, staged):
        copy = LateCopy(staged)
        return copy.target, copy

    def hand_over(self, tensor, copied):
        copied.synchronize()


class LateCopy:
    def __init__(self, source):
        self.source, self.target = source, torch.zeros_like(source)

    def synchronize(self):
        if self.source is not None:
            self.target.copy_(self.source)
            self.source = None


def test_a_buffer_is_reused_but_never_while_its_copy_is_in_flight():
    uploader = Uploader("cpu", buffers=2)
    uploader._copier = copier = LateCopier(torch.device("cpu"))
    uploads = [uploader.upload(np.array([n])) for n in range(1, 8)]
    assert [upload.tensor().item() for upload in uploads] == list(range(1, 8))
    assert copier.allocations == 2


def test_a_failed_upload_gives_its_buffer_back():
    uploader = Uploader("cpu", buffers=1)
    with pytest.raises(ValueError, match="same shape"):
        uploader.upload([np.zeros(2), np.zeros(3)])
    with pytest.raises(TypeError):
        uploader.upload([np.zeros(2, np.int8), np.full(2, 0.5)])
    assert uploader.upload(np.ones(2)).tensor().tolist() == [1, 1]
