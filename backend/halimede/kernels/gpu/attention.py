"""Paged attention for any mix of prompts and single tokens.

A tile is a run of one sequence's tokens, with all the query heads of one KV head, so that they share each pass over K
and V. When there are too few tiles to fill the device, each one's context is split among several programs. Grids
follow from the counts of tokens and sequences alone, so that a graph can replay them at any context length.
"""

# mypy: allow-untyped-defs

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.layers import Attention

_MAX_SPLITS = 32
_NO_WINDOW = 1 << 30
_TILE_BYTES = 16 << 10  # of queries, or of keys: more would overflow an AMD card's 64 KB of shared memory


class Tiling(NamedTuple):
    group: int  # query heads in a tile
    rows: int
    keys: int  # at a time
    width: int
    tiles: int
    splits: int


class TritonAttention(AttentionBackend[EagerOps, Tensor, Tiling]):
    name = "triton"

    def supports(self, layer: Attention) -> bool:
        return True

    def plan(self, ops: EagerOps, layer: Attention) -> Tiling:
        """Under `batch_invariant`, every token has the same tile and goes through its context in the same runs."""
        kernels, tokens, sequences = ops.kernels, ops.context.tokens, ops.context.sequences
        invariant, group = kernels.precision.batch_invariant, layer.heads // layer.kv_heads
        if layer.latent:  # its many heads would not fit one tile
            group = max(size for size in range(1, 17) if layer.heads % size == 0)
        width, itemsize = _width(layer.value_dim), max(kernels.dtype.itemsize, kernels.precision.cache.itemsize)
        keys = min(max(_TILE_BYTES // (width * itemsize), 16), 64)
        rows = max(triton.next_power_of_2(group), min(keys, 32) if invariant else 16 if tokens == sequences else keys)
        tiles = (tokens - sequences) // (rows // group) + sequences
        wanted = 16 if kernels.device.type == "cpu" else 512  # programs; the interpreter runs them one by one
        splits = 1 if invariant else min(max(wanted // (tiles * (layer.heads // group)), 1), _MAX_SPLITS)
        return Tiling(group, rows, keys, width, tiles, splits)

    def run(self, ops: EagerOps, q: Tensor, layer: Attention, plan: Tiling) -> Tensor:
        batch, dim, parts, table = ops.batch, layer.value_dim, layer.heads // plan.group, ops.batch.table_of(layer)
        out = q.new_empty(len(q), layer.heads * dim)
        sums, weights = out, None
        if plan.splits > 1:
            sums = q.new_empty(len(q) * layer.heads, plan.splits, dim, dtype=torch.float32)
            weights = sums.new_empty(len(sums), plan.splits, 2)
        _attend[plan.tiles, parts, plan.splits](
            out=sums, weights=weights, q=q, **ops.cache_of(layer).arguments, sinks=layer.sinks,
            ahead=batch.ahead if layer.ahead else None, tables=table, table_stride=table.stride(0), starts=batch.starts,
            lengths=batch.lengths, sequences=ops.context.sequences, window=min(layer.window or _NO_WINDOW, _NO_WINDOW),
            scale=layer.scale * math.log2(math.e), GROUP=plan.group, PARTS=parts, KV_HEADS=layer.kv_heads, DIM=dim,
            ROPE=layer.head_dim - dim, BLOCK=batch.block_size, SEQUENCES=triton.next_power_of_2(len(batch.lengths)),
            ROWS=plan.rows, KEYS=plan.keys, WIDTH=plan.width, ROPE_WIDTH=_width(layer.head_dim - dim), num_stages=2,
        )  # fmt: skip
        if plan.splits > 1:
            _merge[(len(sums),)](
                out=out, sums=sums, weights=weights, splits=plan.splits, DIM=dim, SPLITS=_MAX_SPLITS, WIDTH=plan.width
            )
        return out


def _width(size: int) -> int:
    return triton.next_power_of_2(max(size, 16))


@triton.jit(do_not_specialize=["sequences", "table_stride", "window"])
def _attend(
    out, weights, q, cache, scales, sinks, ahead, tables, starts, lengths, sequences,
    block_stride, scale_stride, table_stride, window, scale,
    GROUP: tl.constexpr, PARTS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr,
    BLOCK: tl.constexpr, SEQUENCES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
):  # fmt: skip
    """The query heads are cut into PARTS. A latent key has ROPE dimensions before the DIM that are its value too."""
    TOKENS: tl.constexpr = ROWS // GROUP
    tile = tl.program_id(0)
    head = tl.program_id(1)

    # Sequence s has the tiles from (starts[s] - s) // TOKENS + s on: enough for its tokens, and at most one spare.
    every = tl.arange(0, SEQUENCES)
    first_tiles = (tl.load(starts + every, every < sequences, other=0) - every) // TOKENS + every
    sequence = tl.sum(((every < sequences) & (first_tiles <= tile)).to(tl.int32), 0) - 1
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    first = (tile - (start - sequence) // TOKENS - sequence) * TOKENS
    if first >= count:
        return
    stop = tl.minimum(first + TOKENS, count)
    past = tl.load(lengths + sequence) - count

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)[None, :]
    live = first + rows // GROUP < stop
    tokens = tl.minimum(first + rows // GROUP, stop - 1)  # spare rows repeat the last token
    at = ((start + tokens).to(tl.int64) * PARTS + head) * GROUP + rows % GROUP
    queries = tl.load(q + at[:, None] * (ROPE + DIM) + ROPE + dims, dims < DIM, other=0.0)
    if ROPE:
        turned = tl.arange(0, ROPE_WIDTH)[None, :]
        turned_queries = tl.load(q + at[:, None] * (ROPE + DIM) + turned, turned < ROPE, other=0.0)

    oldest = tl.maximum(past + first - window + 1, 0)  # pages before this are gone
    low = oldest // KEYS * KEYS
    last = past + tokens
    if ahead is not None:
        last += tl.load(ahead + start + tokens)
    high = tl.max(last, 0) + 1
    if weights is not None:
        span = ((high - low - 1) // (tl.num_programs(2) * KEYS) + 1) * KEYS
        low += tl.program_id(2) * span
        high = tl.minimum(low + span, high)

    table = tables + sequence.to(tl.int64) * table_stride
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row with nothing to see yet gives no NaN
    total = tl.full([ROWS], 0.0, tl.float32)
    sums = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head * GROUP + rows % GROUP) * 1.4426950408889634
        total += (tl.program_id(2) == 0).to(tl.float32)
    for begin in range(low, high, KEYS):
        positions = begin + tl.arange(0, KEYS)
        inside = (positions >= oldest) & (positions < high)
        blocks = tl.load(table + positions // BLOCK, inside, other=0).to(tl.int64)
        slots = positions % BLOCK * KV_HEADS + head % KV_HEADS
        source = cache + (blocks * block_stride + slots * (ROPE + DIM))[:, None]
        keys = tl.load(source + ROPE + dims, inside[:, None] & (dims < DIM), other=0.0)
        if scales is not None:
            factors = scales + blocks * scale_stride + slots
            factor = tl.load(factors, inside, other=0.0)[:, None]
            keys = keys.to(tl.float32) * factor
        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee")
        if ROPE:
            values = keys
            turned_keys = tl.load(source + turned, inside[:, None] & (turned < ROPE), other=0.0)
            if scales is not None:
                turned_keys = turned_keys.to(tl.float32) * factor
            scores = tl.dot(turned_queries, tl.trans(turned_keys.to(queries.dtype)), scores, input_precision="ieee")
        else:
            values = tl.load(source + BLOCK * KV_HEADS * DIM + dims, inside[:, None] & (dims < DIM), other=0.0)
            if scales is not None:
                values = values.to(tl.float32) * tl.load(factors + BLOCK * KV_HEADS, inside, other=0.0)[:, None]

        seen = (positions[None, :] <= last[:, None]) & ((past + tokens)[:, None] - positions[None, :] < window)
        scores = tl.where(seen, scores * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(peak - higher)
        total = total * fade + tl.sum(shares, 1)
        sums = tl.dot(shares.to(queries.dtype), values.to(queries.dtype), sums * fade[:, None], input_precision="ieee")
        peak = higher

    if weights is not None:
        at = at * tl.num_programs(2) + tl.program_id(2)
        tl.store(weights + 2 * at, peak, live)
        tl.store(weights + 2 * at + 1, total, live)
    else:
        sums = sums / total[:, None]
    tl.store(out + at[:, None] * DIM + dims, sums.to(out.dtype.element_ty), live[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge(out, sums, weights, splits, DIM: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, WIDTH)
    live = tl.arange(0, SPLITS) < splits
    at = row * splits + tl.arange(0, SPLITS)
    peaks = tl.load(weights + 2 * at, live, other=-1e30)
    fade = tl.exp2(peaks - tl.max(peaks, 0))
    total = tl.sum(fade * tl.load(weights + 2 * at + 1, live, other=0.0), 0)
    parts = tl.load(sums + at[:, None] * DIM + dims[None, :], live[:, None] & (dims[None, :] < DIM), other=0.0)
    merged = tl.sum(parts * fade[:, None], 0) / total
    tl.store(out + row * DIM + dims, merged.to(out.dtype.element_ty), dims < DIM)
