"""Matrices in the layout of the kernel that multiplies by them. A `LinearMethod` owns one such layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from halimede.kernels.layers import Activation
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Format, Part
from halimede.kernels.weights.lora import Lora

Rows = TypeVar("Rows")
"""A back end's activations, with a row for each token. Only that back end's operations take them."""

OpsT = TypeVar("OpsT")
"""A back end's `Ops`."""

Routes = TypeVar("Routes")
"""How a back end says which expert each row goes to."""


@dataclass
class PackedWeights:
    """`count` matrices of one shape and format, one after another."""

    method: str
    tensors: dict[str, Tensor]  # from `LinearMethod.load`
    name: str  # of the format
    count: int
    outputs: int  # of each, with its gates
    inputs: int
    format: Format | None = None  # these three are for quantized weights
    depth: int = 0
    block: int = 0


@dataclass
class Segment:
    """A run of a matrix's outputs that has one format."""

    method: "LinearMethod[Any, Any, Any]"
    weights: PackedWeights
    first: int  # of those outputs
    bias: Tensor | None  # from `LinearMethod.load_bias`


@dataclass
class Matrix:
    """A `Linear` that is ready to run, or one for each expert."""

    segments: list[Segment]
    activation: Activation | None
    gated: bool
    scale: float
    limit: float
    lora: Lora | None = None
    estimate: "Matrix | None" = None  # of an output head: a copy with fewer bits

    @property
    def inputs(self) -> int:
        return self.segments[0].weights.inputs

    @property
    def outputs(self) -> int:
        """With its gates."""
        return sum(segment.weights.outputs for segment in self.segments)

    @property
    def transforms(self) -> bool:
        """Whether anything follows the product and its bias."""
        return bool(self.activation or self.gated or self.scale != 1)


@dataclass
class Product(Generic[Rows, Routes]):
    """One use of a matrix."""

    matrix: Matrix
    x: Rows
    out: Rows
    routes: Routes | None = None
    terms: Rows | None = None  # of LoRA, for a kernel that also activates, to add before it does
    shared: dict[object, Rows] = field(default_factory=dict)  # forms of `x` that one segment leaves for the next
    activates: bool = True  # otherwise it stops after the bias

    def columns(self: "Product[Tensor, Routes]", segment: Segment) -> Tensor:
        """Those of `out` that a segment writes."""
        if len(self.matrix.segments) == 1:
            return self.out
        return self.out.narrow(1, segment.first, segment.weights.outputs)


class LinearMethod(ABC, Generic[OpsT, Rows, Routes]):
    """A back end lists its methods, and each segment goes to the first that supports it."""

    name: ClassVar[str]

    @abstractmethod
    def supports(self, part: Part) -> bool: ...

    @abstractmethod
    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        """Packs a part for each expert. If `gated`, the first half of its outputs are the gates.

        What it takes from `memory` may hold an earlier load's weights, which these then replace in place.
        """

    @abstractmethod
    def apply(self, ops: OpsT, segment: Segment, product: Product[Rows, Routes]) -> None:
        """Writes the segment's columns of `product.out`, with their bias, activation and scale."""

    @abstractmethod
    def embed(self, ops: OpsT, weights: PackedWeights, ids: Tensor, first: int, scale: float) -> Rows:
        """As `Ops.embed`. It reads the packed form, so that a tied table is held once."""

    def load_bias(
        self, bias: Tensor | None, weights: PackedWeights, gated: bool, memory: WeightMemory
    ) -> Tensor | None:
        """`bias` is [experts, outputs]."""
        return None if bias is None else bias.to(memory.device, memory.dtype, copy=True).contiguous()
