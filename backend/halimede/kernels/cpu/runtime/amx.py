"""Intel's AMX: eight tiles of up to 16 rows of 64 bytes, and a software model of the instructions that we use.

The model reads the same assembly text and the same configuration, so on any host it checks layouts and logic. These
kernels have run only on the model.
"""

import ctypes
import re
from collections.abc import Sequence
from functools import cache

from llvmlite import ir
from numba.core import cgutils

from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.simd import I8, I16, I32, I64, LANES, VECTOR
from halimede.kernels.cpu.runtime.target import MATRIX_UNIT

ROWS, ROW_BYTES = 16, 64
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_WORDS = ir.VectorType(I32, LANES)


@cache
def permitted() -> bool:
    """Linux gives a process the tiles only once it has asked for them."""
    return MATRIX_UNIT == "amx-model" or ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


class Tiles:
    """Emits instructions. It starts by configuring the tiles, since torch may have done so on this thread."""

    def __init__(self, b: ir.IRBuilder, shapes: Sequence[tuple[int, int]]) -> None:
        """Each tile's rows, and the bytes in one."""
        settings = bytearray(64)
        settings[0] = 1  # the palette
        for tile, (rows, size) in enumerate(shapes):
            settings[16 + 2 * tile], settings[48 + tile] = size, rows
        self._b, self._model = b, _Model(b, settings) if MATRIX_UNIT == "amx-model" else None
        stored = cgutils.global_constant(b.module, b.module.get_unique_name("tiles"), cgutils.make_bytearray(settings))
        self._emit("ldtilecfg ($0)", stored)

    def zero(self, tile: int) -> None:
        self._emit(f"tilezero %tmm{tile}")

    def load(self, tile: int, address: ir.Value, stride: ir.Value) -> None:
        """Strides are in bytes."""
        self._emit(f"tileloadd ($0,$1), %tmm{tile}", address, stride)

    def store(self, tile: int, address: ir.Value, stride: ir.Value) -> None:
        self._emit(f"tilestored %tmm{tile}, ($0,$1)", address, stride)

    def multiply(self, instruction: str, sums: int, left: int, right: int) -> None:
        """sums += left @ right. A row of `right` has four bytes of each column's depth."""
        self._emit(f"{instruction} %tmm{right}, %tmm{left}, %tmm{sums}")

    def _emit(self, text: str, *values: ir.Value) -> None:
        if self._model:
            self._model.execute(text, *values)
        else:
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            self._b.asm(kind, text, "r," * len(values) + "~{memory}", values, side_effect=True)


class _Model:
    """As in Intel's manual. Shapes on which the processor would fault raise while the kernel is compiled."""

    def __init__(self, b: ir.IRBuilder, settings: bytearray) -> None:
        self._b, self._memory = b, cgutils.alloca_once(b, _WORDS, 8 * ROWS)
        self._rows, self._bytes = settings[48:56], settings[16:32:2]
        if max(self._rows) > ROWS or max(self._bytes) > ROW_BYTES or any(size % 4 for size in self._bytes):
            raise ValueError("no such shape of tile")

    def execute(self, text: str, *values: ir.Value) -> None:
        b, name, tiles = self._b, text.split()[0], list(map(int, re.findall(r"%tmm(\d)", text)))
        if name in ("ldtilecfg", "tilezero"):
            for tile in tiles or range(8):
                cgutils.memset(b, b.bitcast(self._row(tile, I64(0)), I8.as_pointer()), I64(ROWS * ROW_BYTES), 0)
        elif name in ("tileloadd", "tilestored"):
            (tile,), (address, stride) = tiles, values
            with simd.loop(b, I64(self._rows[tile])) as row:
                ends = [self._row(tile, row), b.gep(b.bitcast(address, I8.as_pointer()), [b.mul(row, stride)])]
                target, source = ends if name == "tileloadd" else ends[::-1]
                simd.write(b, target, simd.read(b, source, ir.VectorType(I8, self._bytes[tile])))
        else:
            self._multiply(name, *reversed(tiles))

    def _multiply(self, name: str, sums: int, left: int, right: int) -> None:
        b, steps = self._b, self._bytes[left] // 4
        shapes = (self._rows[sums], self._bytes[sums], steps), (self._rows[left], self._bytes[right], self._rows[right])
        if shapes[0] != shapes[1] or len({sums, left, right}) < 3:
            raise ValueError(f"{name} cannot take these tiles")
        with simd.loop(b, I64(self._rows[sums])) as row:
            home, lefts = self._row(sums, row), b.bitcast(self._row(left, row), I32.as_pointer())
            floats = name == "tdpbf16ps"
            cells = [cgutils.alloca_once_value(b, simd.constant(VECTOR if floats else _WORDS, 0)) for _ in range(2)]
            with simd.loop(b, I64(steps)) as step:
                words = simd.broadcast(b, b.load(b.gep(lefts, [step]))), simd.read(b, self._row(right, step), _WORDS)
                (self._add_pairs if floats else self._add_quads)(name, cells, *words)
            add, first = b.fadd if floats else b.add, b.load(cells[0])
            simd.write(b, home, add(simd.read(b, home, first.type), add(first, b.load(cells[1]))))

    def _add_pairs(self, name: str, cells: list[ir.Value], *words: ir.Value) -> None:
        """The even inputs and the odd ones have a sum each."""
        b = self._b
        for place, cell in enumerate(cells):
            x, y = (simd.widen(b, self._field(word, I16, place), "bfloat16") for word in words)
            b.store(simd.fused(b, x, y, b.load(cell)), cell)

    def _add_quads(self, name: str, cells: list[ir.Value], *words: ir.Value) -> None:
        """In `tdpbsud`, the left bytes are signed and the right ones unsigned."""
        b = self._b
        for place in range(4):
            x, y = (
                (b.sext if sign == "s" else b.zext)(self._field(word, I8, place), _WORDS)
                for word, sign in zip(words, name[4:6], strict=True)
            )
            b.store(b.add(b.load(cells[0]), b.mul(x, y)), cells[0])

    def _field(self, words: ir.Value, kind: ir.IntType, place: int) -> ir.Value:
        shifted = self._b.lshr(words, simd.constant(_WORDS, place * kind.width))
        return self._b.trunc(shifted, ir.VectorType(kind, LANES))

    def _row(self, tile: int, row: ir.Value) -> ir.Value:
        return self._b.gep(self._memory, [self._b.add(I64(tile * ROWS), row)])
