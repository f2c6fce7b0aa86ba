"""A function of a batch, run through one CUDA graph per batch-size bucket."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar, cast

import torch

Result = TypeVar("Result", bound=torch.Tensor | tuple[torch.Tensor, ...])

# Libraries pick kernels and allocate workspaces in their first calls, which a capture does not allow.
_WARM_UP_CALLS = 3
# The share of an item's values that may differ, since rounding can tip a near tie such as an argmax.
_MAY_DIFFER = 0.02


class Graphed(Generic[Result]):
    """Calls `fn` on a batch padded to the next of `sizes`, as one graph launch on a GPU.

        self.forward = Graphed(self.cell, torch.zeros(256, device=device), torch.zeros(256, device=device))
        state = self.forward(inputs, state)  # any number of items

    `examples` has one item, without the batch dimension, for each of `fn`'s arguments. They fix the shapes,
    dtypes and device, and are what a batch is padded with. `fn` returns a tensor or a tuple of tensors, each
    with the batch first, and runs without gradients. It must treat items independently, and must neither wait
    for the device (`.item()`, `.cpu()`, a boolean mask) nor branch on anything but the batch size.

    Every size is warmed up and captured here, so build this in the handler's `__init__`. More sizes cost
    start-up time and waste less on padding. A batch over the largest size is split. Results are copies that
    later calls do not touch. Call it from one thread. If a capture fails, this raises
    RuntimeError, and `fn` can still be called directly.

    On a CPU `fn` runs eagerly on the same padded batches. Padding only costs time there, so give a
    large model `sizes=[1]`.
    """

    def __init__(
        self,
        fn: Callable[..., Result],
        *examples: torch.Tensor,
        sizes: Iterable[int] = (1, 2, 4, 8, 16, 32, 64),
    ) -> None:
        self._sizes = sorted(set(sizes))
        if not self._sizes or self._sizes[0] < 1:
            raise ValueError(f"sizes must be one or more numbers >= 1, not {self._sizes}")
        devices = {example.device for example in examples}
        if len(devices) != 1:
            raise ValueError(f"Graphed needs one or more examples on one device, not on {len(devices)}")
        (device,) = devices
        # A graph holds only addresses, so this is what keeps the weights behind them alive.
        self._fn = fn
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._examples = [example.clone() for example in examples]
            self._inputs = [torch.stack([example] * self._sizes[-1]) for example in self._examples]
        calls = [functools.partial(fn, *(whole[:size] for whole in self._inputs)) for size in self._sizes]
        with torch.no_grad():
            replays = _capture(calls, device)
        #: Whether there are graphs. Only a CUDA device has them.
        self.captured = replays is not None
        self._runs = replays or calls
        # A function that returns the wrong thing fails now, before the worker is ready.
        self(*(example[None] for example in self._examples))

    def __call__(self, *inputs: torch.Tensor) -> Result:
        """Return what `fn(*inputs)` would. Inputs are converted to the examples' dtypes and device."""
        count = len(inputs[0]) if inputs else 0
        shapes = [tuple(tensor.shape) for tensor in inputs]
        wanted = [(count, *example.shape) for example in self._examples]
        if shapes != wanted:
            raise ValueError(f"the inputs have shapes {shapes}, not {wanted}")
        step = self._sizes[-1]
        with torch.no_grad():
            parts = [
                self._run([tensor[start : start + step] for tensor in inputs])
                for start in range(0, max(count, 1), step)
            ]
        outputs = parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))
        return cast(Result, outputs[0] if self._single else outputs)

    def verify(self, *inputs: torch.Tensor, tolerance: float = 0.01) -> None:
        """Raise RuntimeError unless the graph of every size gives what `fn` itself does.

        `inputs` is a batch of the largest size, whose items differ from each other and from the examples.
        `tolerance` is both absolute and relative. Each input goes through `fn` many times, so this is not for
        a function that changes state.
        """
        if any(len(tensor) < self._sizes[-1] for tensor in inputs):
            raise ValueError(f"verify needs a batch of {self._sizes[-1]}")
        for size in self._sizes:
            # Each size starts at another item, or an output left over from the last replay would pass.
            pairs = zip(inputs, self._examples, strict=True)
            batch = [tensor[-size:].to(example).contiguous() for tensor, example in pairs]
            with torch.no_grad():
                found, wanted = self._run(batch), self._fn(*batch)
            plain = cast(tuple[torch.Tensor, ...], (wanted,) if self._single else wanted)
            for ours, theirs in zip(found, plain, strict=True):
                close = torch.isclose(ours.float(), theirs.float(), tolerance, tolerance, equal_nan=True)
                if (share := 1 - float(close.reshape(size, -1).float().mean(1).min())) > _MAY_DIFFER:
                    raise RuntimeError(
                        f"the graph for a batch of {size} differs from the plain function "
                        f"in {share:.0%} of an item's values"
                    )

    def _run(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        count = len(inputs[0])
        bucket = bisect.bisect_left(self._sizes, count)
        size = self._sizes[bucket]
        for whole, tensor, example in zip(self._inputs, inputs, self._examples, strict=True):
            whole[:count] = tensor
            if count < size:
                # What an earlier batch left here could be the index of another stream's row.
                whole[count:size] = example
        result = self._runs[bucket]()
        self._single = not isinstance(result, tuple)
        outputs = result if isinstance(result, tuple) else (result,)
        for output in outputs:
            if not isinstance(output, torch.Tensor) or output.shape[:1] != (size,):
                found = tuple(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
                raise ValueError(
                    f"the function must return tensors with the batch of {size} first, not {found}"
                )
        # The next replay, of any size, overwrites the graph's own outputs.
        return tuple(output[:count].clone() for output in outputs)


def _capture(
    calls: Sequence[Callable[[], Result]], device: torch.device
) -> list[Callable[[], Result]] | None:
    """Return, for each call, a function that replays it."""
    if device.type != "cuda":
        return None
    replays: list[Callable[[], Result]] = []
    with torch.cuda.device(device):
        pool = torch.cuda.graph_pool_handle()
        side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        side.wait_stream(torch.cuda.current_stream())
        # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
        for call in reversed(calls):
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_CALLS):
                    call()
                graph = torch.cuda.CUDAGraph()
                try:
                    # thread_local lets `decode` threads go on uploading during a capture.
                    with torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local"):
                        result = call()
                except RuntimeError:
                    # When a capture fails, torch can leave its stream current and its allocator serving the
                    # graph's pool. The outer `with` restores the stream, and this call the allocator.
                    with contextlib.suppress(AttributeError, RuntimeError):  # It had stopped by itself.
                        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                    raise
            # The first launch uploads the graph to the device, which no frame should wait for.
            graph.replay()
            torch.cuda.synchronize()
            replays.append(functools.partial(_replay, graph, result))
    return replays[::-1]


def _replay(graph: torch.cuda.CUDAGraph, result: Result) -> Result:
    graph.replay()
    return result
