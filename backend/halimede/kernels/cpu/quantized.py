"""Kernels on quantized weights: rounding the activations, dense layers, and embedding."""

import numpy as np

from halimede.kernels.cpu.compiler import native
from halimede.kernels.cpu.dense import finish, locate
from halimede.kernels.cpu.quantized_layout import SCALE, STARTS, TILE_ROWS, TOTAL
from halimede.kernels.cpu.quantized_tiles import tile, widen_group
from halimede.kernels.cpu.simd import (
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
from halimede.kernels.cpu.target import TARGET
from halimede.kernels.formats import GROUP

_ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction
_NEAR_LEAD, _LONG_PANEL = TARGET.near_lead, 24 << 10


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
    as_ints(record + STARTS)[0] = -zero * int(whole - second) if whole == whole else 0
    as_ints(record + STARTS)[1] = -zero * int(second) if whole == whole else 0


def linear(
    start: int, stop: int, strip: int, sums: Ptr, x: Ptr, rows: Ptr, record: int,
    panels: Ptr, panel_bytes: int, blocks: int, groups: int,
    out: Ptr, stride: int, outputs: int, bias: Ptr, activation: int, gated: int, jobs: Ptr, expert_strips: int,
    terms: Ptr, terms_stride: int, adapters: Ptr, scale: float, limit: float,
) -> None:  # fmt: skip
    """One strip of a dense layer. A block of weights has `groups`."""
    if not expert_strips:  # blocks of rows meet between tiles
        start, stop = min(start + -start % TILE_ROWS, rows[0]), min(stop + -stop % TILE_ROWS, rows[0])
    start, stop, strip, stored = locate(start, stop, strip, jobs, expert_strips)
    weights, depth = panels + 2 * stored * panel_bytes, blocks * groups
    first, tiles = start // TILE_ROWS, (stop + TILE_ROWS - 1) // TILE_ROWS - start // TILE_ROWS
    near = _NEAR_LEAD and stop - start <= 2 and tiles == 1 and panel_bytes > _LONG_PANEL
    lead = _NEAR_LEAD if near else 2 * panel_bytes
    for index in range(tiles):  # between them, they prefetch a strip's worth at an even pace
        begin, end = max(start, (first + index) * TILE_ROWS), min(stop, (first + index + 1) * TILE_ROWS)
        share = (panel_bytes << FRACTION) // tiles
        tile(
            end - begin, sums + (begin - start) * 2 * LANES,
            x + ((first + index) * depth * TILE_ROWS + begin % TILE_ROWS) * record,
            weights, panel_bytes, blocks, groups, (lead << FRACTION) + index * share, share // depth,
        )  # fmt: skip
    bias, one = bias + 2 * stored * LANES, splat(1)
    finish(
        out, stride, outputs, sums, start, stop, strip, bias, activation, gated, scale, limit, one, one,
        terms, terms_stride, adapters,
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
