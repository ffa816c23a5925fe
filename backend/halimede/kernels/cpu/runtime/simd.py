"""The small language that kernels are written in: typed pointers, and vectors of 16 floats.

A pointer knows its number format, so one kernel serves them all: `p[i]` and `load(p)` widen to float32, and `p[i] = x`
narrows. LLVM splits a vector over as many registers as the host needs. Nothing is reassociated or fused unless asked.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from halimede.kernels.cpu.runtime.target import AMD

LANES = 16
FRACTION = 8  # a position to prefetch is kept in 1/256 bytes
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
VECTOR = ir.VectorType(F32, LANES)
STORED = {
    "float32": F32,
    "float16": ir.HalfType(),
    "bfloat16": I16,
    "int8": I8,
    "int16": I16,
    "uint8": I8,
    "int32": I32,
    "int64": I64,
}

Ptr = Any
Vec = Any


class Pointer(types.Type):
    def __init__(self, kind: str, format: Any = None) -> None:
        self.kind, self.format = kind, format  # the latter for packed quantized weights
        super().__init__(f"{kind}*{format or ''}")

    @property
    def scalar(self) -> types.Type:
        return types.int64 if self.kind in ("uint8", "int32", "int64") else types.float32


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


vector = Vector()
register_model(Pointer)(lambda manager, kind: models.PrimitiveModel(manager, kind, STORED[kind.kind].as_pointer()))
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


# Building blocks, on LLVM values


def like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant(kind: ir.Type, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count if isinstance(kind, ir.VectorType) else value)


def shuffle(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lanes: Any) -> ir.Value:
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def broadcast(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    one = b.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, I32(0))
    return shuffle(b, one, one, [0] * LANES)


def call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def fused(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(b, "llvm.fma.v16f32", VECTOR, x, y, z)


def read(b: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(address, kind.as_pointer()), align=1)


def write(b: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    b.store(value, b.bitcast(address, value.type.as_pointer()), align=1)


def widen(b: ir.IRBuilder, value: ir.Value, kind: str) -> ir.Value:
    floats, words = like(value, F32), like(value, I32)
    if kind == "bfloat16":
        return b.bitcast(b.shl(b.zext(value, words), constant(words, 16)), floats)
    if kind == "float16":
        return b.fpext(value, floats)
    return value if kind == "float32" else b.sitofp(value, floats)


def narrow(b: ir.IRBuilder, value: ir.Value, kind: str) -> ir.Value:
    """Rounds to the nearest, ties to even."""
    stored, words = like(value, STORED[kind]), like(value, I32)
    if kind == "bfloat16":
        bits = b.bitcast(value, words)
        odd = b.and_(b.lshr(bits, constant(words, 16)), constant(words, 1))
        return b.trunc(b.lshr(b.add(b.add(bits, constant(words, 0x7FFF)), odd), constant(words, 16)), stored)
    if kind in ("int8", "int16"):  # adding 1.5 * 2**23 leaves the rounded integer in the low bits
        return b.trunc(b.bitcast(b.fadd(value, constant(value.type, 1.5 * 2**23)), words), stored)
    return value if kind == "float32" else b.fptrunc(value, stored)


def read_vector(b: ir.IRBuilder, address: ir.Value, kind: str) -> ir.Value:
    return widen(b, read(b, address, ir.VectorType(STORED[kind], LANES)), kind)


def _below(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return b.icmp_signed("<", lanes, broadcast(b, b.trunc(count, I32)))


def primitive(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels. An argument's kind is its Numba type, to which it is
    converted, or `Pointer` for any pointer. Where `vector` is wanted, a number is broadcast."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *given: Any) -> Any:
            def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> Any:
                values = cgutils.unpack_tuple(b, args[0])
                value = emit(b, *(_convert(context, b, *each) for each in zip(values, given, kinds, strict=True)))
                return context.get_dummy_value() if result is types.none else value

            return result(types.StarArgTuple.from_types(given)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _convert(context: Any, b: ir.IRBuilder, value: ir.Value, given: Any, wanted: Any) -> ir.Value:
    if wanted is Pointer:
        value.kind, value.format = given.kind, given.format
        return value
    if wanted is vector and given != vector:
        return broadcast(b, context.cast(b, value, given, types.float32))
    return context.cast(b, value, given, wanted)


# Pointers


@type_callable(operator.add)
def _type_offset(_: Any) -> Any:
    return lambda p, count: p if isinstance(p, Pointer) and isinstance(count, types.Integer) else None


@type_callable(operator.getitem)
def _type_get(_: Any) -> Any:
    return lambda p, index: p.scalar if isinstance(p, Pointer) else None


@type_callable(operator.setitem)
def _type_set(_: Any) -> Any:
    return lambda p, index, value: types.none if isinstance(p, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _offset(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return b.gep(args[0], [context.cast(b, args[1], signature.args[1], types.int64)])


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _get(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    p, value = signature.args[0], b.load(_offset(context, b, signature, args))
    if p.scalar is types.float32:
        return widen(b, value, p.kind)
    return b.zext(value, I64) if p.kind == "uint8" else b.sext(value, I64)


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _set(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    p = signature.args[0]
    value = context.cast(b, args[2], signature.args[2], p.scalar)
    value = narrow(b, value, p.kind) if p.scalar is types.float32 else b.trunc(value, STORED[p.kind])
    b.store(value, _offset(context, b, signature, args))
    return context.get_dummy_value()


def _cast(kind: str) -> Any:
    """A function that reads a pointer, or an integer address, as a pointer to this format."""

    def typer(_: Any, source: Any) -> Any:
        convert = ir.IRBuilder.bitcast if isinstance(source, Pointer) else ir.IRBuilder.inttoptr
        return Pointer(kind)(source), lambda _, b, __, args: convert(b, args[0], STORED[kind].as_pointer())

    return intrinsic(typer)


as_floats, as_bytes, as_ints, as_longs = map(_cast, ("float32", "uint8", "int32", "int64"))
as_bfloat16 = _cast("bfloat16")


def _recast(_: Any, source: Any, model: Any) -> Any:
    return model(source, model), lambda _, b, __, args: b.bitcast(args[0], args[1].type)


as_kind_of: Any = intrinsic(_recast)


@primitive(types.boolean, Pointer)
def is_int8(b: ir.IRBuilder, p: ir.Value) -> ir.Value:
    return ir.IntType(1)(p.kind == "int8")


@primitive(types.boolean, Pointer)
def is_int32(b: ir.IRBuilder, p: ir.Value) -> ir.Value:
    return ir.IntType(1)(p.kind == "int32")


@primitive(types.int64, Pointer)
def address(b: ir.IRBuilder, p: ir.Value) -> ir.Value:
    return b.ptrtoint(p, I64)


@primitive(types.none, Pointer)
def prefetch(b: ir.IRBuilder, p: ir.Value) -> None:
    _emit_prefetch(b, p)


def prefetch_at(b: ir.IRBuilder, starts: list[ir.Value], position: ir.Value) -> None:
    offset = b.lshr(position, I64(FRACTION))
    for start in starts:
        _emit_prefetch(b, b.gep(b.bitcast(start, I8.as_pointer()), [offset]))


def prefetch_run(b: ir.IRBuilder, start: ir.Value, position: ir.Value, step: ir.Value, lines: Iterable[int]) -> None:
    """For weights. One stream through a strip is read faster than a stream through each of its panels."""
    for line in lines:
        offset = b.lshr(b.add(position, b.mul(step, I64(line))), I64(FRACTION))
        _emit_prefetch(b, b.gep(b.bitcast(start, I8.as_pointer()), [offset]), 3 if AMD else 2)


def _emit_prefetch(b: ir.IRBuilder, address: ir.Value, locality: int = 2) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(address, I8.as_pointer()), I32(0), I32(locality), I32(1))


# Vectors


@primitive(vector, Pointer)
def load(b: ir.IRBuilder, p: ir.Value) -> ir.Value:
    return read_vector(b, p, p.kind)


@primitive(types.none, Pointer, vector)
def store(b: ir.IRBuilder, p: ir.Value, value: ir.Value) -> None:
    write(b, p, narrow(b, value, p.kind))


@primitive(vector, Pointer, types.int64)
def load_first(b: ir.IRBuilder, p: ir.Value, count: ir.Value) -> ir.Value:
    """Up to `count` float32s, then zeros. Memory past them is not read."""
    slot = cgutils.alloca_once(b, VECTOR)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(read(b, p, VECTOR), slot)
        with part:
            b.store(constant(VECTOR, 0), slot)
            with cgutils.for_range(b, count) as each:
                b.store(b.insert_element(b.load(slot), b.load(b.gep(p, [each.index])), each.index), slot)
    return b.load(slot)


@primitive(types.none, Pointer, types.int64, vector)
def store_first(b: ir.IRBuilder, p: ir.Value, count: ir.Value, value: ir.Value) -> None:
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            write(b, p, value)
        with part, cgutils.for_range(b, count) as each:
            b.store(b.extract_element(value, each.index), b.gep(p, [each.index]))


@primitive(vector, vector)
def splat(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return value


@primitive(types.float32, vector, types.int64)
def lane(b: ir.IRBuilder, value: ir.Value, index: ir.Value) -> ir.Value:
    return b.extract_element(value, index)


@primitive(vector, vector, types.int64, types.int64, vector)
def keep(b: ir.IRBuilder, value: ir.Value, start: ir.Value, stop: ir.Value, rest: ir.Value) -> ir.Value:
    """Lanes from `start` to `stop` of `value`, and the others from `rest`."""
    return b.select(b.and_(_below(b, stop), b.not_(_below(b, start))), value, rest)


@primitive(vector, vector, vector, vector, vector)
def if_less(b: ir.IRBuilder, x: ir.Value, y: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered("<", x, y), then, otherwise)


def _larger(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Gives `x` if either is NaN."""
    return b.select(b.fcmp_ordered("<", x, y), y, x)


