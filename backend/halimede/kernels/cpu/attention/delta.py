"""The gated delta rule, with its convolution and its gated norm. A task is one key head of one sequence.

Tokens go through the state one by one, in prompts too, so the sums are the same however a sequence is cut. A panel of
the state is 16 columns that depend on no others, and it stays in the level 1 cache while a run of tokens passes.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from halimede.kernels.cpu.attention.paged import whole_lanes
from halimede.kernels.cpu.rowwise import copy, gated_by, normalize
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.pool import NO_FLOATS, Grid
from halimede.kernels.cpu.runtime.recording import Buffer
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    as_ints,
    as_longs,
    fma,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
    total,
)
from halimede.kernels.layers import DeltaRule

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_RUN = 16  # tokens


def record(ops: "CpuOps", x: Buffer, layer: DeltaRule) -> Buffer:
    batch, shape, group, cache = ops.batch, layer.shape, ops.batch.groups[-1], ops.cache.view(torch.float32)
    out, norm = ops.new(x, shape.value_heads * shape.value_dim), layer.norm
    conv_bias = torch.zeros(shape.key_heads, shape.channels) if layer.conv_bias is None else layer.conv_bias
    ops.launch(
        delta_rule, Grid(ops.sequences, 1, shape.key_heads), out=out.tensor, x=x.tensor,
        key_heads=shape.key_heads, group=shape.group, dk=shape.key_dim, dv=shape.value_dim, taps=shape.taps,
        conv=layer.conv, rates=layer.rates, biases=layer.biases, conv_bias=conv_bias, mamba=norm is None,
        weight=norm.weight if norm else NO_FLOATS if layer.skips is None else layer.skips, eps=norm.eps if norm else 0,
        starts=batch.starts, lengths=batch.lengths, drafts=batch.drafts,
        cache=cache, block_stride=cache.stride(0), tables=batch.block_tables[-1], places=layer.places,
        table_rows=group.width, pages=group.pages, span=group.span, replay=group.replay,
    )  # fmt: skip
    return out


def delta_rule(
    sequence: int, _: int, head: int, scratch: Ptr, out: Ptr, x: Ptr, key_heads: int, group: int, dk: int, dv: int,
    taps: int, conv: Ptr, rates: Ptr, biases: Ptr, weight: Ptr, starts: Ptr, lengths: Ptr, drafts: Ptr,
    cache: Ptr, block_stride: int, tables: Ptr, table_rows: int, pages: int, span: int, replay: int, places: Ptr,
    conv_bias: Ptr, mamba: int, eps: float,
) -> None:  # fmt: skip
    """`weight` is the norm's, or for `mamba` the skips."""
    end, channels, per_head = lengths[sequence], 2 * dk + group * dv, (dv + LANES - 1) // LANES
    start, ring, panels = end - (starts[sequence + 1] - starts[sequence]), max(taps - 1 + replay, 1), group * per_head
    kept, size, pieces = start if drafts[sequence] else end, whole_lanes(channels + 2 * group), 1 + ring + panels
    width, first_row = 2 * key_heads * (dk + group * dv + group), starts[sequence] - start
    table, places = tables + sequence * table_rows * pages, places + 2 * head * pieces

    inputs = scratch  # of a run of tokens, and of those before it that the convolution reads
    mixed = inputs + (taps - 1 + _RUN) * size
    results = mixed + _RUN * size
    spare = results + _RUN * panels * LANES  # the state while it is a guess, or the zeros that it starts as
    old = as_longs(spare + panels * dk * LANES)
    new = old + pieces

    seen = 0
    if start:
        _locate(old, places, pieces, table + (start - 1) // span, pages, block_stride)
        seen = min(max(as_ints(cache + old[0])[0], start - replay, 0), start)
    else:
        for at in range(0, panels * dk * LANES, LANES):
            store(spare + at, 0)

    position = seen
    while position < end:
        stop = min(position + _RUN, (position // span + 1) * span, kept if position < kept else end)
        for index in range(taps - 1 + stop - position):
            at, to = position - (taps - 1) + index, inputs + index * size
            if at >= start:
                _gather(to, x + (first_row + at) * width, head, key_heads, group, dk, dv)
            elif at >= 0:
                copy(to, cache + old[1 + at % ring], size)
            else:
                for lane in range(0, size, LANES):
                    store(to + lane, 0)
        for index in range(stop - position):
            row = mixed + index * size
            filters, offsets = conv + head * taps * channels, conv_bias + head * channels
            _convolve(row, inputs + index * size, size, filters, offsets, taps, channels)
            if not mamba:
                _rescale(row, dk, 1 / math.sqrt(dk))
                _rescale(row + dk, dk, 1.0)
            gates = inputs + ((index + taps - 1) * size + channels)
            for own in range(group):
                time = gates[group + own] + biases[head * group + own]
                time = time if time > 20 else math.log1p(math.exp(time))
                row[channels + own] = time if mamba else 1 / (1 + math.exp(-gates[own]))
                row[channels + group + own] = math.exp(-rates[head * group + own] * time)

        for panel in range(panels):
            piece, own, column = places + 2 * (1 + ring + panel), panel // per_head, panel % per_head * LANES
            source = target = spare + panel * dk * LANES
            if 0 < position <= kept:
                source = cache + (table[piece[0] * pages + (position - 1) // span] * block_stride + piece[1])
            if stop <= kept:
                target = cache + (table[piece[0] * pages + position // span] * block_stride + piece[1])
            coming = cache + old[1 + ring + panel + 1] if position == seen > 0 and panel + 1 < panels else target
            for index in range(stop - position):
                row, result = mixed + index * size, results + (index * panels + panel) * LANES
                gates, v = row + (channels + own), row + (2 * dk + own * dv + column)
                _advance(result, target, source, coming, row, dk, v, dv - column, gates, group, mamba)
                if mamba:
                    store(result, fma(load_first(v, dv - column), weight[head * group + own], load(result)))
                source = coming = target

        for at in range(max(position, start), stop):
            for own in range(group):
                result, column = results + ((at - position) * group + own) * per_head * LANES, (head * group + own) * dv
                z = x + ((first_row + at) * width + key_heads * (2 * dk + group * dv) + column)
                to = out + ((first_row + at) * key_heads * group * dv + column)
                if not mamba:
                    normalize(result, result, dv, weight, weight, 0, eps)
                for lane in range(0, dv, LANES):
                    gate = load_first(z + lane, dv - lane)
                    store_first(to + lane, dv - lane, load(result + lane) * gated_by(gate, gate))
        position = stop

    for page in range((end - 1) // span, start // span - 1, -1):  # backwards, since the first may be the one it reads
        stop, resumed = min((page + 1) * span, end), page * span < start
        _locate(new, places, 1 + ring, table + page, pages, block_stride)
        as_ints(cache + new[0])[0] = min(stop, kept)
        for at in range(max(stop - ring, start if resumed else start - (taps - 1), 0), stop):
            if at >= start:
                _gather(cache + new[1 + at % ring], x + (first_row + at) * width, head, key_heads, group, dk, dv)
            else:
                copy(cache + new[1 + at % ring], cache + old[1 + at % ring], size)


@native
def _locate(found: Ptr, places: Ptr, pieces: int, page: Ptr, pages: int, block_stride: int) -> None:
    for piece in range(pieces):
        found[piece] = page[places[2 * piece] * pages] * block_stride + places[2 * piece + 1]


@native
def _gather(to: Ptr, row: Ptr, head: int, key_heads: int, group: int, dk: int, dv: int) -> None:
    """One key head's q, k, v, b and a."""
    copy(to, row + head * dk, dk)
    copy(to + dk, row + (key_heads + head) * dk, dk)
    copy(to + 2 * dk, row + (2 * key_heads * dk + head * group * dv), group * dv)
    gates, to = row + 2 * key_heads * (dk + group * dv), to + (2 * dk + group * dv)
    for own in range(group):
        to[own], to[group + own] = gates[head * group + own], gates[(key_heads + head) * group + own]


@native
def _convolve(out: Ptr, inputs: Ptr, stride: int, conv: Ptr, bias: Ptr, taps: int, channels: int) -> None:
    for at in range(0, channels, LANES):
        sums = load_first(bias + at, channels - at)
        for tap in range(taps):
            sums = fma(
                load(inputs + (tap * stride + at)), load_first(conv + (tap * channels + at), channels - at), sums
            )
        store(out + at, gated_by(sums, sums))


@native
def _rescale(x: Ptr, count: int, length: float) -> None:
    squares = splat(0)
    for at in range(0, count, LANES):
        values = load_first(x + at, count - at)
        squares = fma(values, values, squares)
    factor = np.float32(length / math.sqrt(total(squares) + 1e-6))
    for at in range(0, count, LANES):
        store_first(x + at, count - at, load_first(x + at, count - at) * factor)


@native
def _advance(
    out: Ptr, target: Ptr, source: Ptr, coming: Ptr, q: Ptr, dk: int, v: Ptr, columns: int, gates: Ptr, group: int,
    mamba: int,
) -> None:  # fmt: skip
    """One token through one panel. Two sums take turns, so that neither waits for its own last step."""
    k, decay, even, odd = q + dk, gates[group], splat(0), splat(0)
    for row in range(0, 0 if mamba else dk, 2):
        prefetch(coming + row * LANES)
        even = fma(load(source + row * LANES), k[row], even)
        odd = fma(load(source + (row + 1) * LANES), k[row + 1], odd)
    change, even, odd = (load_first(v, columns) - (even + odd) * decay) * gates[0], splat(0), splat(0)
    for row in range(0, dk, 2):
        prefetch(coming + (row + 1) * LANES)
        first = fma(change, k[row], load(source + row * LANES) * decay)
        second = fma(change, k[row + 1], load(source + (row + 1) * LANES) * decay)
        store(target + row * LANES, first)
        store(target + (row + 1) * LANES, second)
        even, odd = fma(first, q[row], even), fma(second, q[row + 1], odd)
    store(out, even + odd)
