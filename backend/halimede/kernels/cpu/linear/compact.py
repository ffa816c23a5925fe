"""bfloat16 weights in 12 bits each, with nothing lost. Decoding one stream takes as long as reading the weights does.

Each output's weights are divided by a power of two that brings the largest between 1 and 2. All those from 2**-15 up
then have the same four highest exponent bits, which are left out. The few below are strays: a panel holds 2**-15 in
their place, and they are listed apart.

A panel is cut into units of 8 rows. A unit is three vectors of 32-bit words, each word with two rows of one column.
Those six rows' left-out bits make room for the other two.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from llvmlite import ir
from numba import types

from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.simd import I16, I32, I64, LANES, VECTOR, Pointer, primitive

UNIT, UNIT_WORDS = 8, 3 * LANES
FLOOR = 2.0**-15
_KEPT, _LEFT_OUT, _IMPLIED = -0x7801, 0x7800, 0x3800  # masks of a bfloat16, as int16s
_MOST_STRAYS = 1 / 128  # past this share of the weights, they cost more time than the format saves


class Coded(NamedTuple):
    words: torch.Tensor  # [panels, units, 3, 16, 2], as int16
    scales: torch.Tensor  # [outputs]
    places: torch.Tensor  # [strays, 2]: output and input, in order
    strays: torch.Tensor  # their scaled values


def encode(weight: torch.Tensor) -> Coded | None:
    """Whole panels of bfloat16 outputs. None if they do not suit the format."""
    bits = weight.view(torch.int16)
    sizes = bits & 0x7FFF
    largest = sizes.amax(dim=1, keepdim=True)
    powers = largest & 0x7F80
    if weight.shape[1] % UNIT or ((powers == 0x7F80) | (powers < 16 << 7) & (largest > 0)).any():
        return None
    places = (sizes < powers - (15 << 7)).nonzero()
    if len(places) > _MOST_STRAYS * weight.numel():
        return None
    scales, (outputs, inputs) = powers.view(torch.bfloat16).float().flatten(), places.T
    codes = (bits - (powers - 0x3F80)) & _KEPT
    codes[outputs, inputs] = 0

    pairs = codes.view(torch.int32).view(-1, LANES, weight.shape[1] // UNIT, 4).permute(3, 0, 2, 1).contiguous()
    *words, last = pairs.view(torch.int16)
    nibbles = (last >> 1 & 0x4000 | last << 3 & 0x3800, last << 7 & _LEFT_OUT, last << 11 & _LEFT_OUT)
    merged = torch.stack([word | nibble for word, nibble in zip(words, nibbles, strict=True)], dim=2)
    return Coded(merged, scales, places, weight[outputs, inputs].float() / scales[outputs])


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
