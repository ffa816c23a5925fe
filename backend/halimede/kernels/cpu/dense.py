"""Kernels on packed weights: dense layers with their bias and activation, and embedding."""

import numpy as np

from halimede.kernels.cpu.compiler import native
from halimede.kernels.cpu.simd import (
    LANES,
    Ptr,
    Vec,
    absolute,
    as_bfloats,
    as_longs,
    exp,
    fma,
    if_less,
    is_int8,
    lane,
    largest,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    total,
)
from halimede.kernels.cpu.tiles import GROUP_BYTES, product
from halimede.kernels.interface import GROUP

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "relu": 3}


def linear(
    start: int, stop: int, strip: int, scratch: Ptr, out: Ptr, outputs: int, x: Ptr, depth: int, row_scales: Ptr,
    panels: Ptr, panel_size: int, bias: Ptr, activation: int, gated: int, jobs: Ptr, expert_size: int, scale: float,
) -> None:  # fmt: skip
    """One strip of a dense layer. With experts, `start` names a job: an expert, and its first and last rows."""
    if expert_size:
        panels, start, stop = panels + jobs[3 * start] * expert_size, jobs[3 * start + 1], jobs[3 * start + 2]
    places, sums = as_longs(scratch), scratch + LANES
    for index in range(4):
        places[index] = (2 * strip + index) * panel_size
    product(sums, 2 * LANES, x + start * depth, depth, stop - start, panels, places, places + 2, 2, depth, depth)

    column = strip * (LANES if gated else 2 * LANES)
    first_bias, second_bias = load(bias + 2 * strip * LANES), load(bias + (2 * strip + 1) * LANES)
    for row in range(start, stop):
        at, to = sums + (row - start) * 2 * LANES, out + (row * outputs + column)
        row_scale = row_scales[row] if is_int8(panels) else np.float32(1)
        first = _activate(fma(load(at), row_scale, first_bias), activation)
        second = fma(load(at + LANES), row_scale, second_bias)
        if gated:
            store_first(to, outputs - column, first * second * scale)
        else:
            store_first(to, outputs - column, first * scale)
            store_first(to + LANES, outputs - column - LANES, _activate(second, activation) * scale)


@native
def _activate(x: Vec, activation: int) -> Vec:
    if activation == 0:
        return x
    if activation == 3:
        return maximum(x, 0)
    # GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
    power = x * -1 if activation == 1 else x * fma(x * x, -0.0713548162726, -1.5957691216057)
    return x / (exp(if_less(88, power, 88, power)) + 1)


@native
def peak(x: Ptr, count: int) -> np.float32:
    """The largest magnitude, kept above zero; NaN if any value is not finite."""
    most, broken = splat(1e-30), splat(0)
    for index in range(0, count, LANES):
        values = load_first(x + index, count - index)
        most, broken = maximum(most, absolute(values)), fma(values, 0, broken)
    return largest(most) + total(broken)


def to_int16(start: int, stop: int, _: int, __: Ptr, out: Ptr, depth: int, scales: Ptr, x: Ptr, width: int) -> None:
    """Activations for int8 weights. 16 bits need only a scale per row, and cost x86 no more than 8 do."""
    for row in range(start, stop):
        most = peak(x + row * width, width)
        scales[row] = most / 32767
        for index in range(0, depth, LANES):
            store(out + (row * depth + index), load_first(x + (row * width + index), width - index) * (32767 / most))


def embed(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, width: int, ids: Ptr, first: int, count: int,
    panels: Ptr, panel_size: int, scale: float,
) -> None:  # fmt: skip
    """Reads rows back out of the packed form, so that a tied table is held once."""
    for row in range(start, stop):
        index = ids[row] - first
        panel, column = panels + index // LANES * panel_size, index % LANES
        for depth in range(width):
            if not 0 <= index < count:
                value = np.float32(0)
            elif is_int8(panels):
                group, pair = panel + depth // GROUP * GROUP_BYTES, depth % GROUP // 2
                value = lane(load(group + (2 * LANES * pair + column // 8 * LANES)), 2 * (column % 8) + depth % 2)
                value *= as_bfloats(group + GROUP * LANES)[column]
            else:
                value = lane(load(panel + depth * LANES), column)
            out[row * width + depth] = value * np.float32(scale)
