"""Runs a self-test on both sides, and says how far apart they may be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halimede.kernels.backend import Precision
from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.eager.backend import EagerKernels, EagerOps
from halimede.kernels.layers import Linear, Norm
from halimede.kernels.reference.backend import ReferenceKernels
from halimede.kernels.weights.formats import LazyWeight, Part
from halimede.kernels.weights.lora import AdapterRoom
from halimede.kernels.weights.samples import random_quantized
from halimede.protocol.cache import CacheGroup
from halimede.runner.step.batch import BatchLimits, StagedWriter

MakeKernels = Callable[[Batch, Precision, AdapterRoom], EagerKernels]

LONGEST = 2304


class Harness:
    """One side of a self-test. Both sides draw the same inputs, rounded as the side under test must round them."""

    def __init__(
        self,
        make: MakeKernels,
        device: torch.device,
        precision: Precision,
        block_size: int,
        axes: int = 1,
        more: tuple[CacheGroup, ...] = (),
    ) -> None:
        self.writer = StagedWriter(BatchLimits(64, 8, (CacheGroup.full(block_size, LONGEST), *more), 4, axes), device)
        self.kernels = make(self.writer.batch, precision, AdapterRoom(slots=2, rank=20))
        self.matrices = self.kernels.matrices
        self._generator = torch.Generator().manual_seed(0)

    def ops(self, context: StepContext | None = None, cache: Tensor | None = None, picked: bool = False) -> EagerOps:
        return self.kernels.ops(context or StepContext(0, 0), torch.empty(0) if cache is None else cache, None, picked)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.kernels.precision.weights)

    def rows(self, count: int, width: int) -> Tensor:
        return self.kernels.constant(self.random(count, width), self.kernels.dtype)

    def dense(
        self, outputs: int, inputs: int, biased: bool = False, forms: Sequence[str] = (), **options: Any
    ) -> Linear:
        """With several quantized `forms`, each has an equal share of the outputs."""
        parts: list[Part] = [random_quantized(form, outputs // len(forms), inputs, self._generator) for form in forms]
        parts = parts or [self.random(outputs, inputs, scale=inputs**-0.5)]
        return Linear(
            LazyWeight("", (outputs, inputs), lambda: parts), self.random(outputs) if biased else None, **options
        )

    def norm(self, width: int, biased: bool = False) -> Norm:
        weight, bias = (self.kernels.constant(1 + self.random(width, scale=0.3)) for _ in range(2))
        return Norm(weight, 1e-2, bias if biased else None)


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding to this type explains in one row.

    A rounding is off by eps / sqrt(12) on average. Attention has the most: Q, K, V, the odds and the output, and its
    softmax doubles or trebles those of Q and K. That adds up to 1.3 eps, and the worst row may have half as much again.
    float32's error is that of a sum over the longest context instead. With 8 bits, both sides round alike but for ties.
    """
    if dtype == torch.int8:
        return 1 / 127
    if dtype == torch.float8_e4m3fn:
        return 1 / 64
    return 2 * torch.finfo(dtype).eps * (LONGEST**0.5 if dtype == torch.float32 else 1)


@dataclass(frozen=True)
class SelfTest:
    name: str
    run: Callable[[Harness], Iterator[Tensor]]
    basic: bool = False  # it is tried at every start
    cache: torch.dtype | None = None
    block_size: int = 16
    axes: int = 1
    invariant: bool = False
    more: tuple[CacheGroup, ...] = ()

    def harness(self, make: MakeKernels, device: torch.device, precision: Precision) -> Harness:
        own = Precision(precision.weights, self.cache or precision.cache, self.invariant or precision.batch_invariant)
        return Harness(make, device, own, self.block_size, self.axes, self.more)

    def error(self, make: MakeKernels, device: torch.device, precision: Precision) -> float:
        """The worst row's relative error, as a share of what rounding explains: a pass is at most 1, and not NaN."""
        sides = (make, device), (ReferenceKernels, torch.device("cpu"))
        found, wanted = (
            [rows.float().cpu() for rows in self.run(self.harness(side, place, precision))] for side, place in sides
        )
        errors = torch.cat([(a - b).norm(dim=1) / b.norm(dim=1) for a, b in zip(found, wanted, strict=True)])
        summing = torch.float32 if device.type == "cpu" else torch.float16  # cards may multiply float32 as TF32
        return float(errors.max()) / max(
            tolerance(dtype) for dtype in (precision.weights, self.cache or precision.cache, summing)
        )
