"""Attention's two products, in float32 or on the matrix unit.

For the unit, panels are gathered into pairs as they are read, so the cache has one layout for both.
"""

from llvmlite import ir
from numba import types

from halimede.kernels.cpu.linear.bfloat16 import block_stride, round_row
from halimede.kernels.cpu.linear.bfloat16_tiles import BLOCK, SPARE_ROWS, multiply
from halimede.kernels.cpu.linear.tiles import matmul
from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.compiler import by_kind, native
from halimede.kernels.cpu.runtime.simd import (
    I16,
    I64,
    LANES,
    Pointer,
    Ptr,
    as_floats,
    load,
    prefetch,
    primitive,
    store,
)
from halimede.kernels.cpu.runtime.target import AMX


@native
def _in_float32(
    room: Ptr, out: Ptr, out_stride: int, left: Ptr, left_stride: int, rows: int,
    right: Ptr, places: Ptr, ahead: Ptr, panels: int, depth: int, run: int, origin: int,
) -> None:  # fmt: skip
    matmul(out, out_stride, left, left_stride, rows, right, places, ahead, panels, depth, run)


@native
def _in_bfloat16(
    room: Ptr, out: Ptr, out_stride: int, left: Ptr, left_stride: int, rows: int,
    right: Ptr, places: Ptr, ahead: Ptr, panels: int, depth: int, run: int, origin: int,
) -> None:  # fmt: skip
    lead, step = origin % BLOCK, block_stride(rows)
    padded = (lead + depth + BLOCK - 1) // BLOCK * BLOCK
    pairs = room + (padded // BLOCK * step + SPARE_ROWS * BLOCK)
    spare = as_floats(pairs + 2 * padded * LANES)
    for row in range(rows):
        round_row(room + row * BLOCK, step, left + row * left_stride, lead, depth)
    for at in range(0, 2 * padded * LANES, LANES):
        store(pairs + at, 0)

    for first in range(0, panels, 2):
        width = min(panels - first, 2)
        for index in range((depth + run - 1) // run):
            count = min(depth - index * run, run)
            for panel in range(width):
                entry, target = index * panels + first + panel, pairs + (panel * padded + lead + index * run) * LANES
                source, coming = right + places[entry], right + ahead[entry]
                for at in range(0, (count - 1) * LANES, 2 * LANES):
                    prefetch(coming + at)
                    _interleave(target + at, source + at, True)
                if count % 2:
                    _interleave(target + (count - 1) * LANES, source + (count - 1) * LANES, False)
        direct = width == 2 and not (AMX and rows % SPARE_ROWS)  # otherwise it would write more than `out` has
        sums, stride = (out + first * LANES, out_stride) if direct else (spare, 2 * LANES)
        multiply(sums, stride, room, step, rows, pairs, padded * LANES, padded, False, pairs, 0)
        for row in range(0 if direct else rows):
            for panel in range(width):
                store(out + (row * out_stride + (first + panel) * LANES), load(spare + (2 * row + panel) * LANES))


@primitive(types.none, Pointer, Pointer, types.boolean)
def _interleave(b: ir.IRBuilder, out: ir.Value, rows: ir.Value, both: ir.Value) -> None:
    """Two rows of a panel as one of pairs. Unless it takes `both`, the second is zeros."""

    def row(index: int) -> ir.Value:
        address = b.gep(rows, [I64(index * LANES)])
        if rows.kind == "bfloat16":
            return simd.read(b, address, ir.VectorType(I16, LANES))
        return simd.narrow(b, simd.read_vector(b, address, rows.kind), "bfloat16")

    first, second = row(0), row(1)
    order = [half * LANES + lane for lane in range(LANES) for half in range(2)]
    simd.write(b, out, simd.shuffle(b, first, b.select(both, second, simd.constant(first.type, 0)), order))


product = by_kind(float32=_in_float32, bfloat16=_in_bfloat16)
"""`tiles.matmul`, with its operands rounded to the kind of `room`, which is free memory.

The depth starts at position `origin`, a multiple of 16. AMX adds 32 positions at a time, which must not shift.
"""
