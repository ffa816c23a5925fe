"""LoRA's two small products. A program takes one slot's rows of one tile, and leaves at once if there are none.

The grids follow only the number of rows, so a graph replays them with any mix of adapters. A row's sums do not depend
on its neighbours.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.weights.lora import COLUMNS, RANKS, Lora

_ROWS, _DEPTH = 16, 128


def add_term(y: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> Tensor:
    """In place."""
    (slots, parts), tiles = lora.ranks.shape, triton.cdiv(len(x), _ROWS)
    low = x.new_empty(len(x), parts, lora.rank)
    _shrink[tiles, parts * lora.rank // RANKS, slots](
        low=low, x=x, a=lora.a, ranks=lora.ranks, adapters=adapters, tokens=len(x), STRIDE=x.shape[1],
        INPUTS=lora.inputs, SHIFT=lora.shift, PARTS=parts, RANK=lora.rank, ROWS=_ROWS, RUN=RANKS, SPAN=_DEPTH,
    )  # fmt: skip
    return _add_expanded(y, low, lora.b, lora, adapters, lora.tasks)


def add_rows(y: Tensor, rows: Tensor, lora: Lora, adapters: Tensor, scale: float) -> Tensor:
    """For an embedding: y += scale * (B @ A)[rows], in place, where the table has the row."""
    held = (rows >= 0) & (rows < lora.b.shape[1])
    low = lora.b[adapters.clamp(min=0), rows * held].mul_(scale).mul_(held[:, None]).contiguous()
    return _add_expanded(y, low, lora.a[:, 0].transpose(1, 2), lora, adapters, None)


def _add_expanded(y: Tensor, low: Tensor, b: Tensor, lora: Lora, adapters: Tensor, tasks: Tensor | None) -> Tensor:
    columns = triton.cdiv(y.shape[1], COLUMNS) if tasks is None else len(tasks)
    _expand[triton.cdiv(len(y), _ROWS), columns, len(b)](
        y=y, low=low, b=b, ranks=lora.ranks, adapters=adapters, tasks=tasks, gains=lora.gains, offsets=lora.offsets,
        tokens=len(y), OUTPUTS=y.shape[1],
        SLOT_STRIDE=b.stride(0), OUTPUT_STRIDE=b.stride(1), RANK_STRIDE=b.stride(2), PARTS=len(lora.parts),
        RANK=lora.rank, ROWS=_ROWS, RUN=RANKS, WIDTH=COLUMNS,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    low, x, a, ranks, adapters, tokens, STRIDE: tl.constexpr, INPUTS: tl.constexpr, SHIFT: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    rows, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64)
    part, first = tl.program_id(1) // (RANK // RUN), tl.program_id(1) % (RANK // RUN) * RUN
    mine = tl.load(adapters + rows, rows < tokens, other=-1) == slot
    if (tl.sum(mine.to(tl.int32), 0) == 0) | (first >= tl.load(ranks + slot * PARTS + part)):
        return
    lines = first + tl.arange(0, RUN)
    source = x + rows[:, None] * STRIDE + part * SHIFT
    weights = a + ((slot * PARTS + part) * RANK + lines)[:, None] * INPUTS
    sums = tl.full([ROWS, RUN], 0.0, tl.float32)
    for begin in range(0, INPUTS, SPAN):
        places = begin + tl.arange(0, SPAN)[None, :]
        left = tl.load(source + places, mine[:, None] & (places < INPUTS), other=0.0)
        sums = tl.dot(
            left, tl.trans(tl.load(weights + places, places < INPUTS, other=0.0)), sums, input_precision="ieee"
        )
    tl.store(low + (rows[:, None] * PARTS + part) * RANK + lines[None, :], sums.to(low.dtype.element_ty), mine[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    y, low, b, ranks, adapters, tasks, gains, offsets, tokens,
    OUTPUTS: tl.constexpr, SLOT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, RANK_STRIDE: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    rows, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64)
    if tasks is not None:
        task = tasks + 3 * tl.program_id(1)
        part, start, end = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    else:
        part, start, end = 0, tl.program_id(1) * WIDTH, OUTPUTS
    mine = tl.load(adapters + rows, rows < tokens, other=-1) == slot
    rank = tl.load(ranks + slot * PARTS + part)
    if (tl.sum(mine.to(tl.int32), 0) == 0) | (rank == 0):
        return
    columns = (start + tl.arange(0, WIDTH)).to(tl.int64)[None, :]
    sums = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for first in range(0, rank, RUN):
        lines = first + tl.arange(0, RUN)
        left = tl.load(low + (rows[:, None] * PARTS + part) * RANK + lines[None, :], mine[:, None], other=0.0)
        weights = b + slot * SLOT_STRIDE + columns * OUTPUT_STRIDE + lines[:, None] * RANK_STRIDE
        sums = tl.dot(left, tl.load(weights, columns < end, other=0.0), sums, input_precision="ieee")
    target, live = y + rows[:, None] * OUTPUTS + columns, mine[:, None] & (columns < end)
    product = tl.load(target, live, other=0.0).to(tl.float32)
    if tasks is not None:
        own = slot * OUTPUTS + columns
        product = product * tl.load(gains + own, columns < end, other=1) + tl.load(
            offsets + own, columns < end, other=0
        )
    tl.store(target, (product + sums).to(y.dtype.element_ty), live)
