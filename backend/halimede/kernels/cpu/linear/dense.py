"""Float weights in panels. They widen to float32 in registers, and bfloat16 is held in 12 bits where it can be."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from halimede.kernels import torch_threads
from halimede.kernels.cpu.linear import compact
from halimede.kernels.cpu.linear.compact import FLOOR, UNIT, UNIT_WORDS, widen_unit
from halimede.kernels.cpu.linear.panels import (
    Jobs,
    PanelLinear,
    block_rows,
    count_strips,
    finish,
    launch,
    locate,
    slab_rows,
    slabs,
)
from halimede.kernels.cpu.linear.tiles import COMPACT_ROWS, SINGLE_ROWS, extend, matmul
from halimede.kernels.cpu.runtime.compiler import Argument, native
from halimede.kernels.cpu.runtime.pool import NO_FLOATS, NO_INTEGERS
from halimede.kernels.cpu.runtime.recording import Buffer
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    address,
    as_floats,
    as_longs,
    is_int32,
    lane,
    load,
    prefetch,
    splat,
)
from halimede.kernels.linear import PackedWeights, Product, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Part

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_PIECE = 768  # inputs of a strip that are decoded at a time: 96 KB
_BLOCK_BYTES = 4 << 20  # of activations that a product keeps in the caches while weights stream by


class FloatLinear(PanelLinear):
    """`panels` has a row for each. The compact form adds each column's `scales`, each strip's `firsts` among the
    `strays`, and those: 32 x input + column in the strip, then a float32's bits.
    """

    name, paired = "float", False

    def supports(self, part: Part) -> bool:
        return isinstance(part, Tensor)

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        first = parts[0]
        assert isinstance(first, Tensor)
        count, inputs = 2 * count_strips(len(first), gated) * len(parts), first.shape[1]
        if first.dtype == torch.bfloat16 and (tensors := pack_compact(parts, gated, count, inputs, memory)):
            return tensors
        panels = memory.take((count, inputs * LANES), first.dtype)
        for place, slab in slabs(parts, gated, inputs):
            panels[place].view(-1, inputs, LANES).copy_(slab.view(-1, LANES, inputs).transpose(1, 2))
        return {"panels": panels}

    def apply(self, ops: "CpuOps", segment: Segment, product: Product[Buffer, Jobs]) -> None:
        x = product.x
        launch(
            ops,
            linear,
            segment,
            product,
            float_block(x.width),
            x=x.tensor,
            depth=x.width,
            **named_weights(segment.weights),
        )

    def embed(self, ops: "CpuOps", weights: PackedWeights, ids: Tensor, first: int, scale: float) -> Buffer:
        out = ops.new(ops.wrap(ids[:, None]), weights.inputs)
        return ops.each_row(
            embed, out, width=out.width, ids=ids, first=first, count=weights.outputs, scale=scale, paired=self.paired,
            **named_weights(weights),
        )  # fmt: skip


def float_block(inputs: int) -> int:
    """The rows in a task."""
    return block_rows(4 * inputs, SINGLE_ROWS, _BLOCK_BYTES)


def named_weights(weights: PackedWeights) -> dict[str, Argument]:
    absent: dict[str, Argument] = {"scales": NO_FLOATS, "firsts": NO_INTEGERS, "strays": NO_INTEGERS}
    return {**absent, **weights.tensors, "panel_size": weights.tensors["panels"].shape[1]}


def pack_compact(
    parts: Sequence[Part], gated: bool, count: int, inputs: int, memory: WeightMemory
) -> dict[str, Tensor]:
    """Empty if the weights do not suit the format."""
    words = memory.take((count, inputs // UNIT * UNIT_WORDS), torch.int32)
    tasks = list(slab_rows([cast(Tensor, part).contiguous() for part in parts], gated, inputs))
    with ThreadPoolExecutor(torch_threads.count()) as threads:
        results = list(threads.map(lambda task: compact.encode(words[task[0]], *task[1:]), tasks))
    coded = [each for each in results if each]
    if len(coded) < len(tasks):
        memory.give_back()
        return {}
    for (place, _, _), each in zip(tasks, coded, strict=True):
        each.strays[:, 0] += place.start * LANES
    outputs, depths, values = torch.cat([each.strays for each in coded]).T
    return {
        "panels": words,
        "scales": torch.cat([each.scales for each in coded]).view(count, LANES),
        "firsts": torch.searchsorted(outputs // (2 * LANES), torch.arange(count // 2 + 1), out_int32=True),
        "strays": torch.stack([depths * 2 * LANES + outputs % (2 * LANES), values], dim=1),
    }


def linear(
    start: int, stop: int, strip: int, scratch: Ptr, x: Ptr, depth: int,
    panels: Ptr, panel_size: int, scales: Ptr, firsts: Ptr, strays: Ptr,
    out: Ptr, stride: int, outputs: int, bias: Ptr, activation: int, gated: int, jobs: Ptr, expert_strips: int,
    terms: Ptr, terms_stride: int, adapters: Ptr, scale: float, limit: float,
) -> None:  # fmt: skip
    """One strip of a dense layer."""
    start, stop, strip, stored = locate(start, stop, strip, jobs, expert_strips)
    places, sums = as_longs(scratch), scratch + LANES
    for index in range(4):
        places[index] = (2 * stored + index) * panel_size
    for index in range(2):
        prefetch(bias + (2 * stored + index) * LANES)
        prefetch(scales + (2 * stored + index) * LANES)
    if is_int32(panels):
        prefetch(strays + 2 * firsts[stored])
    if is_int32(panels) and stop - start > 4 * COMPACT_ROWS:
        _widened_matmul(sums, x + start * depth, stop - start, depth, panels + places[0], panel_size, places)
    else:
        matmul(sums, 2 * LANES, x + start * depth, depth, stop - start, panels, places, places + 2, 2, depth, depth)

    first_scale = second_scale = splat(1)
    if is_int32(panels):
        first_scale, second_scale = load(scales + 2 * stored * LANES), load(scales + (2 * stored + 1) * LANES)
        for stray in range(firsts[stored], firsts[stored + 1]):
            index, column = divmod(strays[2 * stray], 2 * LANES)
            rest = as_floats(strays)[2 * stray + 1] - np.float32(FLOOR)
            for row in range(stop - start):
                sums[row * 2 * LANES + column] += x[(start + row) * depth + index] * rest

    finish(
        out, stride, outputs, sums, start, stop, strip, bias + 2 * stored * LANES, activation, gated, scale, limit,
        first_scale, second_scale, terms, terms_stride, adapters,
    )  # fmt: skip


@native
def _widened_matmul(sums: Ptr, x: Ptr, rows: int, depth: int, strip: Ptr, panel_size: int, places: Ptr) -> None:
    """For many rows, compact weights are decoded once: a piece at a time, into the level 2 cache."""
    wide = sums + rows * 2 * LANES
    for first in range(0, depth, _PIECE):
        length = min(depth - first, _PIECE)
        for panel in range(2):
            source = strip + (panel * panel_size + first // UNIT * UNIT_WORDS)
            places[panel] = panel * _PIECE * LANES
            places[panel + 2] = (address(source + 2 * panel_size) - address(wide)) // 4  # the next strip
            for unit in range(length // UNIT):
                widen_unit(wide + (places[panel] + unit * UNIT * LANES), source + unit * UNIT_WORDS)
        left, ahead = x + first, places + 2
        extend(sums, 2 * LANES, left, depth, rows, wide, places, ahead, 2, length, length, first > 0, 12 / 32)


def embed(
    start: int, stop: int, _: int, scratch: Ptr, out: Ptr, width: int, ids: Ptr, first: int, count: int,
    panels: Ptr, panel_size: int, scales: Ptr, firsts: Ptr, strays: Ptr, paired: int, scale: float,
) -> None:  # fmt: skip
    """Reads rows back out of the packed form, so that a tied table is held once."""
    for row in range(start, stop):
        index = ids[row] - first
        panel, column = panels + index // LANES * panel_size, index % LANES
        for depth in range(width):
            if not 0 <= index < count:
                value = np.float32(0)
            elif is_int32(panels):
                if depth % UNIT == 0:
                    widen_unit(scratch, panel + depth // UNIT * UNIT_WORDS)
                value = scratch[depth % UNIT * LANES + column] * scales[index]
            elif paired:
                value = panel[(depth // 2 * LANES + column) * 2 + depth % 2]
            else:
                value = lane(load(panel + depth * LANES), column)
            out[row * width + depth] = value * np.float32(scale)
        if is_int32(panels) and 0 <= index < count:
            strip, own = divmod(index, 2 * LANES)
            for stray in range(firsts[strip], firsts[strip + 1]):
                depth, column = divmod(strays[2 * stray], 2 * LANES)
                if column == own and depth < width:
                    out[row * width + depth] = as_floats(strays)[2 * stray + 1] * scales[index] * np.float32(scale)
