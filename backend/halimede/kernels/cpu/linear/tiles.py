"""The register-tiled matrix product in float32, under dense layers and both halves of attention.

The right-hand side lies in panels: 16 columns side by side, one such row after another. Each output is one chain of
fused multiply-adds in order of depth, so it is the same whichever tile, thread or batch computes it.

Panels of int32 words are those of compact.py.
"""

from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils

from halimede.kernels.cpu.linear import compact
from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.simd import FRACTION, I64, LANES, VECTOR, Pointer, Ptr, is_int32, primitive
from halimede.kernels.cpu.runtime.target import TARGET

SINGLE_ROWS, DOUBLE_ROWS, COMPACT_ROWS = TARGET.single_rows, TARGET.double_rows, TARGET.compact_rows
_UNROLLED, _TALL = TARGET.unrolled, 4

Cells = list[list[ir.Value]]  # an accumulator for each row and panel
Addresses = list[ir.Value]  # one for each row on the left, or for each panel on the right
Fetch = Callable[[ir.Value, int], None]  # prefetches one of a turn's so many parts


@native
def matmul(
    out: Ptr, out_stride: int, left: Ptr, left_stride: int, rows: int,
    right: Ptr, places: Ptr, ahead: Ptr, panels: int, depth: int, run: int,
) -> None:  # fmt: skip
    """out[rows, 16 * panels] = left[rows, depth] @ right.

    Panels may be scattered in runs of `run` rows: run r of panel p is at `right + places[r * panels + p]`. `ahead` is
    a like table of what will be needed next. It is prefetched at an even pace over all the tiles.
    """
    extend(out, out_stride, left, left_stride, rows, right, places, ahead, panels, depth, run, False, 1.0)


@native
def extend(
    out: Ptr, out_stride: int, left: Ptr, left_stride: int, rows: int,
    right: Ptr, places: Ptr, ahead: Ptr, panels: int, depth: int, run: int, resume: bool, share: float,
) -> None:  # fmt: skip
    """A product that may `resume` the chains in `out`. What lies ahead is `share` times as many bytes as it reads."""
    most = COMPACT_ROWS if is_int32(right) else SINGLE_ROWS
    tiles = (rows + most - 1) // most
    double = (rows + tiles - 1) // tiles <= DOUBLE_ROWS
    pace = int(share * (1 << FRACTION)) // tiles
    size, larger = divmod(rows, tiles)
    panel = 0
    while panel < panels:
        width = 2 if double and panel + 1 < panels else 1
        row = 0
        for tile in range(tiles):
            height = size + (tile < larger)
            _tile(
                height, width, out + (row * out_stride + panel * LANES), out_stride, left + row * left_stride,
                left_stride, right, places + panel, ahead + panel, panels, depth, run, resume, tile * pace, pace,
            )  # fmt: skip
            row += height
        panel += width


_N = types.int64


@primitive(types.none, _N, _N, Pointer, _N, Pointer, _N, Pointer, Pointer, Pointer, _N, _N, _N, _N, _N, _N)
def _tile(b: ir.IRBuilder, height: ir.Value, width: ir.Value, *values: ir.Value) -> None:
    """Jumps to code that is unrolled for this height and width."""
    end = b.append_basic_block()
    switch = b.switch(b.add(b.shl(height, I64(1)), width), end)
    for panels, most in ((1, COMPACT_ROWS if values[4].kind == "int32" else SINGLE_ROWS), (2, DOUBLE_ROWS)):
        for rows in range(1, most + 1):
            b.position_at_end(b.append_basic_block())
            switch.add_case(I64(2 * rows + panels), b.block)
            _emit_tile(b, rows, panels, *values)
            b.branch(end)
    b.position_at_end(end)


