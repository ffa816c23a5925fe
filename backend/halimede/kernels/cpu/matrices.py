"""Prepared matrices, and the kernel calls that multiply by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halimede.kernels.cpu import dense, quantized
from halimede.kernels.cpu.compiler import Argument, Formatted
from halimede.kernels.cpu.packing import Panels, strip_rows
from halimede.kernels.cpu.pool import Kernel
from halimede.kernels.cpu.quantized_layout import PanelLayout
from halimede.kernels.formats import GROUP
from halimede.kernels.interface import Activation, Linear

_UNUSED = {"scales": torch.empty(1), **dict.fromkeys(("firsts", "strays", "order"), torch.empty(1, dtype=torch.int32))}


class Segment(NamedTuple):
    """A run of a matrix's outputs that has one format."""

    panels: Panels
    first: int  # of those outputs
    bias: Tensor  # for each expert, in the panels' order

    @property
    def weights(self) -> tuple[Argument, ...]:
        """As its kernels take them."""
        p, tensors = self.panels, _UNUSED | self.panels.tensors
        data = tensors["panels"]
        if p.format:
            return Formatted(data, p.format), data.shape[1], p.depth // p.block, p.block // GROUP
        return data, data.shape[1], tensors["scales"], tensors["firsts"], tensors["strays"]

    @property
    def order(self) -> tuple[Tensor, int]:
        return (_UNUSED | self.panels.tensors)["order"], int("order" in self.panels.tensors)

    @property
    def records(self) -> tuple[int, int, int, int]:
        """What shapes a quantized format's activations: groups, a record's bytes, the zero, and if it is halved."""
        assert self.panels.format
        layout = PanelLayout(self.panels.format)
        return self.panels.depth // GROUP, layout.record, layout.zero, int(layout.runs == 2)

    def embedding(self) -> tuple[Kernel, tuple[Argument, ...]]:
        return (quantized.embed, (*self.weights, *self.order)) if self.panels.format else (dense.embed, self.weights)


@dataclass
class Packed:
    segments: list[Segment]
    activation: Activation | None
    gated: bool
    scale: float
    limit: float
    screen: "Packed | None" = None  # of an output head: a copy with fewer bits

    @classmethod
    def of(cls, experts: Sequence[Linear], parts: list[Panels]) -> "Packed":
        dense, segments, first = experts[0], [], 0
        for panels in parts:
            count = panels.outputs * (1 + dense.gated)
            biases = [torch.zeros(count) if e.bias is None else e.bias[first : first + count].float() for e in experts]
            segments.append(Segment(panels, first, torch.stack(biases)[:, strip_rows(count, dense.gated)].contiguous()))
            first += count
        return cls(segments, dense.activation, dense.gated, float(dense.scale), float(dense.limit))

    @property
    def outputs(self) -> int:
        return sum(segment.panels.outputs for segment in self.segments)

    @property
    def inputs(self) -> int:
        return self.segments[0].panels.inputs
