"""Attention on the paged cache, read in place.

The cache is cut into pages of 16 tokens of one KV head. A page holds K as one panel (a column per token), V as a panel
for every 16 dimensions (a row per token), and for int8 a float32 scale for each token's K and V.

Positions are cut into segments of 256, counted from the sequence's start. Each gets its own softmax, and they are
merged in order. That fixes the arithmetic, whether one task takes all of a row's segments or several share them.
"""

import math

import numpy as np

from halimede.kernels.cpu.attention.products import product
from halimede.kernels.cpu.rowwise import copy, normalize
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    absolute,
    as_floats,
    as_kind_of,
    as_longs,
    exp,
    fma,
    is_int8,
    keep,
    lane,
    largest,
    load,
    load_first,
    maximum,
    prefetch,
    splat,
    store,
    store_first,
    total,
)

PAGE = LANES
SEGMENT = 256
SPLIT_TOKENS = 32  # a step with more tokens than this has enough tasks without splitting contexts
PAGES = SEGMENT // PAGE


@native
def whole_lanes(dim: int) -> int:
    return (dim + LANES - 1) // LANES * LANES


def store_kv(
    start: int, stop: int, kv_head: int, _: Ptr, qkv: Ptr, group: int, kv_heads: int, dim: int,
    cache: Ptr, block_stride: int, page_size: int, block_size: int, slots: Ptr,
    angles: Ptr, rotated: int, gains: Ptr, positions: Ptr, gained: int, q_weight: Ptr, k_weight: Ptr, normed: int,
    eps: float,
) -> None:  # fmt: skip
    """Normalises and rotates one KV head's queries and key in place, and writes its key and value to the cache."""
    for row in range(start, stop):
        heads = qkv + row * (group + 2) * kv_heads * dim
        key = heads + (group * kv_heads + kv_head) * dim
        value = key + kv_heads * dim
        for index in range(group + 1):
            head, weight = (heads + (kv_head * group + index) * dim, q_weight) if index < group else (key, k_weight)
            if normed:
                normalize(head, head, dim, weight, weight, normed - 1, eps)
            rotate(head, angles + row * rotated, rotated // 2)
            if gained and index < group:
                for at in range(0, dim, LANES):
                    store_first(head + at, dim - at, load_first(head + at, dim - at) * gains[positions[row]])

        block, offset = divmod(slots[row], block_size)
        page = cache + (block * block_stride + (kv_head * block_size + offset) // PAGE * page_size)
        token, key_scale, value_scale = offset % PAGE, np.float32(1), np.float32(1)
        if is_int8(cache):
            key_scale, value_scale = peak(key, dim) / np.float32(127), peak(value, dim) / np.float32(127)
            scales = as_floats(page + (dim + whole_lanes(dim)) * PAGE)
            scales[token], scales[PAGE + token] = key_scale, value_scale
        for index in range(dim):
            page[index * PAGE + token] = key[index] / key_scale if is_int8(cache) else key[index]
        for index in range(0, dim, LANES):
            store(page + ((dim + index) * PAGE + token * LANES), load_first(value + index, dim - index) / value_scale)


@native
def peak(x: Ptr, count: int) -> np.float32:
    """The largest magnitude, kept above zero; NaN if any value is not finite."""
    most, broken = splat(1e-30), splat(0)
    for index in range(0, count, LANES):
        values = load_first(x + index, count - index)
        most, broken = maximum(most, absolute(values)), fma(values, 0, broken)
    return largest(most) + total(broken)


@native
def rotate(head: Ptr, angles: Ptr, half: int) -> None:
    for index in range(0, half, LANES):
        left, low_at, high_at = half - index, head + index, head + (half + index)
        cos, sin = load_first(angles + index, left), load_first(angles + (half + index), left)
        low, high = load_first(low_at, left), load_first(high_at, left)
        store_first(low_at, left, low * cos - high * sin)
        store_first(high_at, left, high * cos + low * sin)


def plan(
    _: int, sequences: int, __: int, ___: Ptr, counts: Ptr, jobs: Ptr, starts: Ptr, positions: Ptr, ahead: Ptr,
    job_tokens: int, split_below: int, window: int,
) -> None:  # fmt: skip
    """Cuts a step into jobs: (sequence, first row, end row, its one segment or -1 for all).

    counts: the jobs, and the rows whose segments are left for `finish` to merge.
    """
    split, count = sequences < split_below and starts[sequences] <= SPLIT_TOKENS, 0
    for sequence in range(sequences):
        for start in range(starts[sequence], starts[sequence + 1], job_tokens):
            stop = min(start + job_tokens, starts[sequence + 1])
            last = positions[stop - 1] + ahead[stop - 1]
            first, end = segments(positions[start], last, window) if split else (-1, 0)
            for segment in range(first, end):
                job = jobs + 4 * count
                job[0], job[1], job[2], job[3] = sequence, start, stop, segment
                count += 1
    counts[0], counts[1] = count, starts[sequences] if split else 0


@native
def segments(first_position: int, last_position: int, window: int) -> tuple[int, int]:
    return max(first_position + 1 - window, 0) // SEGMENT, last_position // SEGMENT + 1


def attend(
    index: int, _: int, kv_head: int, scratch: Ptr, out: Ptr, qkv: Ptr, group: int, kv_heads: int, dim: int,
    cache: Ptr, block_stride: int, page_size: int, block_size: int, tables: Ptr, table_stride: int,
    jobs: Ptr, positions: Ptr, ahead: Ptr, window: int, partials: Ptr, sinks: Ptr, sunk: int,
    rounded: Ptr, chunked: int, biases: Ptr, reach: int, scale: float,
) -> None:  # fmt: skip
    """One job, for all the query heads of one KV head. A state is a row's weighted values, maximum and sum.

    Operands are rounded to the kind of `rounded`.
    """
    job = jobs + 4 * index
    blocks, start, tokens, only = tables + job[0] * table_stride, job[1], job[2] - job[1], job[3]
    rows, padded, position = tokens * group, whole_lanes(dim), positions[start]
    end = position + tokens + ahead[start + tokens - 1]
    size, panels = padded + LANES, padded // LANES
    queries = scratch
    scores = queries + rows * padded
    fresh = scores + rows * SEGMENT
    merged = fresh + rows * size
    keys = as_longs(merged + rows * size)
    values = keys + 2 * PAGES
    value_panels = values + PAGES
    next_keys = value_panels + PAGES * panels
    room = as_kind_of(next_keys + PAGES * panels, rounded)

    for row in range(rows):
        head = qkv + ((start + row // group) * (group + 2) * kv_heads + kv_head * group + row % group) * dim
        for at in range(0, dim, LANES):
            store(queries + (row * padded + at), load_first(head + at, dim - at) * scale)
        begin(merged + row * size, padded, sinks + (kv_head * group + row % group), sunk)

    first, last = segments(position, end - 1, window) if only < 0 else (only, only + 1)
    for segment in range(first, last):
        base = max(segment * SEGMENT, (position + 1 - window) // PAGE * PAGE)  # pages behind the window are gone
        length = min(end, (segment + 1) * SEGMENT) - base
        pages = (length + PAGE - 1) // PAGE
        for page in range(min(2 * pages, (end - base + PAGE - 1) // PAGE)):
            block, offset = divmod(base + page * PAGE, block_size)
            keys[page] = blocks[block] * block_stride + (kv_head * block_size + offset) // PAGE * page_size
        for page in range(pages):
            values[page] = keys[page] + dim * PAGE
            coming = keys[page + pages] if base + (page + pages) * PAGE < end else values[page]
            for panel in range(panels):
                value_panels[page * panels + panel] = values[page] + panel * PAGE * LANES
                next_keys[page * panels + panel] = coming + panel * PAGE * LANES
            if segment == first:
                for at in range(0, dim * PAGE, 2 * PAGE):
                    prefetch(cache + (keys[page] + at))

        product(room, scores, SEGMENT, queries, padded, rows, cache, keys, values, pages, dim, dim, 0)
        for row in range(rows):
            seen, summary = position + row // group + 1 - base, fresh + (row * size + padded)
            scales, stop = cache + (dim + padded) * PAGE, seen + ahead[start + row // group]
            visible = (position + row // group) % window + 1 if chunked else window
            own = biases + ((2 * (kv_head * group + row % group) + 1) * reach + 1 - seen)
            soften(scores + row * SEGMENT, pages, seen - visible, stop, summary, scales, keys, own, reach)
        product(room, fresh, size, scores, SEGMENT, rows, cache, value_panels, next_keys, panels, length, PAGE, base)
        for row in range(rows):
            merge(merged + row * size, fresh + row * size, padded)

    for row in range(rows):
        head_index = ((start + row // group) * kv_heads + kv_head) * group + row % group
        if only < 0:
            conclude(out + head_index * dim, merged + row * size, dim, merged[row * size + padded + 1])
        else:
            copy(partials + (only * SPLIT_TOKENS * kv_heads * group + head_index) * size, fresh + row * size, size)


def finish(
    start: int, stop: int, part: int, merged: Ptr, out: Ptr, heads: int, parts: int, dim: int, skipped: int,
    positions: Ptr, ahead: Ptr, window: int, partials: Ptr, sinks: Ptr, sunk: int,
) -> None:  # fmt: skip
    """Merges the segments that separate jobs computed. A state may have `skipped` values before the `dim` wanted."""
    padded = whole_lanes(skipped + dim)
    for head in range(start * heads + part, stop * heads, parts):
        begin(merged, padded, sinks + head % heads, sunk)
        position = positions[head // heads]
        first, last = segments(position, position + ahead[head // heads], window)
        for segment in range(first, last):
            merge(merged, partials + (segment * SPLIT_TOKENS * heads + head) * (padded + LANES), padded)
        conclude(out + head * dim, merged + skipped, dim, merged[padded + 1])


@native
def begin(state: Ptr, padded: int, sink: Ptr, sunk: int) -> None:
    """A sink is a position whose value is zero."""
    state[padded + 1] = sunk
    if sunk:
        state[padded] = sink[0]
        for at in range(0, padded, LANES):
            store(state + at, 0)


@native
def soften(
    scores: Ptr, pages: int, start: int, stop: int, summary: Ptr, scales: Ptr, places: Ptr, biases: Ptr, biased: int
) -> None:
    """Scores from `start` to `stop` become weights, and the rest zeros. summary: their maximum, the weights' sum."""
    most, weights = splat(-1e38), splat(0)
    for page in range(pages):
        at = page * PAGE
        values = load(scores + at)
        if is_int8(scales):
            values = values * load(as_floats(scales + places[page]))
        if biased:
            values = values + load(biases + at)
        if at < start or at + PAGE > stop:
            values = keep(values, start - at, stop - at, -math.inf)
        store(scores + at, values)
        most = maximum(values, most)
    top = largest(most)
    for page in range(pages):
        at = page * PAGE
        values = exp(load(scores + at) - top)
        weights = weights + values
        if is_int8(scales):
            values = keep(values * load(as_floats(scales + places[page]) + PAGE), 0, stop - at, 0)
        store(scores + at, values)
    summary[0], summary[1] = top, total(weights)


@native
def merge(state: Ptr, other: Ptr, padded: int) -> None:
    """A state whose sum is 0 has seen no position."""
    if other[padded + 1] == 0:
        return
    if state[padded + 1] == 0:
        for at in range(0, padded + LANES, LANES):
            store(state + at, load(other + at))
        return
    top = max(state[padded], other[padded])
    factors = exp(keep(splat(state[padded]), 0, 1, other[padded]) - top)
    old, new = lane(factors, 0), lane(factors, 1)
    for at in range(0, padded, LANES):
        store(state + at, fma(load(other + at), new, load(state + at) * old))
    state[padded], state[padded + 1] = top, state[padded + 1] * old + other[padded + 1] * new


@native
def conclude(out: Ptr, values: Ptr, dim: int, weights: np.float32) -> None:
    for at in range(0, dim, LANES):
        store_first(out + at, dim - at, load_first(values + at, dim - at) / weights)
