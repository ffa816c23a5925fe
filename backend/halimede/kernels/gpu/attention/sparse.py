"""Sparse attention. One kernel lists the slots that each token sees, and the paged kernel takes a list as a sequence.

A program scores one token's whole context, so few tokens with long contexts leave most of a card idle.
"""

# mypy: allow-untyped-defs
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


def select(ops: "GpuOps", q: Tensor, weights: Tensor, indexer: Attention) -> SelectedSlots:
    batch, table = ops.batch, ops.batch.table_of(indexer)
    longest = table.shape[1] * batch.block_size
    programs = min(len(q), 2 * ops.kernels.card.processors, max(_SCORE_BYTES // (4 * longest), 1))
    chosen = SelectedSlots(table.new_empty(len(q), indexer.top_k), table.new_empty(len(q)))
    _select[(programs,)](
        **chosen._asdict(), ranks=table.new_empty(programs, longest), q=q, weights=weights, tokens=len(q),
        **ops.cache_of(indexer).arguments, tables=table, table_stride=table.stride(0), longest=longest,
        starts=batch.starts, lengths=batch.lengths, sequences=ops.context.sequences, TOP_K=indexer.top_k,
        HEADS=indexer.heads, DIM=indexer.head_dim, PAGE=batch.block_size, ROWS=padded(indexer.heads),
        WIDTH=padded(indexer.head_dim), SEQUENCES=triton.next_power_of_2(len(batch.lengths)), KEYS=64, RUN=1024,
    )  # fmt: skip
    return chosen


def attend(ops: "GpuOps", q: Tensor, layer: Attention) -> Tensor:
    slots, counts = ops.selection
    contexts = Contexts(len(q), torch.arange(len(q) + 1, dtype=torch.int32, device=q.device), counts, slots, True)
    roomy = ops.kernels.card.shared_bytes > 128 << 10 and q.itemsize == 2
    return paged.attend(AttentionTile(32, 32, 8, 2) if roomy else AttentionTile(16, 16, 4, 1), ops, q, layer, contexts)


@triton.jit(do_not_specialize=["tokens", "sequences", "table_stride"])
def _select(
    slots, counts, ranks, q, weights, tokens, cache, scales, block_stride, scale_stride, tables, table_stride, longest,
    starts, lengths, sequences, TOP_K: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, SEQUENCES: tl.constexpr, KEYS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """A rank is a score's bits, as an int32 that grows with it. The least rank that is taken is found bit by bit."""
    ranks += tl.program_id(0).to(tl.int64) * longest
    every, heads, dims, run = tl.arange(0, SEQUENCES), tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, RUN)
    firsts = tl.load(starts + every, every < sequences, other=1 << 30)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        sequence = tl.sum((firsts <= token).to(tl.int32), 0) - 1
        length = tl.load(lengths + sequence) - (tl.load(starts + sequence + 1) - 1 - token)
        table, row = tables + sequence.to(tl.int64) * table_stride, tl.cast(token, tl.int64)
        scored = tl.where(length > TOP_K, length, 0)
        live = (heads < HEADS)[:, None] & (dims < DIM)[None, :]
        queries = tl.load(q + (row * HEADS + heads[:, None]) * DIM + dims[None, :], live, other=0.0)
        shares = tl.load(weights + row * HEADS + heads, heads < HEADS, other=0.0).to(tl.float32)
        for begin in range(0, scored, KEYS):
            places = tl.minimum(begin + tl.arange(0, KEYS), length - 1)
            blocks = tl.load(table + places // PAGE).to(tl.int64)
            source = cache + (blocks * block_stride + places % PAGE * DIM)[:, None] + dims[None, :]
            keys = tl.load(source, (dims < DIM)[None, :], other=0.0).to(tl.float32).to(queries.dtype)
            products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            scores = tl.sum(tl.maximum(products, 0.0) * shares[:, None], 0)
            if scales is not None:
                scores *= tl.load(scales + blocks * scale_stride + places % PAGE)
            bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
            tl.store(ranks + places, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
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
            found = tl.load(table + (begin + run) // PAGE, held, other=0) * PAGE + (begin + run) % PAGE
            tl.store(slots + row * TOP_K + count + tl.cumsum(taken, 0) - 1, found, taken > 0)
            count, ties = count + tl.sum(taken, 0), ties - tl.sum(equal, 0)
        tl.store(counts + row, count)
        tl.debug_barrier()
