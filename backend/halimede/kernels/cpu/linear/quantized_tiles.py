"""The register tile of a matmul with quantized weights. It unpacks them in registers, once for all of its rows.

Within a group, an output's sum is an exact integer. The groups' scaled sums are then chained in order of depth, by the
same operations on every host. So an output is the same whichever tile, thread or batch computes it.
"""

from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils

from halimede.kernels.cpu.linear.dots import BYTES, SUMS
from halimede.kernels.cpu.linear.quantized_layout import HALF_TOTALS, SCALE, STARTS, TILE_ROWS, TOTAL, WORD, PanelLayout
from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.simd import (
    F32,
    FRACTION,
    I8,
    I16,
    I32,
    I64,
    LANES,
    VECTOR,
    Pointer,
    constant,
    primitive,
)
from halimede.kernels.cpu.runtime.target import TARGET
from halimede.kernels.weights.formats import GROUP

_HEIGHTS = [height for height in (1, 2, 3, 4, 5, 6, 8, 10, 12) if height <= TILE_ROWS]  # others take the next one up

_UNROLLED = 4  # sums; with more, a whole group's code is too long for the processor's cache of decoded instructions
ONE_STREAM = TARGET.quantized_panels == 2  # of prefetches, through the strip. Otherwise each panel has one
_N = types.int64

Factors = tuple[ir.Value, ir.Value | None]


@primitive(types.none, _N, Pointer, Pointer, Pointer, _N, _N, _N, _N, _N)
def tile(b: ir.IRBuilder, height: ir.Value, sums: ir.Value, x: ir.Value, strip: ir.Value, *sizes: ir.Value) -> None:
    """sums[height, 32] = a tile's rows @ a strip's two panels. It may write more rows, up to TILE_ROWS.

    `sizes` are a panel's bytes, its blocks, a block's groups, and where to prefetch from and how far for each group.
    """
    end = b.append_basic_block()
    switch = b.switch(height, end)
    for below, rows in zip([0, *_HEIGHTS], _HEIGHTS, strict=False):
        b.position_at_end(b.append_basic_block())
        for case in range(below + 1, rows + 1):
            switch.add_case(I64(case), b.block)
        emit_strip(b, PanelLayout(strip.format), rows, TARGET.quantized_panels, sums, x, strip, *sizes)
        b.branch(end)
    b.position_at_end(end)