def _emit_tile(b: ir.IRBuilder, height: int, width: int, *values: ir.Value) -> None:
    out, out_stride, left, left_stride, right, places, ahead, panels, depth, run, resume, lead, pace = values
    add, unit, unit_size = _add_row, 1, LANES  # what one turn of the loop does, and its rows and elements
    if right.kind == "int32":
        add, unit, unit_size = _add_unit, compact.UNIT, compact.UNIT_WORDS
    unit_bytes = I64(unit_size * {"float32": 4, "int32": 4, "int8": 1}.get(right.kind, 2))
    sums = _cells(b, height, width, VECTOR)
    homes = [
        (cell, b.gep(out, [b.add(b.mul(out_stride, I64(row)), I64(panel * LANES))]))
        for row, cells in enumerate(sums)
        for panel, cell in enumerate(cells)
    ]
    with b.if_then(b.icmp_signed("!=", resume, I64(0))):
        for cell, home in homes:
            b.store(simd.read(b, home, VECTOR), cell)
    with cgutils.for_range_slice(b, I64(0), depth, run) as (start, index):
        entries = [b.add(b.mul(index, panels), I64(panel)) for panel in range(width)]
        columns, coming = ([b.gep(right, [b.load(b.gep(t, [e]))]) for e in entries] for t in (places, ahead))
        rows = [b.gep(left, [b.add(start, b.mul(left_stride, I64(row)))]) for row in range(height)]
        turns = b.udiv(simd.call(b, "llvm.smin.i64", I64, run, b.sub(depth, start)), I64(unit))
        first, step = (b.mul(each, unit_bytes) for each in (b.mul(lead, turns), pace))
        done = I64(0)
        if height >= _TALL and unit == 1 and _UNROLLED > 1:  # it prefetches once a turn, so that must keep the pace
            slow = b.icmp_signed("<=", step, I64((64 << FRACTION) // _UNROLLED))
            bunches = b.select(slow, b.udiv(turns, I64(_UNROLLED)), I64(0))
            done = b.mul(bunches, I64(_UNROLLED))
            with b.if_then(b.icmp_signed(">", bunches, I64(0))), simd.loop(b, bunches) as bunch:
                turn = b.mul(bunch, I64(_UNROLLED))
                _prefetch(b, coming, first, step, turn, I64(0), 1)
                for offset in range(_UNROLLED):
                    here = _moved(b, _moved(b, rows, turn, 1), I64(offset), 1)
                    there = _moved(b, _moved(b, columns, turn, LANES), I64(offset), LANES)
                    _multiply_add(b, sums, here, [simd.read_vector(b, address, right.kind) for address in there])
                    simd.fence(b)
        with b.if_then(b.icmp_signed(">", turns, done)), simd.loop(b, b.sub(turns, done)) as rest:
            turn = b.add(done, rest)
            fetch = partial(_prefetch, b, coming, first, step, turn)
            add(b, sums, _moved(b, rows, turn, unit), _moved(b, columns, turn, unit_size), right.kind, fetch)
    for cell, home in homes:
        simd.write(b, home, b.load(cell))


def _moved(b: ir.IRBuilder, addresses: Addresses, turns: ir.Value, size: int) -> Addresses:
    return [b.gep(address, [b.mul(turns, I64(size))]) for address in addresses]


def _prefetch(
    b: ir.IRBuilder, coming: Addresses, first: ir.Value, step: ir.Value, turn: ir.Value, part: ir.Value, parts: int
) -> None:
    simd.prefetch_at(b, coming, b.add(b.add(first, b.mul(turn, step)), b.mul(part, b.udiv(step, I64(parts)))))


def _add_row(b: ir.IRBuilder, sums: Cells, left: Addresses, right: Addresses, kind: str, fetch: Fetch) -> None:
    fetch(I64(0), 1)
    _multiply_add(b, sums, left, [simd.read_vector(b, address, kind) for address in right])


def _add_unit(b: ir.IRBuilder, sums: Cells, left: Addresses, right: Addresses, kind: str, fetch: Fetch) -> None:
    for row, weights in enumerate(zip(*(compact.emit_rows(b, address) for address in right), strict=True)):
        if row % 3 == 0:
            fetch(I64(row // 3), 3)
        _multiply_add(b, sums, [b.gep(address, [I64(row)]) for address in left], weights)


def _multiply_add(b: ir.IRBuilder, sums: Cells, left: Addresses, weights: Sequence[ir.Value]) -> None:
    for cells, address in zip(sums, left, strict=True):
        x = simd.broadcast(b, b.load(address))
        for cell, weight in zip(cells, weights, strict=True):
            b.store(simd.fused(b, x, weight, b.load(cell)), cell)


def _cells(b: ir.IRBuilder, height: int, width: int, kind: ir.Type) -> Cells:
    return [[cgutils.alloca_once_value(b, simd.constant(kind, 0)) for _ in range(width)] for _ in range(height)]
