"""Quantized weights in panels. Activations are rounded to 8 bits, so that each group's sum is an exact integer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from halimede.kernels.cpu.linear.integer_tiles import MOST_TILES, on_tiles
from halimede.kernels.cpu.linear.panels import (
    Jobs,
    PanelLinear,
    block_rows,
    count_strips,
    finish,
    launch,
    locate,
    slabs,
)
from halimede.kernels.cpu.linear.quantized_layout import HALF_TOTALS, SCALE, STARTS, TILE_ROWS, TOTAL, PanelLayout, fill
from halimede.kernels.cpu.linear.quantized_tiles import ONE_STREAM, tile, widen_group
from halimede.kernels.cpu.runtime.compiler import Argument, Formatted, native
from halimede.kernels.cpu.runtime.pool import NO_INTEGERS
from halimede.kernels.cpu.runtime.recording import Buffer
from halimede.kernels.cpu.runtime.simd import (
    FRACTION,
    LANES,
    Ptr,
    Vec,
    absolute,
    as_floats,
    as_ints,
    largest,
    load_first,
    maximum,
    splat,
    store,
    total,
)
from halimede.kernels.cpu.runtime.target import TARGET
from halimede.kernels.linear import PackedWeights, Product, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import GROUP, Format, Part, Quantized

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction
_NEAR_LEAD, _LONG_PANEL = TARGET.near_lead, 24 << 10
_BLOCK_BYTES = 700 << 10  # of activations in a task: these tiles are fast enough to need the level 2 cache


class QuantizedLinear(PanelLinear):
    name = "quantized"

    def __init__(self, rows_for_tiles: Callable[[Format, int], int]) -> None:
        """That gives the fewest rows of a task that go to AMX, for a format and its block."""
        self._rows_for_tiles = rows_for_tiles

    def supports(self, part: Part) -> bool:
        return isinstance(part, Quantized)

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        first = parts[0]
        assert isinstance(first, Quantized)
        size = PanelLayout(first.format).panel_bytes(first.depth, first.block)
        panels = memory.take((2 * count_strips(len(first), gated) * len(parts), size), torch.uint8)
        for place, slab in slabs(parts, gated, first.inputs):
            fill(panels[place], slab)
        return {"panels": panels} if first.order is None else {"panels": panels, "order": first.order.clone()}

    def apply(self, ops: "CpuOps", segment: Segment, product: Product[Buffer, Jobs]) -> None:
        weights, x = segment.weights, product.x
        assert weights.format
        layout, groups, order = PanelLayout(weights.format), weights.depth // GROUP, weights.tensors.get("order")
        form = groups, layout.record, layout.zero, layout.halves, id(order)
        if form not in product.shared:
            records = ops.kernels.activations.new(
                x.count, x.capacity + 2 * TILE_ROWS, groups * layout.record, torch.int8
            )
            product.shared[form] = ops.each_row(
                to_records, records, groups=groups, record=layout.record, x=x.tensor, width=x.width, zero=layout.zero,
                halves=layout.halves, **_order(weights),
            )  # fmt: skip
        records = product.shared[form]
        launch(
            ops, linear, segment, product, block_rows(records.width, TILE_ROWS, _BLOCK_BYTES), x=records.tensor,
            rows=x.count, record=layout.record, tiles_from=self._rows_for_tiles(weights.format, weights.block),
            **_named(weights),
        )  # fmt: skip

    def embed(self, ops: "CpuOps", weights: PackedWeights, ids: Tensor, first: int, scale: float) -> Buffer:
        return ops.each_row(
            embed, ops.new(ops.wrap(ids[:, None]), weights.inputs), width=weights.inputs, ids=ids, first=first,
            count=weights.outputs, scale=scale, **_named(weights), **_order(weights),
        )  # fmt: skip


def _named(weights: PackedWeights) -> dict[str, Argument]:
    assert weights.format
    panels, blocks, groups = weights.tensors["panels"], weights.depth // weights.block, weights.block // GROUP
    return {
        "panels": Formatted(panels, weights.format),
        "panel_bytes": panels.shape[1],
        "blocks": blocks,
        "groups": groups,
    }


def _order(weights: PackedWeights) -> dict[str, Argument]:
    return {"order": weights.tensors.get("order", NO_INTEGERS), "ordered": "order" in weights.tensors}


def to_records(
    start: int, stop: int, _: int, scratch: Ptr, out: Ptr, groups: int, record: int, x: Ptr, width: int,
    order: Ptr, ordered: int, zero: int, halves: int,
) -> None:  # fmt: skip
    """Lays rows out for the tiles. A group with a value that is not finite gets the scale NaN."""
    for row in range(start, stop):
        source, length = x + row * width, width
        if ordered:
            for index in range(groups * GROUP):
                scratch[index] = source[order[index]] if order[index] >= 0 else 0
            source, length = scratch, groups * GROUP
        first = out + (row // TILE_ROWS * groups * TILE_ROWS + row % TILE_ROWS) * record
        for group in range(groups):
            at, to = group * GROUP, first + group * TILE_ROWS * record
            low, high = load_first(source + at, length - at), load_first(source + at + LANES, length - at - LANES)
            if record == 4 * GROUP:
                store(as_floats(to), low)
                store(as_floats(to) + LANES, high)
            else:
                _round(to, low, high, zero, halves)


@native
def _round(record: Ptr, low: Vec, high: Vec, zero: int, halves: int) -> None:
    scale = largest(maximum(maximum(absolute(low), absolute(high)), 1e-30)) / np.float32(127)
    inverse = np.float32(1) / scale
    low, high = low * inverse + _ROUNDER - _ROUNDER, high * inverse + _ROUNDER - _ROUNDER
    store(record, low)
    store(record + LANES, high)
    whole = total(low + high)
    second = total(high) if halves else np.float32(0)
    as_floats(record + SCALE)[0] = scale + whole * np.float32(0)
    as_floats(record + TOTAL)[0] = -whole * scale
    if halves == HALF_TOTALS:
        as_floats(record + STARTS)[0], as_floats(record + STARTS)[1] = (second - whole) * scale, -second * scale
        return
    as_ints(record + STARTS)[0] = -zero * int(whole - second) if whole == whole else 0
    as_ints(record + STARTS)[1] = -zero * int(second) if whole == whole else 0


def linear(
    start: int, stop: int, strip: int, sums: Ptr, x: Ptr, rows: Ptr, record: int, tiles_from: int,
    panels: Ptr, panel_bytes: int, blocks: int, groups: int,
    out: Ptr, stride: int, outputs: int, bias: Ptr, activation: int, gated: int, jobs: Ptr, expert_strips: int,
    terms: Ptr, terms_stride: int, adapters: Ptr, scale: float, limit: float,
) -> None:  # fmt: skip
    """One strip of a dense layer. A block of weights has `groups`."""
    if not expert_strips:  # blocks of rows meet between tiles
        start, stop = min(start + -start % TILE_ROWS, rows[0]), min(stop + -stop % TILE_ROWS, rows[0])
    start, stop, strip, stored = locate(start, stop, strip, jobs, expert_strips)
    weights = panels + 2 * stored * panel_bytes
    strip_sums(start, stop, sums, x, record, stop - start >= tiles_from, weights, panel_bytes, blocks, groups)
    bias, one = bias + 2 * stored * LANES, splat(1)
    finish(
        out, stride, outputs, sums + start % TILE_ROWS * 2 * LANES, start, stop, strip, bias, activation, gated, scale,
        limit, one, one, terms, terms_stride, adapters,
    )  # fmt: skip


@native
def strip_sums(
    start: int, stop: int, sums: Ptr, x: Ptr, record: int, amx: bool, weights: Ptr, panel_bytes: int, blocks: int,
    groups: int,
) -> None:  # fmt: skip
    """`sums` begins with the first row of `start`'s tile. Between them, the tiles prefetch a strip at an even pace."""
    first, tiles = start // TILE_ROWS, (stop + TILE_ROWS - 1) // TILE_ROWS - start // TILE_ROWS
    near = _NEAR_LEAD and stop - start <= 2 and tiles == 1 and panel_bytes > _LONG_PANEL
    lead, depth = _NEAR_LEAD if near else 2 * panel_bytes, blocks * groups
    for index in range(0, tiles, MOST_TILES if amx else 1):
        share, row = (panel_bytes << FRACTION + ONE_STREAM) // tiles, (first + index) * TILE_ROWS
        own, inputs = sums + index * TILE_ROWS * 2 * LANES, x + row * depth * record
        ahead = (lead << FRACTION) + index * share
        if amx:
            count = min(tiles - index, MOST_TILES)
            on_tiles(count, own, inputs, weights, panel_bytes, blocks, groups, ahead, count * share // depth)
        else:
            skipped, height = max(start - row, 0), min(stop, row + TILE_ROWS) - max(start, row)
            tile(
                height, own + skipped * 2 * LANES, inputs + skipped * record, weights, panel_bytes, blocks, groups,
                ahead, share // depth,
            )  # fmt: skip


def embed(
    start: int, stop: int, _: int, scratch: Ptr, out: Ptr, width: int, ids: Ptr, first: int, count: int,
    panels: Ptr, panel_bytes: int, blocks: int, groups: int, order: Ptr, ordered: int, scale: float,
) -> None:  # fmt: skip
    """Reads rows back out of the packed form, so that a tied table is held once."""
    for row in range(start, stop):
        index = ids[row] - first
        if not 0 <= index < count:
            for place in range(width):
                out[row * width + place] = 0
            continue
        for group in range(blocks * groups):
            widen_group(scratch, panels + index // LANES * panel_bytes, group, groups)
            for at in range(GROUP):
                place = order[group * GROUP + at] if ordered else group * GROUP + at
                if 0 <= place < width:
                    out[row * width + place] = scratch[at * LANES + index % LANES] * np.float32(scale)
