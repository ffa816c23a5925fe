"""Runs a list of kernel calls on a pool of threads, as one native call.

A call is cut into tasks: blocks of rows, times parts. Each thread has a queue of neighbouring tasks, so that it streams
through memory, and then steals work. Nobody waits for a thread that holds no task, so a core that the server or a
client takes costs only its share.
"""

import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types

from halimede.kernels.cpu.runtime.compiler import Argument, Formatted, compiled, native, type_of
from halimede.kernels.cpu.runtime.simd import I64, Pointer, Ptr, as_ints, as_longs, primitive, read
from halimede.kernels.cpu.runtime.waiting import announce, atomic_get, atomic_set, atomic_swap, wait_while
from halimede.kernels.memory import lazy_bytes

Kernel = Callable[..., None]
"""kernel(start, stop, part, scratch, *arguments) does one part of the rows from start to stop."""

NO_FLOATS, NO_INTEGERS = torch.empty(1), torch.empty(1, dtype=torch.int32)
"""For a pointer that a call does not read."""

_MANY_THREADS = 16  # from here on, small calls too are cut into several tasks
_SCRATCH_BYTES = 64 << 20  # of address space for each thread; only what is used is committed

# A call is a row of int64s: this header, the integer and pointer arguments, then the float ones.
_FUNCTION, _COUNT, _BLOCK, _PARTS, _HEADER = range(5)
_INTEGERS, _FLOATS = 26, 4
_WIDTH = _HEADER + _INTEGERS + _FLOATS

# The threads' shared words, a cache line or more apart. A thread's queue is its next task, and its end << 32.
_STARTED, _CALL, _ROWS, _BLOCKS, _CLOSED, _LEFT, _QUEUES, _LINE = 0, 2, 3, 4, 5, 16, 32, 16


class Grid(NamedTuple):
    """How a call is cut into tasks."""

    rows: torch.Tensor  # an int32, which holds their number when the call runs
    block: int = 1 << 30  # the most in one task
    parts: int = 1  # tasks for each block


class Program:
    """Kernel calls on fixed buffers."""

    def __init__(self) -> None:
        self._calls: list[list[int]] = []
        self._alive: list[Any] = []
        self.address = self.length = 0

    def add(self, kernel: Kernel, grid: Grid, /, **named: Argument) -> None:
        arguments = _in_order(kernel, named)
        code = compiled(kernel, *[types.int64] * 3, Pointer("float32"), *map(type_of, arguments))
        plain = [a.data if isinstance(a, Formatted) else a for a in arguments if not isinstance(a, float)]
        integers = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in plain]
        floats = [struct.unpack("q", struct.pack("d", a))[0] for a in arguments if isinstance(a, float)]
        if len(integers) > _INTEGERS or len(floats) > _FLOATS:
            raise TypeError(f"{kernel.__name__} has over {_INTEGERS} integers and pointers, or over {_FLOATS} floats")
        row = [code.address, grid.rows.data_ptr(), grid.block, grid.parts, *integers]
        row += [0] * (_INTEGERS - len(integers)) + floats
        self._calls.append(row + [0] * (_WIDTH - len(row)))
        self._alive += [grid.rows, arguments]

    def seal(self) -> "Program":
        self._table = np.array(self._calls, np.int64).reshape(len(self._calls), _WIDTH)
        self.address, self.length = self._table.ctypes.data, len(self._calls)
        return self


def _in_order(kernel: Kernel, named: dict[str, Argument]) -> list[Argument]:
    """Those after the four that every kernel takes."""
    declared = dict(list(kernel.__annotations__.items())[4:-1])
    if declared.keys() != named.keys():
        raise TypeError(f"{kernel.__name__} is given other arguments than it takes: {declared.keys() ^ named.keys()}")
    return [kind(named[name]) if kind in (int, float) else named[name] for name, kind in declared.items()]


