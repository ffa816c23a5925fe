"""Weights that are not quantized, with a row for each output."""

# mypy: allow-untyped-defs
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import Candidate, ProductCase, Size
from halimede.kernels.gpu.linear import base
from halimede.kernels.gpu.linear.base import DeviceLinear, DeviceProduct
from halimede.kernels.gpu.linear.tiled import Tile, launch, load_inputs
from halimede.kernels.linear import PackedWeights, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Part

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps


class UnquantizedLinear(DeviceLinear):
    name = "unquantized"

    def supports(self, part: Part) -> bool:
        return isinstance(part, Tensor)

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        floats = [part for part in parts if isinstance(part, Tensor)]
        whole = memory.take((len(floats), *floats[0].shape), memory.dtype)
        for target, part in zip(whole, floats, strict=True):
            target.copy_(part)
        return {"weights": whole.flatten(0, 1)}

    def rows_of(self, weights: PackedWeights, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return weights.tensors["weights"].index_select(0, rows)

    def candidates(self, case: ProductCase, card: CardProperties, size: Size) -> list[Candidate]:
        itemsize = getattr(torch, case.dtype).itemsize
        tiles = [*base.tiles(case, card, size, itemsize), base.portable_tile(itemsize)]
        ours = [Candidate(str(tile), partial(_tiled, tile)) for tile in tiles]
        if case.invariant:  # a library picks its order of sums by the number of rows
            return ours
        if not case.experts:
            return [Candidate("torch.mm", _library), *ours]
        aligned = case.inputs % 8 == case.outputs % 8 == 0
        if card.capability // 10 not in (9, 10) or case.dtype != "bfloat16" or not aligned or case.experts >= 1024:
            return ours
        # Sorting the rows for it takes several launches, which only many rows make up for.
        ours.insert(0 if base.rows_each(case, size) > 256 else min(2, len(ours) - 1), Candidate("grouped_mm", _grouped))
        return ours


def _library(ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    base.dense_product(ops, segment, product, product.x, segment.weights.tensors["weights"])


def _grouped(ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    routes, weights = product.routes, segment.weights
    assert routes
    chosen = routes.chosen.flatten()
    order, ends = chosen.argsort(), routes.counts.cumsum(0, dtype=torch.int32)
    rows = product.x.index_select(0, order // (len(order) // len(product.x)))
    stacked = weights.tensors["weights"].view(weights.count, weights.outputs, -1)

    def multiply(out: Tensor) -> None:
        out.index_copy_(0, order, F.grouped_mm(rows, stacked.transpose(1, 2), offs=ends))
        if segment.bias is not None:
            out += segment.bias.index_select(0, chosen.clamp(max=weights.count - 1))

    base.through_library(ops, segment, product, multiply)


def _tiled(tile: Tile, ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    launch(ops, tile, segment, product, product.x, LOOP=_float_loop, weights=segment.weights.tensors["weights"])


@triton.jit
def _float_loop(
    xs, x_scales, sources, x_rows, weights, high, scales, lines, all_lines, inputs, depth, first, steps,
    BITS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sums, ws = tl.zeros([lines.shape[0], xs.shape[0]], tl.float32), weights + lines * depth
    tl.assume(steps > 0)  # or ptxas may wait after every wgmma
    for step in range(steps):
        left = load_inputs(ws, (first + step) * BLOCK_K, inputs, BLOCK_K, RAGGED)
        right = load_inputs(xs, (first + step) * BLOCK_K, inputs, BLOCK_K, RAGGED)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    return sums
