import pickle

import pytest
import torch

import streamproc
from streamproc import _pickles
from streamproc._protocol import codec
from streamproc._protocol.link import Spec
from streamproc._worker import loading


class Model(streamproc.Handler):
    def __init__(self, device):
        self.net = torch.nn.Sequential(torch.nn.Linear(500, 500))
        self.first_state = torch.zeros(3)

    async def process(self, stream, frame):
        pass


def worker(device="cpu"):
    return loading.load(Spec("model", Model, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
@pytest.mark.parametrize(
    "view", [lambda t: t[7], lambda t: t[:, 7], lambda t: t[1, 1], lambda t: t[:0], lambda t: t[:1, 1]]
)
def test_a_view_is_saved_without_the_batch_behind_it(dtype, view):
    handler, state = worker(), view((10 * torch.randn(300, 300)).to(dtype))
    snapshot = handler.snapshot(state)
    assert sum(map(len, snapshot)) < 3000
    restored = handler.restore(snapshot)
    assert restored.dtype == dtype
    assert torch.equal(restored, state)


def test_the_handlers_models_are_referred_to_and_its_tensors_copied():
    old, new = worker(), worker()
    snapshot = old.snapshot({"net": old.net, "layer": old.net[0], "h": old.first_state})
    assert sum(map(len, snapshot)) < 1000
    state = new.restore(snapshot)
    assert state["net"] is new.net
    assert state["layer"] is new.net[0]
    assert state["h"] is not new.first_state


def test_a_device_tensor_is_restored_to_the_new_workers_device():
    owned = _pickles._Owned(worker(), "meta")
    data = torch.ones(2).view(torch.uint8).numpy()
    assert _pickles._tensor(owned, data, "float32", (2,), on_cpu=False).device.type == "meta"
    assert _pickles._tensor(owned, data, "float32", (2,), on_cpu=True).device.type == "cpu"


def test_a_model_that_the_new_code_lacks_is_named():
    old = worker()
    with pytest.raises(pickle.UnpicklingError, match="the handler's 'net'"):
        streamproc.Handler().restore(old.snapshot(old.net))


def test_tensors_in_a_result_travel_as_arrays():
    tensors = [torch.eye(2, requires_grad=True).T, torch.ones(2, dtype=torch.bfloat16), torch.tensor(3)]
    assert [array.tolist() for array in codec.decode(codec.encode(tensors))] == [[[1, 0], [0, 1]], [1, 1], 3]