class Pool:
    """The thread that calls `run` is one of the `threads`."""

    def __init__(self, threads: int) -> None:
        self.threads, self.many = threads, threads >= _MANY_THREADS
        self._memory = lazy_bytes((threads + 1) * _SCRATCH_BYTES, huge_pages=False)
        self._shared = self._memory.data_ptr()
        self._lead = compiled(_lead, *[types.int64] * 4).ctypes
        self._follow = compiled(_follow, *[types.int64] * 3).ctypes
        self._followers = [
            threading.Thread(target=self._serve, args=(index,), name=f"halimede-cpu-{index}", daemon=True)
            for index in range(1, threads)
        ]
        for thread in self._followers:
            thread.start()

    def run(self, program: Program) -> None:
        self._lead(self._shared, self.threads, program.address, program.length)

    def close(self) -> None:
        self._lead(self._shared, self.threads, 0, -1)
        for thread in self._followers:
            thread.join()

    def _serve(self, index: int) -> None:
        self._follow(self._shared, self.threads, index)


def single_task(kernel: Kernel, count: int = 1, /, **named: Argument) -> Callable[[], None]:
    """A call on so many rows, to be run on the caller's thread."""
    program = Program()
    program.add(kernel, Grid(torch.tensor([count], dtype=torch.int32)), **named)
    return partial(Pool(1).run, program.seal())


@primitive(types.none, Pointer, types.int64, types.int64, types.int64, types.int64)
def _invoke(b: ir.IRBuilder, row: ir.Value, *first: ir.Value) -> None:
    """Every kernel is called with all the argument slots. On x86-64 and AArch64 that is sound: integers and floats
    travel apart, each in order, and a callee ignores what it did not declare."""
    kinds = [I64] * _INTEGERS + [ir.DoubleType()] * _FLOATS
    values = [*first, *(read(b, b.gep(row, [I64(_HEADER + index)]), kind) for index, kind in enumerate(kinds))]
    function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    b.call(b.inttoptr(b.load(row), function.as_pointer()), values)


@native
def _work(address: int, threads: int, me: int) -> None:
    shared, done = as_longs(address), 0
    for step in range(threads):
        queue = shared + (_QUEUES + (me + step) % threads * _LINE)
        while True:
            word = atomic_get(queue)
            task = word & 0xFFFFFFFF
            if task >= word >> 32:
                break
            if atomic_swap(queue, word, word + 1):  # the call cannot end, or change, while this task is open
                row, rows, blocks = as_longs(shared[_CALL]), shared[_ROWS], shared[_BLOCKS]
                block, part = divmod(task, row[_PARTS])
                scratch = address + (me + 1) * _SCRATCH_BYTES
                _invoke(row, rows * block // blocks, rows * (block + 1) // blocks, part, scratch)
                done += 1
    if done:
        announce(shared + _LEFT, -done)


def _lead(address: int, threads: int, program: int, length: int) -> None:
    shared: Ptr = as_longs(address)
    if length < 0:
        shared[_CLOSED] = 1
        announce(shared + _STARTED, 1)
    for index in range(length):
        at = program + index * _WIDTH * 8
        row = as_longs(at)
        rows = as_ints(row[_COUNT])[0]
        blocks = (rows + row[_BLOCK] - 1) // row[_BLOCK]
        tasks = blocks * row[_PARTS]
        if tasks == 1:
            _invoke(row, 0, rows, 0, address + _SCRATCH_BYTES)
        elif tasks:
            shared[_CALL], shared[_ROWS], shared[_BLOCKS], shared[_LEFT] = at, rows, blocks, tasks
            for thread in range(threads):
                word = tasks * thread // threads | tasks * (thread + 1) // threads << 32
                atomic_set(shared + (_QUEUES + thread * _LINE), word)
            announce(shared + _STARTED, 1)
            _work(address, threads, 0)
            while tasks:
                wait_while(shared + _LEFT, tasks)
                tasks = atomic_get(shared + _LEFT)


def _follow(address: int, threads: int, me: int) -> None:
    shared = as_longs(address)
    while True:
        started = atomic_get(shared + _STARTED)
        if atomic_get(shared + _CLOSED):
            return
        _work(address, threads, me)
        wait_while(shared + _STARTED, started)
