"""A back end: the parts that it offers, and how a model's code becomes a step on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.cache import CacheLayout
from halimede.kernels.layers import Attention
from halimede.kernels.linear import Rows
from halimede.kernels.matrices import MatrixStore
from halimede.kernels.memory import lazy_tensor
from halimede.kernels.moe import MoeMethod
from halimede.kernels.ops import Ops, TensorParallel
from halimede.kernels.sampling import Sampler
from halimede.protocol.errors import LoadError


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype  # of those that are not quantized
    cache: torch.dtype
    batch_invariant: bool = False  # sums keep one order whatever the batch, as they always do in the CPU kernels
    bfloat16_products: bool = False  # on a CPU's matrix unit; otherwise a CPU multiplies in float32


@dataclass
class Body(Generic[Rows]):
    """What a model's code gives once its layers have run."""

    outputs: Sequence[Rows] = ()  # that were asked for
    head: Callable[[Ops[Rows]], Rows] | None = None  # goes on with the picked rows


class Forwarded(NamedTuple):
    """A `Body` of one step, as tensors. They are valid until the next step, and the logits until the next call."""

    outputs: Sequence[Tensor]
    head: Callable[[StepContext], Tensor] | None


ModelCode = Callable[[Ops[Any]], Body[Any]]
RunBody = Callable[[StepContext], Forwarded]


class Kernels(ABC):
    device: torch.device
    dtype: torch.dtype  # of activations
    layout: CacheLayout
    matrices: MatrixStore
    moe: MoeMethod[Any, Any, Any]
    sampler: Sampler

    def __init__(
        self, batch: Batch, precision: Precision, attention_backends: Sequence[AttentionBackend[Any, Any, Any]]
    ) -> None:
        self.batch, self.precision = batch, precision
        self.attention_backends = {backend.name: backend for backend in attention_backends}

    def constant(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A small tensor, where the kernels can read it."""
        return values.to(self.device, dtype, copy=True).contiguous()

    def buffer(self, *shape: int) -> Tensor:
        """Zeroed activations, for `Ops.wrap`."""
        if self.device.type == "cpu" and all(shape):
            return lazy_tensor(shape, self.dtype)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def integers(self) -> Tensor:
        """Zeros, one for each token of a step."""
        return self.constant(torch.zeros(self.batch.max_tokens), torch.int32)

    def add_attention(self, layer: Attention) -> Attention:
        """The layer, with its backend and its place in the cache."""
        able = [name for name, backend in self.attention_backends.items() if backend.supports(layer)]
        if not able:
            names = ", ".join(self.attention_backends)
            raise LoadError(f"attn: {names} has no kernel for this model's {layer.kind}; leave attn out")
        return replace(layer, backend=able[0], place=self.layout.place_attention(layer))

    @abstractmethod
    def compile(self, code: ModelCode, cache: Tensor, peers: TensorParallel | None = None) -> RunBody:
        """A function that runs the code's operations on whatever the batch then holds."""

    def close(self) -> None:  # noqa: B027
        """Stops any threads."""
