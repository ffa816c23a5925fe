"""Quantized weights on AMX. The tiles give each run's exact sums, and vectors chain them as in quantized_tiles.py.

So the bits are the same, and a task takes whichever way is faster for its rows. A step is one run of one group. While
the tiles work on a step, the vectors finish the step before, whose sums wait in the other of two buffers.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from halimede.kernels.cpu.linear.dots import BYTES, SUMS
from halimede.kernels.cpu.linear.quantized_layout import TILE_ROWS, WORD, PanelLayout
from halimede.kernels.cpu.linear.quantized_tiles import emit_word, extend_chains, find_group, run_factors, sum_start
from halimede.kernels.cpu.runtime import amx, simd
from halimede.kernels.cpu.runtime.simd import FRACTION, I8, I64, LANES, VECTOR, Pointer, primitive
from halimede.kernels.cpu.runtime.target import AMX
from halimede.kernels.weights.formats import GROUP

MOST_TILES = 6  # of rows, at a time: their chains and both buffers fit the level 1 cache
_BUFFER = MOST_TILES * TILE_ROWS * 2  # vectors
_N = types.int64


@primitive(types.none, _N, Pointer, Pointer, Pointer, _N, _N, _N, _N, _N)
def on_tiles(b: ir.IRBuilder, count: ir.Value, sums: ir.Value, x: ir.Value, strip: ir.Value, *sizes: ir.Value) -> None:
    """As `quantized_tiles.tile`, for `count` whole tiles of rows. An odd count is rounded up."""
    layout = PanelLayout(strip.format)
    if AMX and not layout.fp8:
        _Strip(b, layout, b.udiv(b.add(count, I64(1)), I64(2)), sums, x, strip, *sizes).emit()


class _Strip:
    """Tiles 0 to 3 hold the sums, 4 and 5 two tiles of rows, and 6 and 7 the two panels' weights."""

    def __init__(self, b: ir.IRBuilder, layout: PanelLayout, pairs: ir.Value, *values: ir.Value) -> None:
        self.b, self.layout, self.pairs, self.runs = b, layout, pairs, layout.runs or 1
        self.sums, x, strip, panel_bytes, blocks, self.groups, self.lead, self.pace = values
        self.x, self.panels = b.bitcast(x, I8.as_pointer()), [strip, b.gep(strip, [panel_bytes])]
        self.depth, self.length = b.mul(blocks, self.groups), GROUP // self.runs  # in groups; of a run, in inputs
        self.buffers, self.weights = cgutils.alloca_once(b, SUMS, 2 * _BUFFER), cgutils.alloca_once(b, BYTES, 16)
        shapes = [(TILE_ROWS, WORD)] * 4 + [(TILE_ROWS, self.length)] * 2 + [(self.length // 4, WORD)] * 2
        self.tiles = amx.Tiles(b, shapes)

    def emit(self) -> None:
        b, steps = self.b, self.b.mul(self.depth, I64(self.runs))
        with simd.loop(b, b.mul(self.pairs, I64(4 * TILE_ROWS))) as index:
            simd.write(b, b.gep(self.sums, [b.mul(index, I64(LANES))]), simd.constant(VECTOR, 0))
        with simd.loop(b, b.add(steps, I64(1))) as step:
            begun, more = b.icmp_signed(">", step, I64(0)), b.icmp_signed("<", step, steps)
            before = b.sub(step, b.zext(begun, I64))
            with b.if_then(more):
                self._load_weights(step)
            group, run = self._split(before)
            places = [find_group(b, self.layout, panel, group, self.groups) for panel in self.panels]
            factors = [run_factors(b, self.layout, header, start, run) for header, start in places]
            with simd.loop(b, self.pairs) as pair:
                with b.if_then(more):
                    self._multiply(step, pair)
                with b.if_then(begun), simd.loop(b, I64(2)) as half:
                    tile = b.add(b.mul(pair, I64(2)), half)
                    records, found = self._records(tile, group), self._buffer(before, tile)
                    homes = b.gep(self.sums, [b.mul(tile, I64(TILE_ROWS * 2 * LANES))])
                    for row in range(TILE_ROWS):
                        record, own = b.gep(records, [I64(row * self.layout.record)]), (2 * row, 2 * row + 1)
                        start = sum_start(b, self.layout, record, run)
                        sums = [b.add(simd.read(b, b.gep(found, [I64(each)]), SUMS), start) for each in own]
                        chains = [b.gep(homes, [I64(each * LANES)]) for each in own]
                        extend_chains(b, self.layout, record, run, sums, factors, chains)

    def _load_weights(self, step: ir.Value) -> None:
        b, layout, words, (group, run) = self.b, self.layout, self.length // 4, self._split(step)
        for index, panel in enumerate(self.panels):
            codes = b.gep(find_group(b, layout, panel, group, self.groups)[1], [I64(layout.codes)])
            for word in range(words):
                values = emit_word(b, layout, codes, b.mul(run, I64(words // 2)), word)
                values = b.xor(values, simd.constant(BYTES, -layout.dots.shift))
                simd.write(b, b.gep(self.weights, [I64(index * 8 + word)]), values)
            self.tiles.load(6 + index, b.gep(self.weights, [I64(index * 8)]), I64(WORD))
        with simd.loop(b, b.add(b.lshr(self.pace, I64(FRACTION + 6)), I64(1))) as line:
            position = b.add(b.add(self.lead, b.mul(group, self.pace)), b.shl(line, I64(FRACTION + 6)))
            simd.prefetch_run(b, self.panels[0], position, I64(0), [0])

    def _multiply(self, step: ir.Value, pair: ir.Value) -> None:
        b, tiles, (group, run) = self.b, self.tiles, self._split(step)
        rows = [b.add(b.mul(pair, I64(2)), I64(half)) for half in range(2)]
        for half, tile in enumerate(rows):
            inputs = b.gep(self._records(tile, group), [b.mul(run, I64(self.length))])
            tiles.load(4 + half, inputs, I64(self.layout.record))
            for panel in range(2):
                tiles.zero(2 * half + panel)
                tiles.multiply(
                    "tdpbssd" if self.layout.dots.shift else "tdpbsud", 2 * half + panel, 4 + half, 6 + panel
                )
        for half, tile in enumerate(rows):
            for panel in range(2):
                tiles.store(2 * half + panel, b.gep(self._buffer(step, tile), [I64(panel)]), I64(2 * WORD))

    def _split(self, step: ir.Value) -> tuple[ir.Value, ir.Value]:
        return self.b.udiv(step, I64(self.runs)), self.b.urem(step, I64(self.runs))

    def _records(self, tile: ir.Value, group: ir.Value) -> ir.Value:
        b = self.b
        return b.gep(self.x, [b.mul(b.add(b.mul(tile, self.depth), group), I64(TILE_ROWS * self.layout.record))])

    def _buffer(self, step: ir.Value, tile: ir.Value) -> ir.Value:
        b = self.b
        return b.gep(self.buffers, [b.add(b.mul(b.and_(step, I64(1)), I64(_BUFFER)), b.mul(tile, I64(2 * TILE_ROWS)))])
