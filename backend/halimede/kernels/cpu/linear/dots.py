"""Emits the exact sums of byte products, on each instruction set. LLVM aborts on one that the host lacks.

A word of weights is 64 bytes: four inputs for each of 16 columns. A word of activations is those four inputs.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.simd import I8, I16, I32, LANES, constant

BYTES, SHORTS, SUMS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, LANES)
_SDOT = (
    ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"  # LLVM would refuse it for a processor that it cannot name
)


class Dots:
    """For weights from 0 to `largest`, and activations from -127 to 127."""

    def __init__(self, isa: str, largest: int) -> None:
        self._isa = isa
        self._pairs = isa in ("avx2", "avx512")  # pmaddubsw, whose sums of two products saturate at 16 bits
        self.shift = 128 if largest > 127 and (self._pairs or isa == "sdot") else 0
        """What is taken off each weight to make it signed. The sum's start must make up for it."""
        self._run = 8 if not self._pairs else 1 if self.shift else 1 << (32767 // (254 * largest)).bit_length() - 1

    def add(
        self,
        b: ir.IRBuilder,
        sums: list[list[ir.Value]],
        weights: Sequence["Words"],
        inputs: Sequence["Words"],
        words: range,
    ) -> None:
        """Adds those words' products to sums[row][panel]."""
        partial: dict[tuple[int, int], ir.Value] = {}
        for count, word in enumerate(words, 1):
            prepared = [self._prepare(b, panel(word)) for panel in weights]
            for row, source in enumerate(inputs):
                if len(inputs) > 4:  # or LLVM loads every row first, and spills the sums
                    simd.fence(b)
                x = b.bitcast(simd.broadcast(b, source(word)), BYTES)
                for panel, weight in enumerate(prepared):
                    if not self._pairs:
                        sums[row][panel] = self._quads(b, sums[row][panel], weight[0], x)
                        continue
                    pairs = self._pair_sums(b, weight, x)
                    partial[row, panel] = b.add(partial[row, panel], pairs) if (row, panel) in partial else pairs
                    if self._isa == "avx2":
                        partial[row, panel] = _pinned(b, partial[row, panel])
                    if count % self._run == 0 or count == len(words):
                        widened = self._x86(b, "pmadd.wd", SUMS, partial.pop((row, panel)), constant(SHORTS, 1))
                        sums[row][panel] = b.add(sums[row][panel], widened)

    def lookup(self, b: ir.IRBuilder, table: Sequence[int], codes: ir.Value) -> ir.Value:
        """Each byte's entry, for codes below 16."""
        entries = ir.Constant(BYTES, list(table) * 4)
        if self._isa == "sdot":
            return _split(b, "llvm.aarch64.neon.tbl1.v16i8", BYTES, 4, entries, codes)
        if self._isa != "plain":
            return self._x86(b, "pshuf.b", BYTES, entries, codes)
        found = constant(BYTES, table[0])
        for code, entry in enumerate(table[1:], 1):
            found = b.select(b.icmp_unsigned("==", codes, constant(BYTES, code)), constant(BYTES, entry), found)
        return found

    def _prepare(self, b: ir.IRBuilder, weights: ir.Value) -> tuple[ir.Value, ...]:
        if not self.shift:
            return (weights,)
        signed = b.xor(weights, constant(BYTES, -128))
        return (signed, simd.call(b, "llvm.abs.v64i8", BYTES, signed, ir.IntType(1)(0))) if self._pairs else (signed,)

    def _pair_sums(self, b: ir.IRBuilder, weight: tuple[ir.Value, ...], x: ir.Value) -> ir.Value:
        """With 8-bit weights, their signs move onto the activations, so that no pair can saturate."""
        if self.shift and self._isa == "avx2":
            x = _split(b, "llvm.x86.avx2.psign.b", BYTES, 2, x, weight[0])
        elif self.shift:
            x = b.select(b.icmp_signed("<", weight[0], constant(BYTES, 0)), b.sub(constant(BYTES, 0), x), x)
        return self._x86(b, "pmadd.ub.sw", SHORTS, weight[-1], x)

    def _quads(self, b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        if self._isa == "vnni":
            return simd.call(b, "llvm.x86.avx512.vpdpbusd.512", SUMS, sums, *(b.bitcast(v, SUMS) for v in (weights, x)))
        if self._isa == "sdot":
            return _split(b, _SDOT, SUMS, 4, sums, weights, x)
        products = b.mul(b.sext(x, simd.like(x, I16)), b.zext(weights, simd.like(x, I16)))
        for start in range(4):
            sums = b.add(sums, b.sext(simd.shuffle(b, products, products, range(start, 4 * LANES, 4)), SUMS))
        return sums

    def _x86(self, b: ir.IRBuilder, name: str, result: ir.VectorType, *values: ir.Value) -> ir.Value:
        if self._isa == "avx2":
            return _split(b, f"llvm.x86.avx2.{name}", result, 2, *values)
        wide = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}.get(name, name)
        return simd.call(b, f"llvm.x86.avx512.{wide}.512", result, *values)


Words = Callable[[int], ir.Value]
"""Emits the word with this index."""


def _pinned(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A running sum that LLVM cannot see through. It would turn the chain into a tree, and run out of 16 registers."""
    halves = [simd.shuffle(b, value, value, range(start, start + LANES)) for start in (0, LANES)]
    low, high = (b.asm(ir.FunctionType(h.type, [h.type]), "", "=x,0", [h], side_effect=True) for h in halves)
    return simd.shuffle(b, low, high, range(2 * LANES))


def _split(b: ir.IRBuilder, name: str, result: ir.VectorType, count: int, *values: ir.Value) -> ir.Value:
    """An instruction on each of `count` registers' worth."""

    def piece(value: ir.Value, index: int) -> ir.Value:
        size = value.type.count // count
        return simd.shuffle(b, value, value, range(index * size, (index + 1) * size))

    narrow = ir.VectorType(result.element, result.count // count)

    def emit(*pieces: ir.Value) -> ir.Value:
        if name != _SDOT:
            return simd.call(b, name, narrow, *pieces)
        return b.asm(ir.FunctionType(narrow, [each.type for each in pieces]), name, "=w,0,w,w", pieces, False)

    parts = [emit(*(piece(value, index) for value in values)) for index in range(count)]
    while len(parts) > 1:
        parts = [simd.shuffle(b, x, y, range(2 * x.type.count)) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
