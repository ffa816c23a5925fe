"""Loads a model's matrices through a back end's linear methods."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from halimede.kernels.layers import Linear
from halimede.kernels.linear import LinearMethod, Matrix, PackedWeights, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import LazyWeight, Part, Quantized, Weight, format_name, segments
from halimede.kernels.weights.lora import AdapterRoom, Lora


class MatrixStore:
    fuses_gates = False  # one kernel does the gates and their values, so they need one format

    def __init__(
        self,
        methods: Sequence[LinearMethod[Any, Any, Any]],
        memory: WeightMemory,
        dtype: torch.dtype,
        adapters: AdapterRoom | None = None,
    ) -> None:
        """Weights that are not quantized are rounded to `dtype`."""
        self.memory, self.dtype, self.adapters = memory, dtype, adapters
        self.formats: Counter[str] = Counter()  # weights, by the name of their format
        self.short_lived = False  # the weights will soon be replaced, so nothing slow is worth deriving from them
        self.loras: list[Lora] = []
        self._methods = {method.name: method for method in methods}

    def load(self, layer: Linear) -> Matrix:
        return self.with_lora(self.load_experts([layer]), [layer.weight], bias=layer.bias)

    def load_experts(self, experts: Sequence[Linear]) -> Matrix:
        """They have one shape."""
        weights = [expert.weight for expert in experts]

        def make() -> list[PackedWeights]:
            return [self.pack(parts, experts[0].gated) for parts in self.read(weights, experts[0])]

        return self.register(self.assemble(experts, self.packed(weights, make)))

    def load_per_head(self, heads: Sequence[Linear]) -> Matrix:
        """For `Ops.linear_heads`."""
        return self.with_lora(self.load_experts(heads), [head.weight for head in heads], by_head=True)

    def load_head(self, layer: Linear) -> Matrix:
        """For `Ops.head`."""
        return self.load(layer)

    def tie(self, head: Matrix, table: Weight) -> Matrix:
        """The head as an embedding too. Each has adapters of its own."""
        return self.with_lora(replace(head, lora=None), [table])

    def keep_packed(self, source: str, expected_bytes: int) -> None:
        """Allows packed matrices to be kept for the next start. `source` names all that they are made from."""

    def finish(self, complete: bool) -> None:
        """Loading has ended."""

    def read(self, weights: Sequence[Weight], layer: Linear) -> list[Sequence[Part]]:
        """For each segment, every expert's part."""
        whole = len(weights) > 1 or (layer.gated and self.fuses_gates)
        return list(zip(*segments(weights, whole, self.dtype), strict=True))

    def pack(self, parts: Sequence[Part], gated: bool) -> PackedWeights:
        method = next(method for method in self._methods.values() if method.supports(parts[0]))
        return _describe(method.name, parts, method.load(parts, gated, self.memory))

    def packed(self, weights: Sequence[Weight], make: Callable[[], list[PackedWeights]]) -> list[PackedWeights]:
        """The segments of the next matrix, which is made of `weights`. A store with a cache need not call `make`."""
        return make()

    def assemble(self, experts: Sequence[Linear], packed: list[PackedWeights]) -> Matrix:
        layer, parts, first = experts[0], [], 0
        biases = [expert.bias for expert in experts if expert.bias is not None]
        for weights in packed:
            method = self._methods[weights.method]
            bias = torch.stack(biases)[:, first : first + weights.outputs] if biases else None
            parts.append(Segment(method, weights, first, method.load_bias(bias, weights, layer.gated, self.memory)))
            first += weights.outputs
        return Matrix(parts, layer.activation, layer.gated, float(layer.scale), float(layer.limit))

    def register(self, matrix: Matrix) -> Matrix:
        for weights in (segment.weights for segment in matrix.segments):
            self.formats[weights.name] += weights.count * weights.outputs * weights.inputs
        return matrix

    def make_lora(self, weights: Sequence[LazyWeight], by_head: bool, room: AdapterRoom) -> Lora:
        return Lora(weights, by_head, room, self.memory.device, self.memory.dtype)

    def with_lora(
        self, matrix: Matrix, weights: Sequence[Weight], by_head: bool = False, bias: torch.Tensor | None = None
    ) -> Matrix:
        named = [weight for weight in weights if isinstance(weight, LazyWeight) and weight.origins]
        if self.adapters and named:
            matrix.lora = self.make_lora(named, by_head, self.adapters)
            matrix.lora.bias = bias
            self.loras.append(matrix.lora)
        return matrix


def _describe(method: str, parts: Sequence[Part], tensors: dict[str, torch.Tensor]) -> PackedWeights:
    part, name = parts[0], format_name(parts[0])
    if isinstance(part, Quantized):
        return PackedWeights(
            method, tensors, name, len(parts), len(part), part.inputs, part.format, part.depth, part.block
        )
    return PackedWeights(method, tensors, name, len(parts), len(part), part.shape[1])
