"""Kernels that treat each row alone: sums, norms, gates and gathers."""

import math

from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    Vec,
    exp,
    fma,
    if_less,
    keep,
    load_first,
    splat,
    store_first,
    total,
)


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


def gate(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, width: int, logits: Ptr, gates: int) -> None:
    for row in range(start, stop):
        for index in range(0, width, LANES):
            at, left = row * width + index, width - index
            own = load_first(logits + at, left) if gates == width else splat(logits[row])
            store_first(out + at, left, gated_by(load_first(x + at, left), own))


@native
def gated_by(x: Vec, logits: Vec) -> Vec:
    """x * sigmoid(logits)"""
    power = logits * -1
    return x / (exp(if_less(88, power, 88, power)) + 1)


def scale(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, width: int, factor: float) -> None:
    for at in range(start * width, stop * width, LANES):
        store_first(out + at, stop * width - at, load_first(x + at, stop * width - at) * factor)


def soft_cap(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, width: int, cap: float) -> None:
    """tanh(z) is 2 sigmoid(2 z) - 1."""
    for at in range(start * width, stop * width, LANES):
        logits = load_first(x + at, stop * width - at) * (2 / cap)
        store_first(out + at, stop * width - at, gated_by(splat(2 * cap), logits) - cap)


def row_maxima(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, width: int) -> None:
    for row in range(start, stop):
        out[row] = x[row * width]
        for at in range(row * width, (row + 1) * width):
            out[row] = max(out[row], x[at])


def mean_squares(
    start: int,
    stop: int,
    _: int,
    __: Ptr,
    out: Ptr,
    stride: int,
    first: int,
    x: Ptr,
    groups: int,
    length: int,
    size: int,
) -> None:
    for row in range(start, stop):
        for group in range(stride):
            out[row * stride + group] = 0
        for group in range(groups):
            squares, source = splat(0), x + (row * groups + group) * length
            for at in range(0, length, LANES):
                values = load_first(source + at, length - at)
                squares = fma(values, values, squares)
            out[row * stride + first + group] = total(squares) / size


def divide_by_roots(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, groups: int, length: int, squares: Ptr, stride: int,
    weight: Ptr, eps: float,
) -> None:  # fmt: skip
    for row in range(start, stop):
        for group in range(groups):
            factor, first = 1 / math.sqrt(squares[row * stride + group] + eps), (row * groups + group) * length
            for at in range(0, length, LANES):
                values, own = load_first(x + (first + at), length - at), weight + (group * length + at)
                store_first(out + (first + at), length - at, values * factor * load_first(own, length - at))


def concat(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, first: int, y: Ptr, second: int, heads: int
) -> None:
    for head in range(start * heads, stop * heads):
        copy(out + head * (first + second), x + head * first, first)
        copy(out + (head * (first + second) + first), y + head * second, second)


@native
def copy(out: Ptr, x: Ptr, count: int) -> None:
    for index in range(0, count, LANES):
        store_first(out + index, count - index, load_first(x + index, count - index))


def gather(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, rows: Ptr, width: int) -> None:
    for row in range(start, stop):
        copy(out + row * width, x + rows[row] * width, width)


def rotary(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, table: Ptr, width: int, axes: Ptr, positions: Ptr, stride: int
) -> None:
    for row in range(start, stop):
        for index in range(width):
            out[row * width + index] = table[positions[axes[index] * stride + row] * width + index]


def rotate_pairs(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, heads: int, dim: int, angles: Ptr, half: int, sign: float
) -> None:
    copy(out + start * heads * dim, x + start * heads * dim, (stop - start) * heads * dim)
    for head in range(start * heads, stop * heads):
        own, pairs = angles + head // heads * 2 * half, out + ((head + 1) * dim - 2 * half)
        for index in range(half):
            cos, sin, even, odd = own[index], own[half + index] * sign, pairs[2 * index], pairs[2 * index + 1]
            pairs[2 * index], pairs[2 * index + 1] = even * cos - odd * sin, odd * cos + even * sin
