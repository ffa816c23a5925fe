"""Paged attention for any mix of prompts and single tokens.

A tile is a run of one sequence's tokens, with all the query heads of one KV head, so that they share each pass over K
and V. A context is cut into segments, each with a softmax of its own, which are joined in order. With few tiles,
programs share the segments and the last to end joins them. Grids follow from the counts of tokens and sequences alone,
so a graph can replay them at any context length.
"""

# mypy: allow-untyped-defs
import math
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.linear.tiled import is_last
from halimede.kernels.layers import Attention

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

SEGMENT = 512  # under `batch_invariant`: counted from the sequence's start. Otherwise a share of its real length
MOST_PROGRAMS = 32  # for one tile
_LEAST_SEGMENT = 128


class AttentionTile(NamedTuple):
    rows: int
    keys: int  # at a time
    warps: int
    stages: int
    split: bool = False

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys} warps={self.warps} stages={self.stages}" + " split" * self.split


def padded(size: int) -> int:
    return triton.next_power_of_2(max(size, 16))


class Contexts(NamedTuple):
    """The sequences that a launch attends within."""

    sequences: int
    starts: Tensor
    lengths: Tensor
    tables: Tensor
    of_slots: bool = False  # a table lists slots, and not blocks. Those of `Attention.distant` are complemented


