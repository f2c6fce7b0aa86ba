"""The built-in workloads' arithmetic, apart from any server, so that peers can run the very same."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from streamproc.errors import SetupError

Array = npt.NDArray[Any]

GRU_WIDTH = 256
IMAGE_SHAPE = (480, 640, 3)


def gru_weights() -> dict[str, Array]:
    """The same weights in every process, named as torch's GRUCell names them."""
    random = np.random.default_rng(0)
    bound = GRU_WIDTH**-0.5
    matrix, vector = (3 * GRU_WIDTH, GRU_WIDTH), (3 * GRU_WIDTH,)
    shapes = {"weight_ih": matrix, "weight_hh": matrix, "bias_ih": vector, "bias_hh": vector}
    return {name: random.uniform(-bound, bound, shape).astype(np.float32) for name, shape in shapes.items()}


class GruModel:
    """One GRUCell step for a batch, on one thread."""

    def __init__(self, device: str = "cpu") -> None:
        try:
            import torch
        except ModuleNotFoundError as error:
            raise SetupError(
                "the gru workload needs torch: pip install torch, or use another workload"
            ) from error

        torch.set_num_threads(1)
        self._device = device
        self._from_numpy = torch.from_numpy
        self._cell = torch.nn.GRUCell(GRU_WIDTH, GRU_WIDTH).requires_grad_(False)
        self._cell.load_state_dict({name: torch.from_numpy(array) for name, array in gru_weights().items()})
        self._cell.to(device)

    @staticmethod
    def first_state() -> Array:
        return np.zeros(GRU_WIDTH, np.float32)

    def step(self, items: Sequence[tuple[Array, Array]]) -> list[Array]:
        """Turn each (input, state) into the next state, which is also the reply."""
        pairs = np.concatenate([array for item in items for array in item]).reshape(len(items), 2, GRU_WIDTH)
        inputs, states = self._from_numpy(pairs).to(self._device).unbind(1)
        return list(self._cell.forward(inputs, states).cpu().numpy())


class FramesModel:
    """Next to no work on a large input, so that what is measured is moving the input."""

    @staticmethod
    def first_state() -> Array:
        return np.zeros(2, np.int64)

    def step(self, items: Sequence[tuple[Array, Array]]) -> list[Array]:
        """Turn each (image, state) into the image's sampled sum and the stream's running total of those."""
        sums = [(sampled_sum(image), state[1]) for image, state in items]
        return [np.array([value, total + value]) for value, total in sums]


def sampled_sum(image: Array) -> int:
    """The sum over a grid of pixels that ends at the image's last."""
    return int(image[15::16, 15::16].sum())
