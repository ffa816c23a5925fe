"""The product of bfloat16s with float32 sums, on AMX's tiles or on AVX-512's dot products.

On the left, rows lie in blocks of 32 inputs: a block has that many of every row, one row after another. On the right
are two panels of pairs, in which a word holds two inputs of one column. AVX-512 also takes compact panels, which it
decodes in registers. An output is summed in order of depth, so it is the same whichever tile or batch computes it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from halimede.kernels.cpu.linear import compact
from halimede.kernels.cpu.linear.compact import UNIT, UNIT_WORDS
from halimede.kernels.cpu.runtime import amx, simd
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.simd import FRACTION, I32, I64, LANES, VECTOR, Pointer, Ptr, primitive
from halimede.kernels.cpu.runtime.target import AMX

BLOCK = 32
TILE_ROWS = 2 * amx.ROWS if AMX else 12
SPARE_ROWS = amx.ROWS  # after the last, which AMX reads on the left and writes in the sums
_WORDS, _N = ir.VectorType(I32, LANES), types.int64


@native
def multiply(
    sums: Ptr, stride: int, left: Ptr, block_stride: int, rows: int, right: Ptr, panel_size: int, depth: int,
    resume: bool, ahead: Ptr, ahead_bytes: int,
) -> None:  # fmt: skip
    """sums[rows, 32] = left @ right, added to what is there if it is to `resume`. The depth is whole blocks.

    Meanwhile it prefetches so many bytes from `ahead` on, at an even pace.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    share, row = (ahead_bytes << FRACTION) // tiles, 0
    for tile in range(tiles):
        height = min(rows - row, TILE_ROWS) if AMX else (rows - row) // (tiles - tile)
        _tile(
            height, sums + row * stride, stride, left + row * BLOCK, block_stride, right, panel_size, depth, resume,
            ahead, tile * share, share * BLOCK // depth,
        )  # fmt: skip
        row += height


class _Operands(NamedTuple):
    sums: ir.Value
    stride: ir.Value
    left: ir.Value
    block_stride: ir.Value
    right: ir.Value
    panel_size: ir.Value
    depth: ir.Value
    resume: ir.Value
    ahead: ir.Value
    lead: ir.Value  # where prefetching starts, and how far it goes for each block
    pace: ir.Value


@primitive(types.none, _N, Pointer, _N, Pointer, _N, Pointer, _N, _N, types.boolean, Pointer, _N, _N)
def _tile(b: ir.IRBuilder, height: ir.Value, *values: ir.Value) -> None:
    """Jumps to code that is unrolled for this height."""
    step, end = amx.ROWS if AMX else 1, b.append_basic_block()
    switch = b.switch(b.udiv(b.add(height, I64(step - 1)), I64(step)), end)
    for count in range(1, TILE_ROWS // step + 1):
        b.position_at_end(b.append_basic_block())
        switch.add_case(I64(count), b.block)
        (_emit_tiles if AMX else _emit_dots)(b, count, _Operands(*values))
        b.branch(end)
    b.position_at_end(end)


def _emit_tiles(b: ir.IRBuilder, count: int, given: _Operands) -> None:
    """For `count` times 16 rows. Tiles 0 to 3 hold the sums, 4 and 5 the left, and 6 and 7 the right."""
    tiles, stride = amx.Tiles(b, [(amx.ROWS, amx.ROW_BYTES)] * 8), b.mul(given.stride, I64(4))
    homes = {2 * row + panel: _home(b, given, row * amx.ROWS, panel) for row in range(count) for panel in range(2)}
    with b.if_then(given.resume):  # otherwise they stay as configuring left them: zero
        for tile, home in homes.items():
            tiles.load(tile, home, stride)
    with simd.loop(b, b.udiv(given.depth, I64(BLOCK))) as block:
        left = b.gep(given.left, [b.mul(block, given.block_stride)])
        for panel, right in enumerate(_panels(b, given.right, given.panel_size)):
            tiles.load(6 + panel, b.gep(right, [b.mul(block, I64(BLOCK * LANES))]), I64(amx.ROW_BYTES))
            for row in range(count):
                if panel == 0:
                    tiles.load(4 + row, b.gep(left, [I64(row * amx.ROWS * BLOCK)]), I64(amx.ROW_BYTES))
                tiles.multiply("tdpbf16ps", 2 * row + panel, 4 + row, 6 + panel)
        start, lines = b.add(given.lead, b.mul(block, given.pace)), b.lshr(given.pace, I64(FRACTION + 6))
        with simd.loop(b, b.add(lines, I64(1))) as line:
            simd.prefetch_run(b, given.ahead, b.add(start, b.shl(line, I64(FRACTION + 6))), I64(0), [0])
    for tile, home in homes.items():
        tiles.store(tile, home, stride)


def _emit_dots(b: ir.IRBuilder, height: int, given: _Operands) -> None:
    homes = [[_home(b, given, row, panel) for panel in range(2)] for row in range(height)]
    cells = [[cgutils.alloca_once_value(b, simd.constant(VECTOR, 0)) for _ in row] for row in homes]
    every = [pair for row in range(height) for pair in zip(cells[row], homes[row], strict=True)]
    with b.if_then(given.resume):
        for cell, home in every:
            b.store(simd.read(b, home, VECTOR), cell)
    compacted, turns = given.right.kind == "int32", BLOCK // UNIT
    lines, step = 6 if compacted else 8, b.udiv(given.pace, I64(turns))
    with simd.loop(b, b.udiv(given.depth, I64(UNIT))) as turn:
        block, place = b.udiv(turn, I64(turns)), b.urem(turn, I64(turns))
        left = b.gep(given.left, [b.add(b.mul(block, given.block_stride), b.mul(place, I64(UNIT)))])
        offset = b.mul(turn, I64(UNIT_WORDS if compacted else UNIT * LANES))
        units = [b.gep(panel, [offset]) for panel in _panels(b, given.right, given.panel_size)]
        pairs = [(compact.emit_pairs if compacted else _stored_pairs)(b, unit) for unit in units]
        for index, weights in enumerate(zip(*pairs, strict=True)):
            own = range(2 * index, min(2 * index + 2, lines))
            simd.prefetch_run(b, given.ahead, b.add(given.lead, b.mul(turn, step)), b.udiv(step, I64(lines)), own)
            for row in range(height):
                x = simd.broadcast(b, simd.read(b, b.gep(left, [I64(row * BLOCK + 2 * index)]), I32))
                for cell, weight in zip(cells[row], weights, strict=True):
                    b.store(_dot(b, b.load(cell), weight, x), cell)
    for cell, home in every:
        simd.write(b, home, b.load(cell))


def _dot(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    """As assembly, which keeps its place. LLVM would move its own instruction after all the loads, and spill those."""
    kind = ir.FunctionType(VECTOR, [VECTOR, _WORDS, _WORDS])
    return b.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [sums, weights, inputs], side_effect=True)


def _stored_pairs(b: ir.IRBuilder, unit: ir.Value) -> Iterator[ir.Value]:
    for index in range(UNIT // 2):
        yield simd.read(b, b.gep(unit, [I64(2 * index * LANES)]), _WORDS)


def _panels(b: ir.IRBuilder, first: ir.Value, size: ir.Value) -> list[ir.Value]:
    return [first, b.gep(first, [size])]


def _home(b: ir.IRBuilder, given: _Operands, row: int, panel: int) -> ir.Value:
    return b.gep(given.sums, [b.add(b.mul(given.stride, I64(row)), I64(panel * LANES))])
