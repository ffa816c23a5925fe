"""Kernels on packed float weights: dense layers with their bias and activation, and embedding."""

import numpy as np

from halimede.kernels.cpu.compact import FLOOR, UNIT, UNIT_WORDS, widen_unit
from halimede.kernels.cpu.compiler import native
from halimede.kernels.cpu.rowwise import gated_by
from halimede.kernels.cpu.simd import (
    LANES,
    Ptr,
    Vec,
    absolute,
    address,
    as_floats,
    as_longs,
    exp,
    fma,
    if_less,
    is_int32,
    lane,
    load,
    load_first,
    maximum,
    prefetch,
    splat,
    store_first,
)
from halimede.kernels.cpu.tiles import COMPACT_ROWS, extend, matmul

_PIECE = 768  # inputs of a strip that are decoded at a time: 96 KB
LISTED = -1
ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "relu": 3, "swiglu_oai": 4, "gelu": 5}


def linear(
    start: int, stop: int, strip: int, scratch: Ptr, x: Ptr, depth: int,
    panels: Ptr, panel_size: int, scales: Ptr, firsts: Ptr, strays: Ptr,
    out: Ptr, stride: int, outputs: int, bias: Ptr, activation: int, gated: int, jobs: Ptr, expert_strips: int,
    terms: Ptr, terms_stride: int, adapters: Ptr, scale: float, limit: float,
) -> None:  # fmt: skip
    """One strip of a dense layer."""
    start, stop, strip, stored = locate(start, stop, strip, jobs, expert_strips)
    places, sums = as_longs(scratch), scratch + LANES
    for index in range(4):
        places[index] = (2 * stored + index) * panel_size
    for index in range(2):
        prefetch(bias + (2 * stored + index) * LANES)
        prefetch(scales + (2 * stored + index) * LANES)
    if is_int32(panels):
        prefetch(strays + 2 * firsts[stored])
    if is_int32(panels) and stop - start > 4 * COMPACT_ROWS:
        _widened_matmul(sums, x + start * depth, stop - start, depth, panels + places[0], panel_size, places)
    else:
        matmul(sums, 2 * LANES, x + start * depth, depth, stop - start, panels, places, places + 2, 2, depth, depth)

    first_scale = second_scale = splat(1)
    if is_int32(panels):
        first_scale, second_scale = load(scales + 2 * stored * LANES), load(scales + (2 * stored + 1) * LANES)
        for stray in range(firsts[stored], firsts[stored + 1]):
            index, column = divmod(strays[2 * stray], 2 * LANES)
            rest = as_floats(strays)[2 * stray + 1] - np.float32(FLOOR)
            for row in range(stop - start):
                sums[row * 2 * LANES + column] += x[(start + row) * depth + index] * rest

    finish(
        out, stride, outputs, sums, start, stop, strip, bias + 2 * stored * LANES, activation, gated, scale, limit,
        first_scale, second_scale, terms, terms_stride, adapters,
    )  # fmt: skip


@native
def locate(start: int, stop: int, strip: int, jobs: Ptr, expert_strips: int) -> tuple[int, int, int, int]:
    """A task's rows, its strip of the output, and its strip of the weights.

    Unless `expert_strips` is 0, `start` names a job: an expert, or with LISTED a strip, and its first and last rows.
    """
    if not expert_strips:
        return start, stop, strip, strip
    which, start, stop = jobs[3 * start], jobs[3 * start + 1], jobs[3 * start + 2]
    if expert_strips == LISTED:
        return start, stop, which, which
    return start, stop, strip, strip + which * expert_strips


