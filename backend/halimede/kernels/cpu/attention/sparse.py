"""Chooses the tokens that each one sees, from an indexer's scores. latent.py then attends to those alone."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from halimede.kernels.cpu.attention.paged import PAGE, whole_lanes
from halimede.kernels.cpu.linear.tiles import matmul
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.pool import NO_FLOATS, NO_INTEGERS, Grid
from halimede.kernels.cpu.runtime.recording import Buffer
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    as_floats,
    as_ints,
    as_longs,
    fma,
    is_int8,
    load,
    load_first,
    maximum,
    splat,
    store,
    total,
)
from halimede.kernels.layers import Attention
from halimede.protocol.errors import LoadError

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_RUN = 3 * PAGE  # keys that are widened at a time
_LONGEST = 1 << 23  # their scores must fit a thread's scratch memory


class Selection(NamedTuple):
    slots: Buffer  # [tokens, top_k], in order of position
    last: Buffer  # [tokens, 1]: their number, less one


def record(ops: "CpuOps", queries: Buffer, weights: Buffer | None, indexer: Attention) -> Selection:
    batch, table = ops.batch, ops.batch.table_of(indexer)
    if table.shape[1] * batch.block_size > _LONGEST:
        raise LoadError(f"max_model_len: sparse attention on a CPU takes up to {_LONGEST:,} tokens")
    chosen = Selection(ops.new(queries, indexer.top_k, torch.int32), ops.new(queries, 1, torch.int32))
    ops.launch(
        select, Grid(queries.count, 1), slots=chosen.slots.tensor, last=chosen.last.tensor, top_k=indexer.top_k,
        qk=queries.tensor, weights=weights.tensor if weights else NO_FLOATS, stride=indexer.stride, lane=indexer.lane,
        heads=indexer.heads, dim=indexer.head_dim, starts=batch.starts,
        positions=batch.positions, tables=table, table_stride=table.stride(0),
        **ops.kernels.layout.arguments(ops.cache, indexer),
    )  # fmt: skip
    return chosen


def with_window(ops: "CpuOps", queries: Buffer, layer: Attention, chosen: Selection | None) -> Selection:
    """Each token's window, and then the complements of the slots that were chosen for it."""
    batch, table, far = ops.batch, ops.batch.table_of(layer), chosen.slots.width if chosen else 0
    both = Selection(ops.new(queries, (layer.window or 0) + far, torch.int32), ops.new(queries, 1, torch.int32))
    ops.each_row(
        list_window, both.slots, last=both.last.tensor, window=layer.window or 0, top_k=far, starts=batch.starts,
        chosen=chosen.slots.tensor if chosen else NO_INTEGERS,
        last_chosen=chosen.last.tensor if chosen else NO_INTEGERS,
        positions=batch.positions, tables=table, table_stride=table.stride(0), block_size=batch.block_size,
    )  # fmt: skip
    return both


def list_window(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, last: Ptr, window: int, chosen: Ptr, last_chosen: Ptr, top_k: int,
    starts: Ptr, positions: Ptr, tables: Ptr, table_stride: int, block_size: int,
) -> None:  # fmt: skip
    for row in range(start, stop):
        blocks, own = tables + sequence_of(row, starts) * table_stride, out + row * (window + top_k)
        near, far = min(positions[row] + 1, window), last_chosen[row] + 1 if top_k else 0
        for index in range(near):
            block, offset = divmod(positions[row] + 1 - near + index, block_size)
            own[index] = blocks[block] * block_size + offset
        for index in range(far):
            own[near + index] = ~chosen[row * top_k + index]
        last[row] = near + far - 1


@native
def sequence_of(row: int, starts: Ptr) -> int:
    sequence = 0
    while starts[sequence + 1] <= row:
        sequence += 1
    return sequence


def select(
    row: int, _: int, __: int, scratch: Ptr, slots: Ptr, last: Ptr, top_k: int, qk: Ptr, weights: Ptr, heads: int,
    dim: int, starts: Ptr, positions: Ptr, tables: Ptr, table_stride: int, cache: Ptr, block_stride: int,
    page_size: int, block_size: int, stride: int, lane: int,
) -> None:  # fmt: skip
    length, blocks = (positions[row] + 1) // stride, tables + sequence_of(row, starts) * table_stride
    scores, threshold, ties = scratch, 0, 0
    if length > top_k:
        _score(
            scores, scores + whole_lanes(length), length, qk + row * (heads + 1) * dim, weights + row * heads, heads,
            dim, cache, blocks, block_stride, page_size, block_size, stride, lane,
        )  # fmt: skip
        threshold, ties = _threshold(as_ints(scores), length, top_k, as_ints(scores + whole_lanes(length)))
    count = 0
    for key in range(length):
        rank, position = _rank(as_ints(scores)[key]) if length > top_k else 1, (key + 1) * stride - 1 - lane
        if rank > threshold or (rank == threshold and ties > 0):
            slots[row * top_k + count] = blocks[position // block_size] * block_size + position % block_size
            count, ties = count + 1, ties - (rank == threshold)
    last[row] = count - 1


@native
def _score(
    scores: Ptr, room: Ptr, length: int, q: Ptr, weights: Ptr, heads: int, dim: int, cache: Ptr, blocks: Ptr,
    block_stride: int, page_size: int, block_size: int, stride: int, lane: int,
) -> None:  # fmt: skip
    columns, depth = whole_lanes(heads), whole_lanes(dim)
    widened = room + columns * dim
    products = widened + _RUN * depth
    panels = as_longs(products + _RUN * columns)
    for head in range(columns):
        panels[head // LANES] = head // LANES * dim * LANES
        for at in range(dim):
            room[panels[head // LANES] + at * LANES + head % LANES] = q[head * dim + at] if head < heads else 0
    for first in range(0, length, _RUN):
        count = min(length - first, _RUN)
        for token in range(count):
            block, offset = divmod((first + token + 1) * stride - 1 - lane, block_size)
            page = cache + (blocks[block] * block_stride + offset // PAGE * page_size)
            scale = as_floats(page + depth * PAGE)[offset % PAGE] if is_int8(cache) else np.float32(1)
            for at in range(0, depth, LANES):
                store(widened + (token * depth + at), load(page + (at * PAGE + offset % PAGE * LANES)) * scale)
        matmul(products, columns, widened, depth, count, room, panels, panels, columns // LANES, dim, dim)
        for token in range(count):
            sums = splat(0)
            for at in range(0, heads, LANES):
                sums = fma(
                    maximum(load(products + (token * columns + at)), 0), load_first(weights + at, heads - at), sums
                )
            scores[first + token] = total(sums) + np.float32(0)  # which makes -0 equal to 0


@native
def _rank(bits: int) -> int:
    """A float's bits, as a 32-bit number that grows with it."""
    return -1 - bits if bits < 0 else bits + (1 << 31)


@native
def _threshold(scores: Ptr, length: int, wanted: int, counts: Ptr) -> tuple[int, int]:
    """The least rank among the `wanted` highest, and how many of those have it. It is found a byte at a time."""
    prefix = 0
    for shift in (24, 16, 8, 0):
        for value in range(256):
            counts[value] = 0
        for position in range(length):
            rank = _rank(scores[position]) >> shift
            counts[rank & 255] += rank >> 8 == prefix
        value = 255
        while counts[value] < wanted:
            wanted, value = wanted - counts[value], value - 1
        prefix = prefix << 8 | value
    return prefix, wanted
