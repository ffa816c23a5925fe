"""bfloat16 weights on a host's matrix unit. Inputs are rounded to bfloat16, and sums are float32."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from halimede.kernels.cpu.linear.bfloat16_tiles import BLOCK, SPARE_ROWS, TILE_ROWS, multiply
from halimede.kernels.cpu.linear.compact import FLOOR, UNIT, UNIT_WORDS, decode_unit
from halimede.kernels.cpu.linear.dense import FloatLinear, named_weights, pack_compact
from halimede.kernels.cpu.linear.panels import Jobs, block_rows, count_strips, finish, launch, locate, slabs
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.recording import Buffer
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    as_bfloat16,
    as_bytes,
    as_floats,
    is_int32,
    load,
    load_first,
    prefetch,
    splat,
    store,
)
from halimede.kernels.cpu.runtime.target import AMX
from halimede.kernels.linear import Product, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Part

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_BLOCK_BYTES = (1 if AMX else 4) << 20  # of inputs in a task. AMX is fast enough to need them in the level 2 cache
_UNIT_BYTES = 2 * 4 * UNIT_WORDS  # of both panels
_NEAR_PIECE, _FAR_PIECE = 256, 2048  # inputs of a strip that are decoded for AMX: 16 KB for few rows, and else 128 KB


class Bfloat16Linear(FloatLinear):
    """Panels are compact, or else of pairs. Their depth is filled up to whole blocks with weights that meet zeros."""

    name, paired = "bfloat16", True

    def supports(self, part: Part) -> bool:
        return isinstance(part, Tensor) and part.dtype == torch.bfloat16

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        floats = [part for part in parts if isinstance(part, Tensor)]
        (outputs, inputs), depth = floats[0].shape, _whole_blocks(floats[0].shape[1])
        if depth > inputs:  # zeros would be strays
            floats = [part[:, torch.arange(depth) % inputs] for part in floats]
        count = 2 * count_strips(outputs, gated) * len(parts)
        if tensors := pack_compact(floats, gated, count, depth, memory):
            return tensors
        panels = memory.take((count, depth * LANES), torch.bfloat16)
        for place, slab in slabs(floats, gated, depth):
            panels[place].view(-1, depth // 2, LANES, 2).copy_(slab.view(-1, LANES, depth // 2, 2).transpose(1, 2))
        return {"panels": panels}

    def apply(self, ops: "CpuOps", segment: Segment, product: Product[Buffer, Jobs]) -> None:
        x, depth = product.x, _whole_blocks(product.x.width)
        if self.name not in product.shared:
            blocks = ops.kernels.activations.new(x.count, x.capacity + 1 + SPARE_ROWS, depth, torch.bfloat16)
            product.shared[self.name] = ops.each_row(to_blocks, blocks, x=x.tensor, width=x.width, rows=x.count)
        block = max(block_rows(2 * depth, TILE_ROWS, _BLOCK_BYTES), 4 * TILE_ROWS)
        launch(
            ops, linear, segment, product, block, x=product.shared[self.name].tensor, rows=x.count, depth=depth,
            **named_weights(segment.weights),
        )  # fmt: skip


def _whole_blocks(inputs: int) -> int:
    return inputs + -inputs % BLOCK


@native
def block_stride(rows: int) -> int:
    """Odd in cache lines, so that blocks do not compete for the same sets."""
    return (rows | 1) * BLOCK


def to_blocks(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, width: int, rows: Ptr) -> None:
    for row in range(start, stop):
        round_row(out + row * BLOCK, block_stride(rows[0]), x + row * width, 0, width)


@native
def round_row(out: Ptr, stride: int, x: Ptr, lead: int, width: int) -> None:
    """With zeros up to the end of its last block, and `lead` of them, which is 0 or 16, before it."""
    for at in range(0, (lead + width + BLOCK - 1) // BLOCK * BLOCK, LANES):
        values = load_first(x + (at - lead), lead + width - at if at >= lead else 0)
        store(out + (at // BLOCK * stride + at % BLOCK), values)


def linear(
    start: int, stop: int, strip: int, sums: Ptr, x: Ptr, rows: Ptr, depth: int,
    panels: Ptr, panel_size: int, scales: Ptr, firsts: Ptr, strays: Ptr,
    out: Ptr, stride: int, outputs: int, bias: Ptr, activation: int, gated: int, jobs: Ptr, expert_strips: int,
    terms: Ptr, terms_stride: int, adapters: Ptr, scale: float, limit: float,
) -> None:  # fmt: skip
    """One strip of a dense layer."""
    start, stop, strip, stored = locate(start, stop, strip, jobs, expert_strips)
    left, step, right = x + start * BLOCK, block_stride(rows[0]), panels + 2 * stored * panel_size
    for index in range(2):
        prefetch(bias + (2 * stored + index) * LANES)
        prefetch(scales + (2 * stored + index) * LANES)
    if is_int32(panels):
        prefetch(strays + 2 * firsts[stored])
    if AMX and is_int32(panels):
        _decoded_product(sums, left, step, stop - start, right, panel_size, depth)
    else:
        ahead, size = right + 2 * panel_size, 2 * panel_size * (4 if is_int32(panels) else 2)
        multiply(sums, 2 * LANES, left, step, stop - start, right, panel_size, depth, False, ahead, size)

    first_scale = second_scale = splat(1)
    if is_int32(panels):
        first_scale, second_scale = load(scales + 2 * stored * LANES), load(scales + (2 * stored + 1) * LANES)
        for stray in range(firsts[stored], firsts[stored + 1]):
            index, column = divmod(strays[2 * stray], 2 * LANES)
            rest, inputs = as_floats(strays)[2 * stray + 1] - np.float32(FLOOR), left + index // BLOCK * step
            for row in range(stop - start):
                sums[row * 2 * LANES + column] += inputs[row * BLOCK + index % BLOCK] * rest

    finish(
        out, stride, outputs, sums, start, stop, strip, bias + 2 * stored * LANES, activation, gated, scale, limit,
        first_scale, second_scale, terms, terms_stride, adapters,
    )  # fmt: skip


@native
def _decoded_product(sums: Ptr, left: Ptr, step: int, rows: int, strip: Ptr, panel_size: int, depth: int) -> None:
    """Tiles are loaded from memory, so compact weights go through a buffer, a piece at a time.

    With few rows, decoding takes half of the time, so it also does half of the prefetching of the next strip.
    """
    few = rows <= TILE_ROWS
    piece, pairs = _NEAR_PIECE if few else _FAR_PIECE, as_bfloat16(sums + (rows + SPARE_ROWS) * 2 * LANES)
    for first in range(0, depth, piece):
        length, source = min(depth - first, piece), strip + first // UNIT * UNIT_WORDS
        size, ahead = length // UNIT * _UNIT_BYTES, as_bytes(strip + 2 * panel_size) + first // UNIT * _UNIT_BYTES
        early = size // 2 if few else 0
        for unit in range(length // UNIT):
            for panel in range(2):
                target = pairs + (panel * piece + unit * UNIT) * LANES
                decode_unit(target, source + (panel * panel_size + unit * UNIT_WORDS))
            for at in range(0, _UNIT_BYTES // 2 if few else 0, 64):
                prefetch(ahead + (unit * _UNIT_BYTES // 2 + at))
        multiply(
            sums, 2 * LANES, left + first // BLOCK * step, step, rows, pairs, piece * LANES, length, first > 0,
            ahead + early, size - early,
        )  # fmt: skip
