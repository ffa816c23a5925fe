"""Atomic words, and waiting for one to change: spin briefly, then give way, then sleep.

A signal is two int64s: a value, and a count of those asleep on it. It may lie in memory that processes share.
"""

import platform

from llvmlite import ir
from numba import types

from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.simd import I32, I64, Pointer, Ptr, call, primitive

_X86 = platform.machine() == "x86_64"
_FUTEX = 202 if _X86 else 98
_SPINS = 200  # about 5 microseconds
_YIELDS = 4000  # about 2 ms more if nothing else wants the core: enough to span the gap between two steps


@primitive(types.int64, Pointer)
def atomic_get(b: ir.IRBuilder, p: ir.Value) -> ir.Value:
    return b.load_atomic(p, "seq_cst", 8)


@primitive(types.none, Pointer, types.int64)
def atomic_set(b: ir.IRBuilder, p: ir.Value, value: ir.Value) -> None:
    b.store_atomic(value, p, "release", 8)


@primitive(types.int64, Pointer, types.int64)
def atomic_add(b: ir.IRBuilder, p: ir.Value, value: ir.Value) -> ir.Value:
    """Gives the value before."""
    return b.atomic_rmw("add", p, value, "seq_cst")


@primitive(types.boolean, Pointer, types.int64, types.int64)
def atomic_swap(b: ir.IRBuilder, p: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
    return b.extract_value(b.cmpxchg(p, expected, value, "seq_cst"), 1)


@primitive(types.none)
def _pause(b: ir.IRBuilder) -> None:
    if _X86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        call(b, "llvm.aarch64.hint", ir.VoidType(), I32(1))


@primitive(types.none)
def _give_way(b: ir.IRBuilder) -> None:
    call(b, "sched_yield", I32)


@primitive(types.none, Pointer, types.int64, types.int64)
def _futex(b: ir.IRBuilder, p: ir.Value, operation: ir.Value, value: ir.Value) -> None:
    call(b, "syscall", I64, I64(_FUTEX), b.ptrtoint(p, I64), operation, value, I64(0))


@native
def wait_while(signal: Ptr, value: int) -> None:
    tries = 0
    while atomic_get(signal) == value:
        tries += 1
        if tries < _SPINS:
            _pause()
        elif tries < _SPINS + _YIELDS:
            _give_way()
        else:
            atomic_add(signal + 1, 1)
            _futex(signal, 0, value & 0xFFFFFFFF)
            atomic_add(signal + 1, -1)


@native
def announce(signal: Ptr, change: int) -> None:
    """Add to a signal's value, and wake whoever sleeps on it."""
    atomic_add(signal, change)
    if atomic_get(signal + 1):
        _futex(signal, 1, 0x7FFFFFFF)