def attend(tile: AttentionTile, ops: "GpuOps", q: Tensor, layer: Attention, contexts: Contexts | None = None) -> Tensor:
    batch, dim = ops.batch, layer.value_dim
    contexts = contexts or Contexts(ops.context.sequences, batch.starts, batch.lengths, batch.table_of(layer))
    sequences, table = contexts.sequences, contexts.tables
    queries, invariant = layer.heads // layer.kv_heads, ops.kernels.precision.batch_invariant
    group = max(size for size in range(1, tile.rows + 1) if queries % size == 0)  # of heads in a tile
    tiles, parts = (len(q) - sequences) // (tile.rows // group) + sequences, layer.heads // group
    out, programs, segments, partials = q.new_empty(len(q), layer.heads * dim), 1, 1, None
    if tile.split:
        programs = min(triton.cdiv(2 * ops.kernels.card.processors, tiles * parts), MOST_PROGRAMS)
        longest = table.shape[1] * (1 if contexts.of_slots else batch.block_size)
        segments = triton.cdiv(longest, SEGMENT) if invariant else programs
        partials = q.new_empty(len(q) * layer.heads * segments, dim + 4, dtype=torch.float32)
    key_scale, value_scale = ops.cache_scales(layer)
    _attend[tiles, parts, programs](
        out=out, partials=partials, arrivals=ops.kernels.arrivals, q=q, **ops.cache_of(layer).arguments,
        sinks=layer.sinks, ahead=layer.ahead, tables=table, table_stride=table.stride(0),
        starts=contexts.starts, lengths=contexts.lengths, sequences=sequences, segments=segments,
        distant=(layer.distant or layer).place.offset - layer.place.offset,
        SLOTS=contexts.of_slots, CHUNKED=layer.chunked, distance_bias=layer.distance_bias,
        REACH=0 if layer.distance_bias is None else layer.distance_bias.shape[1] // 2,
        window=min(layer.window, 1 << 30) if layer.window else None, scale=layer.scale * key_scale * math.log2(math.e),
        value_scale=value_scale, GROUP=group, QUERIES=queries, KV_HEADS=layer.kv_heads, DIM=dim,
        ROPE=layer.head_dim - dim, PAGE=batch.block_size, SEQUENCES=triton.next_power_of_2(len(batch.lengths)),
        BLOCK_M=tile.rows, BLOCK_N=tile.keys, WIDTH=padded(dim), ROPE_WIDTH=padded(layer.head_dim - dim),
        SEGMENT=SEGMENT * invariant, LEAST_SEGMENT=_LEAST_SEGMENT, DIAGONAL=len(q) > sequences,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit
def _blocks(table, begin, oldest, end, PAGE: tl.constexpr, BLOCK_N: tl.constexpr):
    """Of each key from `begin` on. Those outside the context get a block that is the sequence's own."""
    return tl.load(table + tl.minimum(tl.maximum(begin + tl.arange(0, BLOCK_N), oldest), end - 1) // PAGE)


@triton.jit
def _load_heads(source, inside, SIZE: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr):
    dims = tl.arange(0, WIDTH)[None, :]
    if MASKED:
        return tl.load(source + dims, inside[:, None] & (dims < SIZE), other=0.0)
    elif SIZE < WIDTH:
        return tl.load(source + dims, dims < SIZE, other=0.0)
    else:
        return tl.load(source + dims)


@triton.jit
def _widened(x, factors, inside, dtype: tl.constexpr):
    if factors is not None:
        return (x.to(tl.float32) * tl.load(factors, inside, other=0.0)[:, None]).to(dtype)
    elif x.dtype == dtype:
        return x
    else:
        return x.to(tl.float32).to(dtype)


@triton.jit
def _fold(
    sums, peak, total, queries, turned, edge, last, cache, scales, strides, table, head, low, high,
    oldest, end, window, scale, biases, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_N: tl.constexpr, SLOTS: tl.constexpr, MASKED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Adds the keys from `low` to `high` to a running softmax. Each rounding is spelt out, so masks change no bit."""
    block_stride, scale_stride, distant = strides
    ENTRY: tl.constexpr = 1 if SLOTS else PAGE
    coming = _blocks(table, low, oldest, end, ENTRY, BLOCK_N)
    for begin in tl.range(low, high, BLOCK_N, num_stages=STAGES):
        shift = 0  # in bytes
        if SLOTS:
            shift, coming = tl.where(coming < 0, distant, 0), tl.maximum(coming, -1 - coming)
        blocks, positions = coming.to(tl.int64), begin + tl.arange(0, BLOCK_N)
        slots = (coming if SLOTS else positions) % PAGE * KV_HEADS + head
        if SLOTS:
            blocks //= PAGE
        coming = _blocks(table, begin + BLOCK_N, oldest, end, ENTRY, BLOCK_N)  # now, or it would cost a stage
        inside = (positions >= oldest) & (positions < end)
        elements = tl.multiple_of(shift // (cache.dtype.element_ty.primitive_bitwidth // 8), 16) if SLOTS else 0
        source = cache + (blocks * block_stride + slots * (ROPE + DIM) + elements)[:, None]
        key_factors, value_factors = scales, scales
        if scales is not None:
            key_factors = scales + blocks * scale_stride + slots + shift // 4
            value_factors = key_factors + PAGE * KV_HEADS
        keys = _widened(
            _load_heads(source + ROPE, inside, DIM, sums.shape[1], MASKED), key_factors, inside, queries.dtype
        )
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if ROPE:
            values = keys
            rotated = _widened(
                _load_heads(source, inside, ROPE, turned.shape[1], MASKED), key_factors, inside, queries.dtype
            )
            scores = tl.dot(turned, tl.trans(rotated), scores, input_precision="ieee")
        elif SLOTS:  # only latents are listed
            values = keys
        else:
            stored = _load_heads(source + PAGE * KV_HEADS * DIM, inside, DIM, sums.shape[1], MASKED)
            values = _widened(stored, value_factors, inside, queries.dtype)
        if biases is not None:
            scores += tl.load(biases[:, None] + positions[None, :]) * (1.4426950408889634 / scale)
        if MASKED:
            seen = positions[None, :] <= last[:, None]
            if window is not None:
                seen &= positions[None, :] >= edge[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(peak - higher)
        total = tl.fma(total, fade, tl.sum(shares, 1))
        sums = tl.dot(shares.to(queries.dtype), values, sums * fade[:, None], input_precision="ieee")
        peak = higher
    return sums, peak, total


@triton.jit
def _empty(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The peak is finite, so that a row with nothing to see yet gives no NaN."""
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def _softmax(
    queries, turned, edge, last, cache, scales, strides, table, head, low, high, oldest, end, window,
    scale, biases, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr, SLOTS: tl.constexpr, DIAGONAL: tl.constexpr,
):  # fmt: skip
    """Over the keys from `low` to `high`. With DIAGONAL, those that every row sees go through a loop with no masks."""
    sums, peak, total = _empty(queries.shape[0], queries.shape[1])
    if DIAGONAL:
        if window is not None:
            common = tl.maximum(tl.minimum(tl.cdiv(tl.max(edge, 0), BLOCK_N) * BLOCK_N, high), low)
            sums, peak, total = _fold(
                sums, peak, total, queries, turned, edge, last, cache, scales, strides, table, head,
                low, common, oldest, end, window, scale, biases, KV_HEADS, DIM, ROPE, PAGE, BLOCK_N, SLOTS, True, 1,
            )  # fmt: skip
            low = common
        clear = tl.maximum(tl.minimum((tl.min(last, 0) + 1) // BLOCK_N * BLOCK_N, high), low)
        sums, peak, total = _fold(
            sums, peak, total, queries, turned, edge, last, cache, scales, strides, table, head,
            low, clear, oldest, end, window, scale, biases, KV_HEADS, DIM, ROPE, PAGE, BLOCK_N, SLOTS, False, None,
        )  # fmt: skip
        low = clear
    return _fold(
        sums, peak, total, queries, turned, edge, last, cache, scales, strides, table, head,
        low, high, oldest, end, window, scale, biases, KV_HEADS, DIM, ROPE, PAGE, BLOCK_N, SLOTS, True,
        1 if DIAGONAL else None,
    )  # fmt: skip


@triton.jit
def _join(sums, peak, total, more, more_peak, more_total):
    """An empty side changes no bit of the other."""
    higher = tl.maximum(peak, more_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(more_peak - higher)
    return tl.fma(sums, old[:, None], more * new[:, None]), higher, tl.fma(total, old, more_total * new)


@triton.jit(do_not_specialize=["sequences", "segments", "table_stride", "distant"])
def _attend(
    out, partials, arrivals, q, cache, scales, sinks, ahead, distance_bias, tables, starts, lengths, sequences,
    segments, block_stride, scale_stride, distant, table_stride, window, scale, value_scale,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr,
    PAGE: tl.constexpr, SEQUENCES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr, SEGMENT: tl.constexpr, LEAST_SEGMENT: tl.constexpr, DIAGONAL: tl.constexpr,
    SLOTS: tl.constexpr, CHUNKED: tl.constexpr, REACH: tl.constexpr,
):  # fmt: skip
    """A KV head has QUERIES heads. A latent key has ROPE dimensions before the DIM that are its value too."""
    TOKENS: tl.constexpr = BLOCK_M // GROUP
    tile, part = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # the longest of a prompt start first
    sequence = tile
    if DIAGONAL:  # sequence s has the tiles from (starts[s] - s) // TOKENS + s on: at most one of them is spare
        every = tl.arange(0, SEQUENCES)
        first_tiles = (tl.load(starts + every, every < sequences, other=0) - every) // TOKENS + every
        sequence = tl.sum(((every < sequences) & (first_tiles <= tile)).to(tl.int32), 0) - 1
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    first = (tile - (start - sequence) // TOKENS - sequence) * TOKENS
    if first >= count:
        return
    stop, past = tl.minimum(first + TOKENS, count), tl.load(lengths + sequence) - count

    rows, dims = tl.arange(0, BLOCK_M), tl.arange(0, WIDTH)[None, :]
    live, heads = first + rows // GROUP < stop, part * GROUP + rows % GROUP
    tokens = tl.minimum(first + rows // GROUP, stop - 1)  # spare rows repeat the last token
    at = (start + tokens).to(tl.int64) * (QUERIES * KV_HEADS) + heads
    queries = _load_heads(q + at[:, None] * (ROPE + DIM) + ROPE, live, DIM, WIDTH, False)
    turned = queries
    if ROPE:
        turned = _load_heads(q + at[:, None] * (ROPE + DIM), live, ROPE, ROPE_WIDTH, False)
    own, oldest = past + tokens, 0
    edge, last = own, own  # the first and the last position that each row sees
    if ahead is not None:
        last += tl.load(ahead + start + tokens)
    biases = distance_bias
    if distance_bias is not None:
        biases = distance_bias + (2 * heads + 1) * REACH - own
    if window is not None:
        edge = own // window * window if CHUNKED else tl.maximum(own - window + 1, 0)
        oldest = tl.min(edge, 0)  # pages before this may be gone
    low, end = oldest // BLOCK_N * BLOCK_N, tl.max(last, 0) + 1
    strides = block_stride, scale_stride, distant
    table, head = tables + sequence.to(tl.int64) * table_stride, part * GROUP // QUERIES

    if partials is None and SEGMENT == 0:
        sums, peak, total = _softmax(
            queries, turned, edge, last, cache, scales, strides, table, head, low, end, oldest, end,
            window, scale, biases, KV_HEADS, DIM, ROPE, PAGE, BLOCK_N, SLOTS, DIAGONAL,
        )  # fmt: skip
    else:
        program, programs = tl.program_id(2), tl.num_programs(2)
        if SEGMENT:
            span, origin = SEGMENT, low // SEGMENT * SEGMENT
        else:
            span, origin = tl.cdiv(tl.maximum(tl.cdiv(end - low, programs), LEAST_SEGMENT), BLOCK_N) * BLOCK_N, low
        pieces = tl.cdiv(end - origin, span)
        if program >= pieces:
            return
        sums, peak, total = _empty(BLOCK_M, WIDTH)
        for piece in range(program, pieces, programs):
            begin = origin + piece * span
            more, more_peak, more_total = _softmax(
                queries, turned, edge, last, cache, scales, strides, table, head,
                tl.maximum(begin, low), tl.minimum(begin + span, end), oldest, end, window, scale, biases,
                KV_HEADS, DIM, ROPE, PAGE, BLOCK_N, SLOTS, DIAGONAL,
            )  # fmt: skip
            if partials is None:
                sums, peak, total = _join(sums, peak, total, more, more_peak, more_total)
            else:
                target = partials + (at * segments + piece) * (DIM + 4)
                tl.store(target[:, None] + dims, more, live[:, None] & (dims < DIM))
                tl.store(target + DIM, more_peak, live)
                tl.store(target + DIM + 1, more_total, live)
        if partials is not None:
            if not is_last(arrivals + tile * tl.num_programs(1) + part, tl.minimum(programs, pieces)):
                return
            UNROLLED: tl.constexpr = 4 if BLOCK_M * WIDTH <= 2048 else 1  # so that loads overlap
            for piece in range(0, pieces, UNROLLED):
                for index in tl.static_range(UNROLLED):
                    source = partials + (at * segments + piece + index) * (DIM + 4)
                    held = tl.where(piece + index < pieces, live, False)
                    more = tl.load(
                        source[:, None] + dims, held[:, None] & (dims < DIM), other=0.0, cache_modifier=".cg"
                    )
                    more_peak = tl.load(source + DIM, held, other=-1e30, cache_modifier=".cg")
                    more_total = tl.load(source + DIM + 1, held, other=0.0, cache_modifier=".cg")
                    sums, peak, total = _join(sums, peak, total, more, more_peak, more_total)

    if sinks is not None:
        sink = tl.load(sinks + heads) * 1.4426950408889634
        sums, peak, total = _join(sums, peak, total, tl.zeros_like(sums), sink, tl.full([BLOCK_M], 1.0, tl.float32))
    results = sums * (value_scale / tl.where(live, total, 1.0))[:, None]
    tl.store(out + at[:, None] * DIM + dims, results.to(out.dtype.element_ty), live[:, None] & (dims < DIM))
