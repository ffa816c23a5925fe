"""Kernels that treat each row alone: sums, norms and gathers."""

import math

from halimede.kernels.cpu.compiler import native
from halimede.kernels.cpu.simd import LANES, Ptr, fma, keep, load_first, splat, store_first, total


def add(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, y: Ptr, width: int) -> None:
    _add(out + start * width, x + start * width, y + start * width, (stop - start) * width)


def add_norm(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, residual: Ptr, adding: int, width: int,
    weight: Ptr, bias: Ptr, centred: int, eps: float,
) -> None:  # fmt: skip
    for at in range(start * width, stop * width, width):
        if adding:
            _add(residual + at, x + at, residual + at, width)
        normalize(out + at, residual + at, width, weight, bias, centred, eps)


@native
def _add(out: Ptr, x: Ptr, y: Ptr, count: int) -> None:
    for index in range(0, count, LANES):
        left = count - index
        store_first(out + index, left, load_first(x + index, left) + load_first(y + index, left))


@native
def normalize(out: Ptr, x: Ptr, width: int, weight: Ptr, bias: Ptr, centred: int, eps: float) -> None:
    """RMSNorm, or LayerNorm if centred."""
    mean, squares = splat(0), splat(0)
    if centred:
        for index in range(0, width, LANES):
            mean = mean + load_first(x + index, width - index)
        mean = splat(total(mean) / width)
    for index in range(0, width, LANES):
        values = keep(load_first(x + index, width - index) - mean, 0, width - index, 0)
        squares = fma(values, values, squares)
    factor = 1 / math.sqrt(total(squares) / width + eps)
    for index in range(0, width, LANES):
        left = width - index
        values = (load_first(x + index, left) - mean) * factor * load_first(weight + index, left)
        store_first(out + index, left, values + load_first(bias + index, left) if centred else values)


def gather(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, rows: Ptr, width: int) -> None:
    for row in range(start, stop):
        for index in range(0, width, LANES):
            left = width - index
            store_first(out + (row * width + index), left, load_first(x + (rows[row] * width + index), left))


def rotary(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, table: Ptr, width: int, axes: Ptr, positions: Ptr, stride: int
) -> None:
    for row in range(start, stop):
        for index in range(width):
            out[row * width + index] = table[positions[axes[index] * stride + row] * width + index]
