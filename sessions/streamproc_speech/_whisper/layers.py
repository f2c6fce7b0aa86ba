"""The parts that Whisper's encoder and decoder share, built straight from a checkpoint's tensors."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streamproc import SetupError

Layer = Callable[[Tensor], Tensor]


@dataclass
class WhisperWeights:
    """Hands out a checkpoint's tensors as layers on one device."""

    tensors: dict[str, Tensor]
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.device.type == "cuda" else torch.float32

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise SetupError(f"the model's weights lack {name}")
        return self.tensors[name].to(self.device, self.dtype)

    def zeros(self, *shape: int) -> Tensor:
        if self.device.type == "cpu" and self.dtype == torch.float32:
            # Unlike torch, numpy leaves it to the system to zero each page at its first use.
            return torch.from_numpy(np.zeros(shape, np.float32))
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def norm(self, name: str) -> Layer:
        weight, bias = self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias")
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias)

    def linear(self, *names: str) -> Layer:
        """The named projections of one input as one product, with their outputs side by side."""
        weights = [self.tensor(f"{name}.weight") for name in names]
        biases = [
            self.tensor(f"{name}.bias") if f"{name}.bias" in self.tensors else weight.new_zeros(len(weight))
            for name, weight in zip(names, weights, strict=True)
        ]
        weight, bias = torch.cat(weights), torch.cat(biases)
        if self.device.type == "cpu" and _has_half_weight_kernel():
            # A decoder step is bound by reading weights. Whisper was published in half precision, so
            # keeping it so loses nothing. Unlike dynamic int8, no scale is shared between streams.
            packed: Hashable = torch.ops.quantized.linear_prepack_fp16(weight, bias)
            kernel = torch.ops.quantized.linear_dynamic_fp16
            return lambda x: kernel(x, packed)
        return lambda x: functional.linear(x, weight, bias)

    def feed_forward(self, block: str) -> Layer:
        norm = self.norm(f"{block}.final_layer_norm")
        widen, narrow = self.linear(f"{block}.fc1"), self.linear(f"{block}.fc2")
        return lambda x: narrow(torch.ops.aten.gelu_(widen(norm(x)))).add_(x)


class SelfAttention:
    """The projections around one block's self-attention."""

    def __init__(self, weights: WhisperWeights, block: str) -> None:
        self.norm = weights.norm(f"{block}.self_attn_layer_norm")
        self.project = weights.linear(*(f"{block}.self_attn.{part}_proj" for part in "qkv"))
        self.merge = weights.linear(f"{block}.self_attn.out_proj")


@functools.cache
def _has_half_weight_kernel() -> bool:
    """Only x86 builds of torch have it."""
    try:
        packed = torch.ops.quantized.linear_prepack_fp16(torch.ones(1, 1), None)
        torch.ops.quantized.linear_dynamic_fp16(torch.ones(1, 1), packed)
    except (AttributeError, RuntimeError):
        return False
    return True
