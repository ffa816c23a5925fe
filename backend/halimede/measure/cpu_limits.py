"""Measures what the machine can do at best: read memory, and multiply-add float32."""

import time

import torch

from halimede.kernels.cpu.runtime.compiler import Argument
from halimede.kernels.cpu.runtime.pool import Grid, Kernel, Pool, Program
from halimede.kernels.cpu.runtime.simd import LANES, Ptr, fma, load, prefetch, splat, store
from halimede.kernels.memory import lazy_bytes

_BYTES_PER_THREAD = 256 << 20  # far more than its share of any cache
_TURNS = 4_000_000


def measure_limits(threads: int) -> tuple[float, float]:
    """Bytes per second and FLOP per second, each the best of several runs."""
    size = min(threads * _BYTES_PER_THREAD, 4 << 30)
    memory, pool = lazy_bytes(size).fill_(1).view(torch.float32), Pool(threads)
    try:
        reading = _best_time(pool, _read, memory=memory, quarter=len(memory) // threads // (4 * LANES) * LANES)
        computing = _best_time(pool, _compute, memory=memory)
    finally:
        pool.close()
    return size / reading, threads * _TURNS * 6 * LANES * 2 / computing


def _best_time(pool: Pool, kernel: Kernel, **arguments: Argument) -> float:
    program, times = Program(), []
    program.add(kernel, Grid(torch.tensor([pool.threads], dtype=torch.int32), block=1), **arguments)
    program.seal()
    for _ in range(15):
        start = time.perf_counter()
        pool.run(program)
        times.append(time.perf_counter() - start)
    return min(times)


def _read(task: int, _: int, __: int, out: Ptr, memory: Ptr, quarter: int) -> None:
    """Four streams at once keep more reads in flight than one does."""
    start, seen = memory + 4 * task * quarter, splat(0)
    for at in range(0, quarter, LANES):
        for stream in range(4):
            prefetch(start + (stream * quarter + at + 32 * LANES))
        pair = load(start + at) + load(start + (quarter + at))
        seen = seen + (pair + (load(start + (2 * quarter + at)) + load(start + (3 * quarter + at))))
    store(out, seen)


def _compute(task: int, _: int, __: int, out: Ptr, memory: Ptr) -> None:
    """Six independent chains of 16 lanes cover the latency of two AVX2 units."""
    x = splat(memory[0] + 0.5)
    a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
    for _ in range(_TURNS):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
    store(out, a + b + c + d + e + f)
