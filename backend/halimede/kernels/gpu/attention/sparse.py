"""Sparse attention. One kernel lists the slots that each token sees, and the paged kernel takes a list as a sequence.

A program scores one token's whole context, so few tokens with long contexts leave most of a card idle.
"""

# mypy: allow-untyped-defs
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.attention import paged
from halimede.kernels.gpu.attention.paged import AttentionTile, Contexts, padded
from halimede.kernels.layers import Attention

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

_SCORE_BYTES = 256 << 20  # for all programs


class SelectedSlots(NamedTuple):
    slots: Tensor  # [tokens, top_k], in order of position
    counts: Tensor


def sequence_arguments(ops: "GpuOps", layer: Attention) -> dict[str, object]:
    """What `locate` needs, and the size of a page."""
    batch, table = ops.batch, ops.batch.table_of(layer)
    return dict(
        tables=table, table_stride=table.stride(0), starts=batch.starts, lengths=batch.lengths, PAGE=batch.block_size,
        sequences=ops.context.sequences, SEQUENCES=triton.next_power_of_2(len(batch.lengths)),
    )  # fmt: skip


def select(ops: "GpuOps", q: Tensor, weights: Tensor | None, indexer: Attention) -> SelectedSlots:
    table = ops.batch.table_of(indexer)
    longest = max(table.shape[1] * ops.batch.block_size // indexer.stride, 1)
    programs = min(len(q), 2 * ops.kernels.card.processors, max(_SCORE_BYTES // (4 * longest), 1))
    chosen = SelectedSlots(table.new_empty(len(q), indexer.top_k), table.new_empty(len(q)))
    ranks = (table.new_zeros if weights is None else table.new_empty)(programs, longest)
    _select[(programs,)](
        **chosen._asdict(), ranks=ranks, q=q, weights=weights, tokens=len(q),
        **ops.cache_of(indexer).arguments, **sequence_arguments(ops, indexer), longest=longest, lane=indexer.lane,
        TOP_K=indexer.top_k, HEADS=indexer.heads, DIM=indexer.head_dim, STRIDE=indexer.stride,
        ROWS=padded(indexer.heads), WIDTH=padded(indexer.head_dim), KEYS=64, RUN=1024,
    )  # fmt: skip
    return chosen


def _with_window(ops: "GpuOps", tokens: int, layer: Attention) -> SelectedSlots:
    """Each token's window, and then the complements of the slots that were chosen for it."""
    chosen, counts = ops.selection if layer.distant else (None, None)
    table, far = ops.batch.table_of(layer), 0 if chosen is None else chosen.shape[1]
    both = SelectedSlots(table.new_empty(tokens, (layer.window or 0) + far), table.new_empty(tokens))
    _list_window[tokens, triton.cdiv(both.slots.shape[1], 1024)](
        **both._asdict(), chosen=chosen, chosen_counts=counts, **sequence_arguments(ops, layer), WINDOW=layer.window,
        TOP_K=far, RUN=1024,
    )  # fmt: skip
    return both


def attend(ops: "GpuOps", q: Tensor, layer: Attention) -> Tensor:
    slots, counts = _with_window(ops, len(q), layer) if layer.window else ops.selection
    contexts = Contexts(len(q), torch.arange(len(q) + 1, dtype=torch.int32, device=q.device), counts, slots, True)
    layer = replace(layer, window=None)
    roomy = ops.kernels.card.shared_bytes > 128 << 10 and q.itemsize == 2
    return paged.attend(AttentionTile(32, 32, 8, 2) if roomy else AttentionTile(16, 16, 4, 1), ops, q, layer, contexts)


@triton.jit
def locate(token, tables, table_stride, starts, lengths, sequences, SEQUENCES: tl.constexpr):
    """A token's block table, and its context's length. Padding has none."""
    every = tl.arange(0, SEQUENCES)
    sequence = tl.sum((tl.load(starts + every, every < sequences, other=1 << 30) <= token).to(tl.int32), 0) - 1
    later = tl.load(starts + sequence + 1) - 1 - token
    length = tl.where(later < 0, 0, tl.load(lengths + sequence) - later)
    return tables + sequence.to(tl.int64) * table_stride, length


@triton.jit(do_not_specialize=["sequences", "table_stride"])
def _list_window(
    slots, counts, chosen, chosen_counts, tables, table_stride, starts, lengths, sequences, PAGE: tl.constexpr,
    SEQUENCES: tl.constexpr, WINDOW: tl.constexpr, TOP_K: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    token, entries = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    table, length = locate(token, tables, table_stride, starts, lengths, sequences, SEQUENCES)
    near = tl.minimum(length, WINDOW)
    places, count = length - near + entries, near
    found = tl.load(table + places // PAGE, entries < near, other=0) * PAGE + places % PAGE
    if chosen is not None:
        count += tl.load(chosen_counts + token)
        far = (entries >= near) & (entries < count)
        found = tl.where(far, -1 - tl.load(chosen + token * TOP_K + entries - near, far, other=0), found)
    tl.store(slots + token * (WINDOW + TOP_K) + entries, found, entries < count)
    tl.store(counts + token, count)


@triton.jit(do_not_specialize=["tokens", "sequences", "table_stride", "lane"])
def _select(
    slots, counts, ranks, q, weights, tokens, cache, scales, block_stride, scale_stride, tables, table_stride, longest,
    starts, lengths, sequences, lane, STRIDE: tl.constexpr, TOP_K: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, SEQUENCES: tl.constexpr, KEYS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """A rank is a score's bits, as an int32 that grows with it. The least rank that is taken is found bit by bit."""
    ranks += tl.program_id(0).to(tl.int64) * longest
    heads, dims, run = tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, RUN)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        table, length = locate(token, tables, table_stride, starts, lengths, sequences, SEQUENCES)
        length, row = length // STRIDE, tl.cast(token, tl.int64)
        scored = tl.where(length > TOP_K, length, 0)
        if weights is not None:
            live = (heads < HEADS)[:, None] & (dims < DIM)[None, :]
            queries = tl.load(q + (row * HEADS + heads[:, None]) * DIM + dims[None, :], live, other=0.0)
            shares = tl.load(weights + row * HEADS + heads, heads < HEADS, other=0.0).to(tl.float32)
            for begin in range(0, scored, KEYS):
                entries = tl.minimum(begin + tl.arange(0, KEYS), length - 1)
                places = (entries + 1) * STRIDE - 1 - lane
                blocks = tl.load(table + places // PAGE).to(tl.int64)
                source = cache + (blocks * block_stride + places % PAGE * DIM)[:, None] + dims[None, :]
                keys = tl.load(source, (dims < DIM)[None, :], other=0.0).to(tl.float32).to(queries.dtype)
                products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
                scores = tl.sum(tl.maximum(products, 0.0) * shares[:, None], 0)
                if scales is not None:
                    scores *= tl.load(scales + blocks * scale_stride + places % PAGE)
                bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
                tl.store(ranks + entries, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
        tl.debug_barrier()

        least, above = tl.full([], -(1 << 31), tl.int64), tl.full([], 0, tl.int32)
        for step in range(tl.where(length > TOP_K, 32, 0)):
            trial, reached = least + (tl.full([], 1 << 31, tl.int64) >> step), tl.zeros([RUN], tl.int32)
            for begin in range(0, length, RUN):
                held = begin + run < length
                reached += (held & (tl.load(ranks + begin + run, held, other=0) >= trial)).to(tl.int32)
            enough = tl.sum(reached, 0) >= TOP_K
            least, above = tl.where(enough, trial, least), tl.where(enough, above, tl.sum(reached, 0))

        count, ties = tl.full([], 0, tl.int32), TOP_K - above
        for begin in range(0, length, RUN):
            held = begin + run < length
            own = tl.load(ranks + begin + run, begin + run < scored, other=0)
            equal = (held & (own == least)).to(tl.int32)
            taken = (held & ((own > least) | ((own == least) & (tl.cumsum(equal, 0) <= ties)))).to(tl.int32)
            positions = (begin + run + 1) * STRIDE - 1 - lane
            found = tl.load(table + positions // PAGE, held, other=0) * PAGE + positions % PAGE
            tl.store(slots + row * TOP_K + count + tl.cumsum(taken, 0) - 1, found, taken > 0)
            count, ties = count + tl.sum(taken, 0), ties - tl.sum(equal, 0)
        tl.store(counts + row, count)
        tl.debug_barrier()
