"""LoRA's two small products. Rows are sorted by adapter, so that those of one share each pass over its weights.

Each output is one chain of the tiles, so a row's bits do not depend on the others' adapters.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.cpu.linear.tiles import matmul
from halimede.kernels.cpu.rowwise import copy
from halimede.kernels.cpu.runtime.pool import Grid
from halimede.kernels.cpu.runtime.recording import Buffer, integers
from halimede.kernels.cpu.runtime.simd import LANES, Ptr, as_longs, fma, load, load_first, splat, store_first, total
from halimede.kernels.memory import lazy_bytes
from halimede.kernels.weights.lora import COLUMNS, Lora, Pair, Update

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_JOB_ROWS = 48
_AHEAD = 256 * LANES  # weights that are prefetched before their use


class PackedLora(Lora):
    """A is in panels of 16 ranks, and each part's B in panels of 16 outputs. A slot takes memory once it is used."""

    def allocate(self, slots: int, device: torch.device, dtype: torch.dtype) -> Pair:
        self._firsts = list(accumulate((-(-(end - start) // LANES) for start, end in pairwise(self.bounds)), initial=0))
        self.firsts = torch.tensor(
            [self._firsts[part] + (at - self.bounds[part]) // LANES for part, at, _ in self.tasks.tolist()],
            dtype=torch.int32,
        )
        self.dora = integers(slots)  # whether each slot has gains and offsets, which are a quarter as many bytes as B
        shapes = (len(self.parts), self.rank // LANES, self.inputs), (self._firsts[-1], self.rank)
        sizes = [slots * torch.Size(shape).numel() * LANES for shape in shapes]
        a, b = lazy_bytes(sum(sizes) * dtype.itemsize, huge_pages=False).view(dtype).split(sizes)
        return a.view(slots, *shapes[0], LANES), b.view(slots, *shapes[1], LANES)

    def store(self, slot: int, pairs: Sequence[Update | None]) -> None:
        self.dora[slot] = any(pair is not None and pair.gains is not None for pair in pairs)
        super().store(slot, pairs)

    def write(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        self.a[slot, part] = a.view(-1, LANES, self.inputs).transpose(1, 2)
        panels = F.pad(b, (0, 0, 0, -len(b) % LANES)).view(-1, LANES, self.rank).transpose(1, 2)
        self.b[slot, self._firsts[part] : self._firsts[part + 1]] = panels


class SortedRows(NamedTuple):
    job_count: Tensor
    jobs: Tensor
    order: Tensor  # the rows that have an adapter, by its slot
    slots: Tensor  # each row's


def sort_rows(ops: "CpuOps") -> SortedRows:
    batch, slots = ops.batch, len(ops.kernels.matrices.loras[0].ranks)
    most = len(batch.logits_indices) if ops.picked else batch.max_tokens
    rows = SortedRows(integers(1), integers(3 * (most // _JOB_ROWS + slots)), integers(most), integers(most))
    ops.launch(
        plan, Grid(ops.rows), count=rows.job_count, jobs=rows.jobs, order=rows.order, own=rows.slots,
        adapters=batch.adapters, picks=batch.logits_indices, picked=ops.picked, slots=slots,
    )  # fmt: skip
    return rows


def apply(ops: "CpuOps", y: Buffer, x: Buffer, lora: Lora, scale: float = 1.0, adding: bool = True) -> Buffer:
    """Updates y, which has been scaled. Or else it writes each row's terms there, and its gains after them."""
    assert isinstance(lora, PackedLora)
    rows, parts = ops.by_adapter, len(lora.parts)
    low = ops.new(x, parts * lora.rank)
    ops.launch(
        shrink, Grid(rows.job_count, 1, low.width // LANES), low=low.tensor, x=x.tensor, stride=x.width,
        inputs=lora.inputs, shift=lora.shift, a=lora.a, ranks=lora.ranks, parts=parts, rank=lora.rank, jobs=rows.jobs,
        order=rows.order,
    )  # fmt: skip
    ops.launch(
        expand, Grid(rows.job_count, 1, len(lora.tasks)), y=y.tensor, stride=y.width, low=low.tensor, b=lora.b,
        slot_size=lora.b.stride(0), ranks=lora.ranks, parts=parts, rank=lora.rank, tasks=lora.tasks, firsts=lora.firsts,
        jobs=rows.jobs, order=rows.order, adding=adding, dora=lora.dora, gains=lora.gains, offsets=lora.offsets,
        outputs=lora.bounds[-1], scale=scale,
    )  # fmt: skip
    return y


def plan(
    _: int, rows: int, __: int, scratch: Ptr, count: Ptr, jobs: Ptr, order: Ptr, own: Ptr, adapters: Ptr,
    picks: Ptr, picked: int, slots: int,
) -> None:  # fmt: skip
    """Notes each row's `own` slot, and cuts the rows that have one into jobs: (slot, start and end in `order`)."""
    starts = as_longs(scratch)
    for slot in range(slots + 1):
        starts[slot] = 0
    for row in range(rows):
        own[row] = adapters[picks[row] if picked else row]
        if own[row] >= 0:
            starts[own[row] + 1] += 1
    made = 0
    for slot in range(slots):
        starts[slot + 1] += starts[slot]
        for start in range(starts[slot], starts[slot + 1], _JOB_ROWS):
            job = jobs + 3 * made
            job[0], job[1], job[2] = slot, start, min(start + _JOB_ROWS, starts[slot + 1])
            made += 1
    for row in range(rows):
        if own[row] >= 0:
            order[starts[own[row]]] = row
            starts[own[row]] += 1
    count[0] = made


def shrink(
    index: int, _: int, panel: int, scratch: Ptr, low: Ptr, x: Ptr, stride: int, inputs: int, shift: int,
    a: Ptr, ranks: Ptr, parts: int, rank: int, jobs: Ptr, order: Ptr,
) -> None:  # fmt: skip
    """16 ranks of one part of x @ A.T. The rows of `low` are in sorted order."""
    slot, start, rows = jobs[3 * index], jobs[3 * index + 1], jobs[3 * index + 2] - jobs[3 * index + 1]
    part, first = divmod(panel * LANES, rank)
    if first >= ranks[slot * parts + part]:
        return
    places, left = as_longs(scratch), x + (order[start] * stride + part * shift)
    places[0] = (slot * parts * rank + panel * LANES) * inputs
    places[1] = places[0] + _AHEAD
    if order[start + rows - 1] - order[start] >= rows:  # they are not neighbours
        for row in range(rows):
            copy(scratch + (LANES + row * inputs), x + (order[start + row] * stride + part * shift), inputs)
        left, stride = scratch + LANES, inputs
    out = low + (start * parts * rank + panel * LANES)
    matmul(out, parts * rank, left, stride, rows, a, places, places + 1, 1, inputs, inputs)


def expand(
    index: int, _: int, task: int, scratch: Ptr, y: Ptr, stride: int, low: Ptr, b: Ptr, slot_size: int, ranks: Ptr,
    parts: int, rank: int, tasks: Ptr, firsts: Ptr, jobs: Ptr, order: Ptr, adding: int, dora: Ptr, gains: Ptr,
    offsets: Ptr, outputs: int, scale: float,
) -> None:  # fmt: skip
    """Some outputs of low @ B.T, as `apply` says."""
    slot, start, rows = jobs[3 * index], jobs[3 * index + 1], jobs[3 * index + 2] - jobs[3 * index + 1]
    part, column, width = tasks[3 * task], tasks[3 * task + 1], tasks[3 * task + 2] - tasks[3 * task + 1]
    depth, panels = ranks[slot * parts + part], (width + LANES - 1) // LANES
    places, sums = as_longs(scratch), scratch + 4 * (COLUMNS // LANES)
    if depth:
        for panel in range(panels):
            places[panel] = slot * slot_size + (firsts[task] + panel) * rank * LANES
            places[panels + panel] = places[panel] + _AHEAD
        left = low + (start * parts + part) * rank
        matmul(sums, COLUMNS, left, parts * rank, rows, b, places, places + panels, panels, depth, depth)
    elif adding:
        return
    rescales = dora[slot]
    for row in range(rows):
        to = y + (order[start + row] * stride + column)
        for at in range(0, width, LANES):
            left, own = width - at, slot * outputs + column + at
            term, gain = load(sums + (row * COLUMNS + at)) if depth else splat(0), splat(1)
            if rescales:
                term, gain = term + load_first(offsets + own, left), load_first(gains + own, left)
            if adding:
                store_first(to + at, left, fma(term, scale, load_first(to + at, left) * gain))
            else:
                store_first(to + at, left, term)
                store_first(to + (outputs + at), left, gain)


def add_rows(
    start: int, stop: int, _: int, scratch: Ptr, out: Ptr, width: int, ids: Ptr, first: int, count: int, own: Ptr,
    a: Ptr, b: Ptr, slot_size: int, ranks: Ptr, rank: int, scale: float,
) -> None:  # fmt: skip
    """For an embedding: out += scale * (B @ A)[id - first]."""
    for row in range(start, stop):
        slot, index = own[row], ids[row] - first
        if slot < 0 or not 0 <= index < count:
            continue
        for begin in range(0, ranks[slot], LANES):
            for at in range(LANES):
                scratch[at] = b[slot * slot_size + (index // LANES * rank + begin + at) * LANES + index % LANES]
            low, panel = load(scratch) * scale, a + (slot * rank + begin) * width
            for column in range(width):
                out[row * width + column] += total(load(panel + column * LANES) * low)