def emit_strip(b: ir.IRBuilder, layout: PanelLayout, height: int, width: int, *values: ir.Value) -> None:
    sums, x, strip, panel_bytes, blocks, groups, lead, pace = values
    width = 2 if height <= 2 else width  # two streams keep more reads in flight
    with simd.loop(b, I64(2 // width)) as first:
        panels = [b.gep(strip, [b.mul(b.add(first, I64(panel)), panel_bytes)]) for panel in range(width)]
        columns = b.gep(sums, [b.mul(first, I64(LANES))])
        homes = [[_at(b, columns, (2 * row + panel) * LANES) for panel in range(width)] for row in range(height)]
        for home in (home for row in homes for home in row):
            simd.write(b, home, constant(VECTOR, 0))
        block_bytes = b.add(I64(layout.header), b.mul(groups, I64(layout.group)))
        with simd.loop(b, blocks) as block, simd.loop(b, groups) as group:
            headers = [b.gep(panel, [b.mul(block, block_bytes)]) for panel in panels]
            place = b.add(I64(layout.header), b.mul(group, I64(layout.group)))
            turn = b.add(b.mul(block, groups), group)
            _prefetch(b, layout, panels, lead, pace, turn)
            records = b.gep(b.bitcast(x, I8.as_pointer()), [b.mul(turn, I64(TILE_ROWS * layout.record))])
            rows = [_at(b, records, row * layout.record) for row in range(height)]
            _add_group(b, layout, homes, rows, headers, [b.gep(header, [place]) for header in headers])


def _prefetch(b: ir.IRBuilder, layout: PanelLayout, panels: list[ir.Value], *values: ir.Value) -> None:
    lead, pace, turn = values
    if ONE_STREAM:
        lines = -(-2 * (layout.group + layout.header) // 64)
        start, step = b.add(lead, b.mul(turn, pace)), b.udiv(pace, I64(lines))
        simd.prefetch_run(b, panels[0], start, step, [0])
        with b.if_then(b.icmp_signed(">", pace, I64(64 << FRACTION))):
            simd.prefetch_run(b, panels[0], start, step, range(1, lines))
        return
    lines = -(-(layout.group + layout.header) // 64)
    start, step = b.add(lead, b.mul(turn, pace)), b.udiv(pace, I64(lines))
    simd.prefetch_at(b, panels, start)
    with b.if_then(b.icmp_signed(">", pace, I64(64 << FRACTION))):  # among many tiles, one line is enough for each
        for line in range(1, lines):
            simd.prefetch_at(b, panels, b.add(start, b.mul(step, I64(line))))


def _add_group(b: ir.IRBuilder, layout: PanelLayout, homes: list[list[ir.Value]], *addresses: list[ir.Value]) -> None:
    """The chains stay in memory, which costs no arithmetic and leaves the registers to the group's sums."""
    rows, headers, groups = addresses
    codes = [_at(b, group, layout.codes) for group in groups]
    runs = layout.runs or 1
    with simd.loop(b, I64(runs)) as run:
        sums = _float_sums(b, rows, codes) if layout.fp8 else _integer_sums(b, layout, rows, codes, run, runs)
        simd.fence(b)
        factors = [run_factors(b, layout, *each, run) for each in zip(headers, groups, strict=True)]
        for row, own_sums, own_homes in zip(rows, sums, homes, strict=True):
            extend_chains(b, layout, row, run, own_sums, factors, own_homes)


def extend_chains(
    b: ir.IRBuilder, layout: PanelLayout, record: ir.Value, run: ir.Value, sums: list[ir.Value],
    factors: list[Factors], homes: list[ir.Value],
) -> None:  # fmt: skip
    """Adds one row's scaled sums of a run, for each panel."""
    own = None if layout.fp8 else simd.broadcast(b, simd.read(b, _at(b, record, SCALE), F32))
    for value, (scale, offset), home in zip(sums, factors, homes, strict=True):
        if own is not None:
            value, scale = b.sitofp(value, VECTOR), b.fmul(scale, own)
        chain = simd.fused(b, value, scale, simd.read(b, home, VECTOR))
        if offset is not None:
            place = b.add(I64(STARTS), b.mul(run, I64(4))) if layout.halves == HALF_TOTALS else I64(TOTAL)
            chain = simd.fused(b, offset, simd.broadcast(b, simd.read(b, b.gep(record, [place]), F32)), chain)
        simd.write(b, home, chain)


def sum_start(b: ir.IRBuilder, layout: PanelLayout, record: ir.Value, run: ir.Value) -> ir.Value:
    place = b.add(I64(STARTS), b.mul(run, I64(4)))
    return simd.broadcast(b, simd.read(b, b.gep(record, [place]), I32) if layout.zero else I32(0))


def find_group(
    b: ir.IRBuilder, layout: PanelLayout, panel: ir.Value, group: ir.Value, groups: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Its block's header, and its own start. A block has `groups`."""
    block_bytes = b.add(I64(layout.header), b.mul(groups, I64(layout.group)))
    header = b.gep(panel, [b.mul(b.udiv(group, groups), block_bytes)])
    return header, b.gep(header, [b.add(I64(layout.header), b.mul(b.urem(group, groups), I64(layout.group)))])


def _integer_sums(
    b: ir.IRBuilder, layout: PanelLayout, rows: list[ir.Value], codes: list[ir.Value], run: ir.Value, runs: int
) -> list[list[ir.Value]]:
    sums = [[sum_start(b, layout, row, run)] * len(codes) for row in rows]

    def add(pair: ir.Value, words: int) -> None:
        inputs = [partial(_input_word, b, b.gep(row, [b.mul(pair, I64(8))])) for row in rows]
        layout.dots.add(b, sums, [partial(emit_word, b, layout, each, pair) for each in codes], inputs, range(words))

    first, pairs = b.mul(run, I64(4 // runs)), 4 // runs
    if len(rows) * len(codes) <= _UNROLLED:
        add(first, 2 * pairs)
        return sums
    cells = [[cgutils.alloca_once_value(b, value) for value in row] for row in sums]
    with simd.loop(b, I64(pairs)) as pair:
        sums[:] = [[b.load(cell) for cell in row] for row in cells]
        add(b.add(first, pair), 2)
        for values, row in zip(sums, cells, strict=True):
            for value, cell in zip(values, row, strict=True):
                b.store(value, cell)
    return sums


def _input_word(b: ir.IRBuilder, address: ir.Value, word: int) -> ir.Value:
    return simd.read(b, _at(b, address, 4 * word), I32)


def emit_word(b: ir.IRBuilder, layout: PanelLayout, codes: ir.Value, pair: ir.Value, word: int) -> ir.Value:
    """A group's word number 2 * pair + word, with an unsigned byte for each weight."""
    pair, odd, low = b.add(pair, I64(word // 2)), word % 2, layout.low_bits

    def plane(index: ir.Value) -> ir.Value:
        return simd.read(b, b.gep(codes, [b.mul(index, I64(WORD))]), SUMS)  # as int32s, since x86 has no shift of bytes

    def masked(value: ir.Value, mask: int) -> ir.Value:
        return b.and_(b.bitcast(value, BYTES), constant(BYTES, mask))

    def field(first: int, bits: int, target: int) -> ir.Value:
        """The word's `bits` in the planes from `first` on, moved up to the bit `target`."""
        place = b.mul(pair, I64(2 * bits))
        value = plane(b.add(I64(first), b.udiv(place, I64(8))))
        if bits < 4:
            value = b.lshr(value, simd.broadcast(b, b.trunc(b.urem(place, I64(8)), I32)))
        move = target - odd * bits
        value = b.shl(value, constant(SUMS, move)) if move > 0 else b.lshr(value, constant(SUMS, -move))
        return masked(value, ((1 << bits) - 1) << target)

    if low == 8:
        return b.bitcast(plane(b.add(b.mul(pair, I64(2)), I64(odd))), BYTES)
    found = field(0, low, 0)
    if high := layout.format.bits - low:
        found = b.or_(found, field(low, high, low))
    if not layout.table:
        return found
    entries = [(value + layout.lift + 128) % 256 - 128 for value in layout.table]
    return layout.dots.lookup(b, entries * (16 // len(entries)), found)


def _float_sums(b: ir.IRBuilder, rows: list[ir.Value], codes: list[ir.Value]) -> list[list[ir.Value]]:
    cells = [[cgutils.alloca_once_value(b, constant(VECTOR, 0)) for _ in codes] for _ in rows]
    with simd.loop(b, I64(GROUP)) as index:
        weights = [emit_fp8(b, b.gep(address, [b.mul(index, I64(LANES))])) for address in codes]
        for row, own in zip(rows, cells, strict=True):
            x = simd.broadcast(b, simd.read(b, b.gep(row, [b.mul(index, I64(4))]), F32))
            for weight, cell in zip(weights, own, strict=True):
                b.store(simd.fused(b, x, weight, b.load(cell)), cell)
    return [[b.load(cell) for cell in own] for own in cells]


def emit_fp8(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """16 E4M3 numbers, divided by 256: their bits are then those of a float16, subnormals too."""
    shorts = ir.VectorType(I16, LANES)
    bits = b.shl(b.sext(simd.read(b, address, ir.VectorType(I8, LANES)), shorts), constant(shorts, 7))
    return b.fpext(b.bitcast(b.and_(bits, constant(shorts, -0x4001)), ir.VectorType(ir.HalfType(), LANES)), VECTOR)


def run_factors(b: ir.IRBuilder, layout: PanelLayout, header: ir.Value, group: ir.Value, run: ir.Value) -> Factors:
    """A run's scales, and what is taken off each of its weights."""
    form, offset = layout.format, None
    scale = simd.read_vector(b, header, form.scale_dtype)
    if form.floats:
        scale = b.fmul(scale, constant(VECTOR, 256 if layout.fp8 else 0.5))
    if form.offset == "zeros":
        zeros = b.zext(simd.read(b, _at(b, header, layout.scale_bytes), ir.VectorType(I8, LANES)), SUMS)
        offset = b.fmul(scale, b.sitofp(zeros, VECTOR))
    elif form.offset == "mins":
        offset = simd.read_vector(b, _at(b, header, layout.scale_bytes), form.scale_dtype)
    multipliers = b.gep(group, [b.mul(run, I64(LANES))])
    if form.run and form.offset == "mins":
        offset = b.fmul(offset, simd.read_vector(b, _at(b, multipliers, layout.runs * LANES), "int8"))
    if form.run and form.floats:
        return b.fmul(b.fmul(scale, constant(VECTOR, 256)), emit_fp8(b, multipliers)), offset
    return b.fmul(scale, simd.read_vector(b, multipliers, "int8")) if form.run else scale, offset


@primitive(types.none, Pointer, Pointer, _N, _N)
def widen_group(b: ir.IRBuilder, out: ir.Value, panel: ir.Value, group: ir.Value, groups: ir.Value) -> None:
    """out[32, 16] = the weights of one of a panel's groups. A block has `groups`."""
    layout = PanelLayout(panel.format)
    header, start = find_group(b, layout, panel, group, groups)
    codes, zero = _at(b, start, layout.codes), constant(SUMS, layout.lift)
    for index in range(GROUP):
        scale, offset = run_factors(b, layout, header, start, I64(index * layout.runs // GROUP))
        if layout.fp8:
            value = emit_fp8(b, _at(b, codes, index * LANES))
        else:
            words = b.lshr(
                b.bitcast(emit_word(b, layout, codes, I64(0), index // 4), SUMS), constant(SUMS, index % 4 * 8)
            )
            value = b.sitofp(b.sub(b.and_(words, constant(SUMS, 0xFF)), zero), VECTOR)
        value = b.fmul(value, scale)
        simd.write(b, _at(b, out, index * LANES), value if offset is None else b.fsub(value, offset))


def _at(b: ir.IRBuilder, address: ir.Value, offset: int) -> ir.Value:
    return b.gep(address, [I64(offset)])