def _fold(combine: Callable[..., ir.Value]) -> Any:
    def fold(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for half in (8, 4, 2, 1):
            value = combine(b, shuffle(b, value, value, range(half)), shuffle(b, value, value, range(half, 2 * half)))
        return b.extract_element(value, I32(0))

    return primitive(types.float32, vector)(fold)


fma = primitive(vector, vector, vector, vector)(fused)
maximum = primitive(vector, vector, vector)(_larger)
total, largest = _fold(ir.IRBuilder.fadd), _fold(_larger)


@primitive(vector, vector)
def absolute(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(b, "llvm.fabs.v16f32", VECTOR, x)


@primitive(vector, vector)
def round_to_bfloat16(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return widen(b, narrow(b, x, "bfloat16"), "bfloat16")


@primitive(vector, vector)
def exp(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Within 3e-7 of the true value, for x up to 88. Below -87 it is 0, and NaN stays NaN."""
    words, rounder = like(x, I32), constant(VECTOR, 1.5 * 2**23 + 127)
    shifted = fused(b, x, constant(VECTOR, 1.4426950408889634), rounder)  # its low bits: the biased exponent
    whole = b.fsub(shifted, rounder)
    rest = fused(b, whole, constant(VECTOR, 2.12194440e-4), fused(b, whole, constant(VECTOR, -0.693359375), x))
    series = constant(VECTOR, 1 / 720)
    for term in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = fused(b, series, rest, constant(VECTOR, term))
    power = b.bitcast(b.shl(b.bitcast(shifted, words), constant(words, 23)), VECTOR)
    return b.select(b.fcmp_ordered("<", x, constant(VECTOR, -87)), constant(VECTOR, 0), b.fmul(series, power))


def _arithmetic(operation: Any, emit: Callable[..., ir.Value]) -> None:
    """`vector OP vector` and `vector OP number`."""

    def lower(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit(b, args[0], _convert(context, b, args[1], signature.args[1], vector))

    type_callable(operation)(lambda _: lambda x, y: vector if x == vector else None)
    lower_builtin(operation, Vector, types.Any)(lower)


_arithmetic(operator.add, ir.IRBuilder.fadd)
_arithmetic(operator.sub, ir.IRBuilder.fsub)
_arithmetic(operator.mul, ir.IRBuilder.fmul)
_arithmetic(operator.truediv, ir.IRBuilder.fdiv)


@contextmanager
def loop(b: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """At least one turn. LLVM is told not to unroll it: that runs it out of registers."""
    before, body = b.block, b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    following, after = b.add(index, I64(1)), b.append_basic_block()
    index.add_incoming(following, b.block)
    hints = b.module.add_metadata([body.function.name + body.name, b.module.add_metadata(["llvm.loop.unroll.disable"])])
    hints.operands = (hints, *hints.operands[1:])  # a loop's hints start with a reference to themselves
    b.cbranch(b.icmp_signed("<", following, count), body, after).set_metadata("llvm.loop", hints)
    b.position_at_end(after)


def fence(b: ir.IRBuilder) -> None:
    """Keeps LLVM from moving loads and stores past this point, which would run it out of registers."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
