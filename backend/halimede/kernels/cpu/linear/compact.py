"""bfloat16 weights in 12 bits each, with nothing lost. Decoding one stream takes as long as reading the weights does.

Each output's weights are divided by a power of two that brings the largest between 1 and 2. All those from 2**-15 up
then have the same four highest exponent bits, which are left out. The few below are strays: a panel holds 2**-15 in
their place, and they are listed apart.

A panel is cut into units of 8 rows. A unit is three vectors of 32-bit words, each word with two rows of one column.
Those six rows' left-out bits make room for the other two.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.compiler import compiled, native
from halimede.kernels.cpu.runtime.simd import (
    I16,
    I32,
    I64,
    LANES,
    VECTOR,
    Pointer,
    Ptr,
    as_floats,
    as_ints,
    as_longs,
    primitive,
)

UNIT, UNIT_WORDS = 8, 3 * LANES
FLOOR = 2.0**-15
_KEPT, _IMPLIED = -0x7801, 0x3800  # masks of a bfloat16, as int16s
_EACH_LANE = 0x0001000100010001
_SIZES = 0x7FFF * _EACH_LANE
_MOST_STRAYS = 1 / 128  # past this share of the weights, they cost more time than the format saves


class Coded(NamedTuple):
    scales: torch.Tensor  # [outputs]
    strays: torch.Tensor  # int32 [strays, 3], in order: output, input, and the bits of the scaled value as a float32


def encode(words: torch.Tensor, weight: torch.Tensor, rows: torch.Tensor) -> Coded | None:
    """Fills whole panels with these rows of a contiguous bfloat16 matrix. None if they do not suit the format.

    It runs without the GIL.
    """
    count, inputs = len(rows), weight.shape[1]
    if inputs % UNIT:
        return None
    room = int(_MOST_STRAYS * count * inputs)
    powers, strays = torch.empty(count, dtype=torch.int32), torch.empty(room + 1, 3, dtype=torch.int32)
    addresses = (each.data_ptr() for each in (words, weight, rows, powers, strays))
    compiled(_encode, *[types.int64] * 8).ctypes(*addresses, count, inputs // UNIT, room)
    if (found := int(strays[room, 0])) < 0:
        return None
    return Coded(powers.view(torch.float32), strays[:found].clone())


def _encode(
    words_at: int, weight_at: int, rows_at: int, scales_at: int, strays_at: int, count: int, units: int, room: int
) -> None:
    """Four weights at a time, in the 16-bit lanes of an integer. After the strays' room comes their count, or -1."""
    words, scales, strays, found = as_ints(words_at), as_ints(scales_at), as_ints(strays_at), 0
    strays[3 * room] = -1
    for output in range(count):
        row = as_longs(weight_at) + as_longs(rows_at)[output] * 2 * units
        largest = _largest_size(as_ints(row), 4 * units)
        power = largest & 0x7F80
        if power == 0x7F80 or (power < 16 << 7 and largest):
            return
        scales[output] = power << 16
        # It carries into the top bit of all but the strays. Only unsigned sums may wrap.
        lift = np.uint64(0x8000 - power + (15 << 7)) * np.uint64(_EACH_LANE)
        column = words + (output // LANES * units * UNIT_WORDS + output % LANES)
        for unit in range(units):
            first, second = row[2 * unit], row[2 * unit + 1]
            low, high = np.int64(np.uint64(first & _SIZES) + lift), np.int64(np.uint64(second & _SIZES) + lift)
            if low & high & ~_SIZES != ~_SIZES:
                for place in range(UNIT):
                    shift = 16 * (place % 4)
                    if not (low if place < 4 else high) >> shift & 0x8000:
                        if found == room:
                            return
                        strays[3 * found], strays[3 * found + 1] = output, UNIT * unit + place
                        strays[3 * found + 2] = ((first if place < 4 else second) >> shift & 0xFFFF) << 16
                        as_floats(strays)[3 * found + 2] /= as_floats(scales)[output]
                        found += 1
            low, high = _codes(first, low), _codes(second, high)
            last, at = high >> 32, column + unit * UNIT_WORDS
            at[0] = low | last >> 1 & 0x40004000 | last << 3 & 0x38003800
            at[LANES] = low >> 32 | last << 7 & 0x78007800
            at[2 * LANES] = high | last << 11 & 0x78007800
    strays[3 * room] = found


@native
def _largest_size(pairs: Ptr, count: int) -> int:
    low = high = np.int32(0)
    for index in range(count):
        low, high = max(low, np.int32(pairs[index] & 0x7FFF)), max(high, np.int32(pairs[index] & 0x7FFF0000))
    return int(max(low, high >> 16))


@native
def _codes(weights: Any, lifted: Any) -> Any:
    """Each one's sign, and its size above the floor. A stray's code is 0."""
    kept = np.int64(np.uint64(lifted >> 15 & _EACH_LANE) * np.uint64(0xFFFF))
    return (weights & ~_SIZES | lifted & 0x07FF * _EACH_LANE) & kept


def emit_pairs(b: ir.IRBuilder, unit: ir.Value) -> Iterator[ir.Value]:
    """A unit's rows as bfloat16s, two to a word. Each is emitted when asked for, which keeps few registers busy."""
    halves, words = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, LANES)

    def word(index: int) -> ir.Value:
        return simd.read(b, b.gep(unit, [I64(index * LANES)]), halves)

    def each(value: int) -> ir.Value:
        return simd.constant(halves, value)

    def restored(codes: ir.Value) -> ir.Value:
        return b.bitcast(b.or_(b.and_(codes, each(_KEPT)), each(_IMPLIED)), words)

    for index in range(3):
        yield restored(word(index))
    top = b.and_(b.shl(word(0), each(1)), each(-0x1000))
    middle, low = b.and_(b.lshr(word(1), each(3)), each(0xF00)), b.and_(b.lshr(word(2), each(7)), each(0xFF))
    yield restored(b.ashr(b.or_(b.or_(top, middle), low), each(4)))


def emit_rows(b: ir.IRBuilder, unit: ir.Value) -> Iterator[ir.Value]:
    """The same as floats."""
    for pair in emit_pairs(b, unit):
        yield b.bitcast(b.shl(pair, simd.constant(pair.type, 16)), VECTOR)
        yield b.bitcast(b.and_(pair, simd.constant(pair.type, -0x10000)), VECTOR)


@primitive(types.none, Pointer, Pointer)
def decode_unit(b: ir.IRBuilder, out: ir.Value, unit: ir.Value) -> None:
    """Writes a unit's rows as in a panel of pairs."""
    for index, pair in enumerate(list(emit_pairs(b, b.bitcast(unit, I32.as_pointer())))):
        simd.write(b, b.gep(out, [I64(2 * index * LANES)]), pair)


@primitive(types.none, Pointer, Pointer)
def widen_unit(b: ir.IRBuilder, out: ir.Value, unit: ir.Value) -> None:
    """Writes a unit's rows one after another, as in a panel of floats."""
    for row, values in enumerate(list(emit_rows(b, b.bitcast(unit, I32.as_pointer())))):
        simd.write(b, b.gep(out, [I64(row * LANES)]), values)
