"""Matrices of any format. Quantized ones keep a byte for each code, and are widened at each use."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.linear import LinearMethod, PackedWeights, Product, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Part, Quantized, joined

Counts = list[int]
"""The rows are sorted by expert, and each has so many."""


class WidenedLinear(LinearMethod[EagerOps, Tensor, Counts]):
    name = "widened"

    def supports(self, part: Part) -> bool:
        return True

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        part = joined(parts, memory.dtype)
        if not isinstance(part, Quantized):
            return {"floats": memory.copy(part)}
        order = {} if part.order is None else {"order": part.order}
        return {name: memory.copy(values) for name, values in (part.tensors | order).items()}

    def apply(self, ops: EagerOps, segment: Segment, product: Product[Tensor, Counts]) -> None:
        size, counts = segment.weights.outputs, product.routes or [len(product.x)]
        outs = product.out[:, segment.first : segment.first + size].split(counts)
        for expert, (x, out) in enumerate(zip(product.x.split(counts), outs, strict=True)):
            if len(x):
                weight = _widened(segment.weights, slice(expert * size, (expert + 1) * size)).to(x.dtype)
                out.copy_(F.linear(x, weight, None if segment.bias is None else segment.bias[expert]))

    def embed(self, ops: EagerOps, weights: PackedWeights, ids: Tensor, first: int, scale: float) -> Tensor:
        rows = ids[: ops.rows] - first
        inside = rows.clamp(0, weights.outputs - 1)
        return torch.where((rows == inside)[:, None], _widened(weights, inside).to(ops.kernels.dtype) * scale, 0)


def _widened(weights: PackedWeights, rows: Tensor | slice) -> Tensor:
    if weights.format is None:
        return weights.tensors["floats"][rows]
    tensors = weights.tensors
    bare = Quantized(
        weights.format.bits,
        tensors["codes"],
        tensors["scales"],
        weights.inputs,
        floats=weights.format.floats,
        table=weights.format.table,
    )
    return bare.with_tensors(tensors)[rows].dequantize()