@native
def finish(
    out: Ptr, stride: int, outputs: int, sums: Ptr, start: int, stop: int, strip: int, bias: Ptr, activation: int,
    gated: int, scale: float, limit: float, first_scale: Vec, second_scale: Vec, terms: Ptr, terms_stride: int,
    adapters: Ptr,
) -> None:  # fmt: skip
    """Writes a strip's sums out, scaled, with their bias and activation.

    Unless `terms_stride` is 0, a row that has an adapter first gains that one's terms.
    """
    column = strip * (LANES if gated else 2 * LANES)
    first_bias, second_bias = load(bias), load(bias + LANES)
    for row in range(start, stop):
        at, to = sums + (row - start) * 2 * LANES, out + (row * stride + column)
        first, second = fma(load(at), first_scale, first_bias), fma(load(at + LANES), second_scale, second_bias)
        if terms_stride and adapters[row] >= 0:
            own, gap = terms + (row * terms_stride + column), outputs if gated else LANES
            first = first + load_first(own, outputs - column)
            second = second + load_first(own + gap, outputs - column - (0 if gated else LANES))
        if activation == 4:
            first = if_less(limit, first, limit, first)
            second = maximum(if_less(limit, second, limit, second), -limit) + 1
        first = _activate(first, activation)
        if gated:
            store_first(to, outputs - column, first * second * scale)
        else:
            store_first(to, outputs - column, first * scale)
            store_first(to + LANES, outputs - column - LANES, _activate(second, activation) * scale)


@native
def _widened_matmul(sums: Ptr, x: Ptr, rows: int, depth: int, strip: Ptr, panel_size: int, places: Ptr) -> None:
    """For many rows, compact weights are decoded once: a piece at a time, into the level 2 cache."""
    wide = sums + rows * 2 * LANES
    for first in range(0, depth, _PIECE):
        length = min(depth - first, _PIECE)
        for panel in range(2):
            source = strip + (panel * panel_size + first // UNIT * UNIT_WORDS)
            places[panel] = panel * _PIECE * LANES
            places[panel + 2] = (address(source + 2 * panel_size) - address(wide)) // 4  # the next strip
            for unit in range(length // UNIT):
                widen_unit(wide + (places[panel] + unit * UNIT * LANES), source + unit * UNIT_WORDS)
        left, ahead = x + first, places + 2
        extend(sums, 2 * LANES, left, depth, rows, wide, places, ahead, 2, length, length, first > 0, 12 / 32)


@native
def _activate(x: Vec, activation: int) -> Vec:
    if activation == 0:
        return x
    if activation == 3:
        return maximum(x, 0)
    if activation == 5:  # max(x, 0) less |x| times the normal tail, which is Abramowitz and Stegun's 26.2.17
        size = absolute(x)
        t = splat(1) / fma(size, 0.2316419, 1)
        series = fma(fma(fma(fma(t, 0.5307027145, -0.7265760135), t, 0.7107068705), t, -0.142248368), t, 0.127414796)
        return maximum(x, 0) - size * t * series * exp(x * x * -0.5)
    # GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
    if activation == 2:
        return gated_by(x, x * fma(x * x, 0.0713548162726, 1.5957691216057))
    return gated_by(x, x if activation == 1 else x * 1.702)


def embed(
    start: int, stop: int, _: int, scratch: Ptr, out: Ptr, width: int, ids: Ptr, first: int, count: int,
    panels: Ptr, panel_size: int, scales: Ptr, firsts: Ptr, strays: Ptr, scale: float,
) -> None:  # fmt: skip
    """Reads rows back out of the packed form, so that a tied table is held once."""
    for row in range(start, stop):
        index = ids[row] - first
        panel, column = panels + index // LANES * panel_size, index % LANES
        for depth in range(width):
            if not 0 <= index < count:
                value = np.float32(0)
            elif is_int32(panels):
                if depth % UNIT == 0:
                    widen_unit(scratch, panel + depth // UNIT * UNIT_WORDS)
                value = scratch[depth % UNIT * LANES + column] * scales[index]
            else:
                value = lane(load(panel + depth * LANES), column)
            out[row * width + depth] = value * np.float32(scale)
        if is_int32(panels) and 0 <= index < count:
            strip, own = divmod(index, 2 * LANES)
            for stray in range(firsts[strip], firsts[strip + 1]):
                depth, column = divmod(strays[2 * stray], 2 * LANES)
                if column == own:
                    out[row * width + depth] = as_floats(strays)[2 * stray + 1] * scales[index] * np.float32(scale)
