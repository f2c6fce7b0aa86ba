"""What each stream of a load sends, and which replies are right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from streamproc._bench.models import GRU_WIDTH, IMAGE_SHAPE, Array, gru_weights, sampled_sum


class Script(Protocol):
    """One stream's side of a workload."""

    def frame(self, seq: int) -> Any: ...

    def accepts(self, seq: int, reply: Any) -> bool:
        """Whether the reply is right. Called in order, and only for the frames that got a result."""


class Unchecked:
    """The user's frames, round and round. Nothing is known about the replies."""

    def __init__(self, frames: Sequence[Any], stream: int) -> None:
        self._frames = frames

    def frame(self, seq: int) -> Any:
        return self._frames[seq % len(self._frames)]

    def accepts(self, seq: int, reply: Any) -> bool:
        return True


class GruScript:
    """Every stream walks one cycle of inputs, each from its own place in it."""

    def __init__(self, stream: int) -> None:
        self._reference = _gru_reference()
        self._start = stream % _GruReference.CYCLE
        self._results = 0
        self._state: Array = np.zeros(GRU_WIDTH, np.float32)

    def frame(self, seq: int) -> Array:
        return self._reference.inputs[(self._start + seq) % _GruReference.CYCLE]

    def accepts(self, seq: int, reply: Any) -> bool:
        if not isinstance(reply, np.ndarray) or reply.shape != (GRU_WIDTH,):
            return False
        reference = self._reference
        place = (self._start + seq) % reference.CYCLE
        if seq == self._results:
            wanted = reference.projections[min(seq, reference.MEMORY)][place]
        else:
            # After a drop the precomputed values no longer apply, so compute this step.
            wanted = reference.step(place, self._state).dot(reference.direction)
        self._results += 1
        self._state = reply
        return bool(abs(float(reply.dot(reference.direction)) - wanted) < 1e-3)


class _GruReference:
    """The right replies, from numpy alone. The load shares the server's cores, so a check must be cheap:

    replies are compared along one random direction, with values worked out in advance.
    """

    CYCLE = 67
    #: After this many steps the first state is forgotten to within rounding, so the replies cycle too.
    MEMORY = 48

    def __init__(self) -> None:
        random = np.random.default_rng(1)
        inputs = random.standard_normal((self.CYCLE, GRU_WIDTH), np.float32)
        self.inputs: list[Array] = list(inputs)
        self.direction = random.standard_normal(GRU_WIDTH, np.float32)
        self._weights = gru_weights()
        self._fresh = self._gates(inputs, "ih")
        #: By a stream's age in frames, then by its place in the cycle.
        self.projections: list[list[float]] = []
        states: Array = np.zeros_like(inputs)
        for _ in range(self.MEMORY + 1):
            states = self.step(slice(None), np.roll(states, 1, axis=0))
            self.projections.append((states * self.direction).sum(axis=1).tolist())

    def step(self, places: int | slice, states: Array) -> Array:
        """The states after the inputs at these places in the cycle."""
        fresh, kept = (
            np.split(self._fresh[places], 3, axis=-1),
            np.split(self._gates(states, "hh"), 3, axis=-1),
        )
        reset, update = (1 / (1 + np.exp(-fresh[gate] - kept[gate])) for gate in (0, 1))
        result: Array = (1 - update) * np.tanh(fresh[2] + reset * kept[2]) + update * states
        return result

    def _gates(self, values: Array, side: str) -> Array:
        # `einsum` avoids BLAS, whose threads spin on the cores that the server needs.
        gates: Array = np.einsum("...i,gi->...g", values, self._weights[f"weight_{side}"])
        return gates + self._weights[f"bias_{side}"]


_gru_reference = functools.cache(_GruReference)


class FramesScript:
    def __init__(self, stream: int) -> None:
        self._images = _images()
        self._stream = stream
        self._total = 0

    def frame(self, seq: int) -> Array:
        return self._images[(self._stream + seq) % len(self._images)][0]

    def accepts(self, seq: int, reply: Any) -> bool:
        value = self._images[(self._stream + seq) % len(self._images)][1]
        self._total += value
        return isinstance(reply, np.ndarray) and reply.tolist() == [value, self._total]


@functools.cache
def _images() -> list[tuple[Array, int]]:
    images = np.random.default_rng(2).integers(0, 256, (11, *IMAGE_SHAPE), np.uint8)
    return [(image, sampled_sum(image)) for image in images]


class SleeperScript:
    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._total = 0

    def frame(self, seq: int) -> int:
        return 1000 * (self._stream + 1) + seq

    def accepts(self, seq: int, reply: Any) -> bool:
        self._total += self.frame(seq)
        return isinstance(reply, int) and reply == self._total


#: For each built-in workload: its handler as `serve` takes it, and a stream's script from its number.
WORKLOADS: dict[str, tuple[str, Callable[[int], Script]]] = {
    "gru": ("gru=streamproc._bench.workloads:Gru", GruScript),
    "frames": ("frames=streamproc._bench.workloads:Frames", FramesScript),
    "sleeper": ("sleeper=streamproc._bench.workloads:Sleeper", SleeperScript),
}
