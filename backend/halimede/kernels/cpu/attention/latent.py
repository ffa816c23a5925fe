"""Attention on a latent cache, in which a token's one key is its value too. Its jobs and sums are paged.py's.

A page holds 16 tokens as a panel for every 16 dimensions (a row per token), which suits the values. So the scores are
computed the other way round, with the tokens on the left and the queries in panels.
"""

import numpy as np

from halimede.kernels.cpu.attention.paged import (
    PAGE,
    PAGES,
    SEGMENT,
    SPLIT_TOKENS,
    begin,
    conclude,
    merge,
    peak,
    rotate,
    soften,
    whole_lanes,
)
from halimede.kernels.cpu.attention.products import product
from halimede.kernels.cpu.rowwise import copy
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    as_floats,
    as_kind_of,
    as_longs,
    is_int8,
    load,
    load_first,
    store,
)

_RUN = 3 * PAGE  # tokens that are widened at a time


def store_latent(
    start: int, stop: int, _: int, __: Ptr, qk: Ptr, heads: int, dim: int,
    cache: Ptr, block_stride: int, page_size: int, block_size: int, slots: Ptr, angles: Ptr, rotated: int,
    positions: Ptr, stride: int, lane: int,
) -> None:  # fmt: skip
    """Rotates the queries and the key in place, and writes the key to the cache."""
    for row in range(start, stop):
        for head in range(row * (heads + 1), (row + 1) * (heads + 1)):
            rotate(qk + head * dim, angles + row * rotated, rotated // 2)
        if (positions[row] + 1) % stride:
            continue
        key, scale = qk + (row * (heads + 1) + heads) * dim, np.float32(1)
        block, offset = divmod(slots[row] - lane, block_size)
        page, token = cache + (block * block_stride + offset // PAGE * page_size), offset % PAGE
        if is_int8(cache):
            scale, scales = peak(key, dim) / np.float32(127), as_floats(page + whole_lanes(dim) * PAGE)
            scales[token] = scales[PAGE + token] = scale
        for index in range(0, dim, LANES):
            store(page + (index * PAGE + token * LANES), load_first(key + index, dim - index) / scale)


def attend(
    index: int, _: int, part: int, scratch: Ptr, out: Ptr, qk: Ptr, all_heads: int, heads: int, dim: int, latent: int,
    cache: Ptr, block_stride: int, page_size: int, block_size: int, tables: Ptr, table_stride: int,
    jobs: Ptr, positions: Ptr, partials: Ptr, rounded: Ptr, selected: Ptr, top_k: int, distant: Ptr, sinks: Ptr,
    sunk: int, scale: float,
) -> None:  # fmt: skip
    """One job, for so many `heads`. Its values start at the panel that holds the latent's first dimension.

    With `top_k`, a job is one token. Its context is the slots that were `selected`, and its position the last of those.
    A negative entry is the complement of a slot in `distant`.
    """
    job = jobs + 4 * index
    blocks, start, tokens, only = tables + job[0] * table_stride, job[1], job[2] - job[1], job[3]
    rows, position, depth = tokens * heads, positions[start], whole_lanes(dim)
    before, skipped = divmod(dim - latent, LANES)
    padded, columns, end = depth - before * LANES, whole_lanes(rows), position + tokens
    size, panels = padded + LANES, padded // LANES
    queries = scratch
    widened = queries + columns * dim
    turned = widened + _RUN * depth
    scores = turned + _RUN * columns
    fresh = scores + rows * SEGMENT
    merged = fresh + rows * size
    keys = as_longs(merged + rows * size)
    values = keys + PAGES
    query_panels = values + PAGES * panels
    gathered = as_kind_of(query_panels + whole_lanes(columns // LANES), cache)
    room, first_head = as_kind_of(gathered + PAGES * page_size, rounded), part * heads
    pool = gathered if top_k else cache

    for row in range(columns):
        panel = row // LANES * dim * LANES
        head = qk + ((start + row // heads) * (all_heads + 1) + first_head + row % heads) * dim
        query_panels[row // LANES] = panel
        for at in range(dim):
            queries[panel + at * LANES + row % LANES] = head[at] * np.float32(scale) if row < rows else 0
    for row in range(rows):
        begin(merged + row * size, padded, sinks + (first_head + row % heads), sunk)

    for segment in range(max(only, 0), only + 1 if only >= 0 else (end - 1) // SEGMENT + 1):
        base = segment * SEGMENT
        length = min(end - base, SEGMENT)
        pages = (length + PAGE - 1) // PAGE
        for page in range(pages):
            block, offset = divmod(base + page * PAGE, block_size)
            keys[page] = page * page_size if top_k else blocks[block] * block_stride + offset // PAGE * page_size
            for panel in range(panels):
                values[page * panels + panel] = keys[page] + (before + panel) * PAGE * LANES
        for token in range(length if top_k else 0):
            slot = selected[start * top_k + base + token]
            block, offset = divmod(max(slot, ~slot), block_size)
            source = (distant if slot < 0 else cache) + (block * block_stride + offset // PAGE * page_size)
            _copy_key(gathered + token // PAGE * page_size, token % PAGE, source, offset % PAGE, depth)
        for first in range(0, length, _RUN):
            count = min(length - first, _RUN)
            for token in range(count):
                key = pool + (keys[(first + token) // PAGE] + token % PAGE * LANES)
                for at in range(0, depth, LANES):
                    store(widened + (token * depth + at), load(key + at * PAGE))
            product(
                room, turned, columns, widened, depth, count, queries, query_panels, query_panels, columns // LANES,
                dim, dim, 0,
            )  # fmt: skip
            for row in range(rows):
                for token in range(count):
                    scores[row * SEGMENT + first + token] = turned[token * columns + row]
        for row in range(rows):
            seen, summary = position + row // heads + 1 - base, fresh + (row * size + padded)
            soften(scores + row * SEGMENT, pages, 0, seen, summary, pool + depth * PAGE, keys, scores, 0)
        product(room, fresh, size, scores, SEGMENT, rows, pool, values, values, panels, length, PAGE, base)
        for row in range(rows):
            merge(merged + row * size, fresh + row * size, padded)

    for row in range(rows):
        state, own = merged + row * size, (start + row // heads) * all_heads + first_head + row % heads
        if only < 0:
            conclude(out + own * latent, state + skipped, latent, state[padded + 1])
        else:
            copy(partials + (only * SPLIT_TOKENS * all_heads + own) * size, fresh + row * size, size)


@native
def _copy_key(page: Ptr, token: int, source: Ptr, own: int, depth: int) -> None:
    for at in range(0, depth * PAGE, PAGE * LANES):
        store(page + (at + token * LANES), load(source + (at + own * LANES)))
    if is_int8(page):
        scales = as_floats(page + depth * PAGE)
        scales[token] = scales[PAGE + token] = as_floats(source + depth * PAGE)[own]
