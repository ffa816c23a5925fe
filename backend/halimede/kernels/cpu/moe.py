"""A mixture of experts. Rows are sorted by expert, and the linear methods then run on jobs."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from halimede.kernels.cpu.linear.dense import float_block
from halimede.kernels.cpu.linear.panels import Jobs
from halimede.kernels.cpu.runtime.compiler import Argument, native
from halimede.kernels.cpu.runtime.pool import NO_INTEGERS, Grid, Kernel
from halimede.kernels.cpu.runtime.recording import Buffer, integers
from halimede.kernels.cpu.runtime.simd import LANES, Ptr, as_ints, fma, load_first, splat, store_first
from halimede.kernels.moe import Experts, MoeMethod

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps


class SortedPairs(NamedTuple):
    jobs: Jobs
    slots: Buffer  # the sorted place of each pair of a row and an expert


class CpuMoe(MoeMethod["CpuOps", Buffer, SortedPairs]):
    def route(self, ops: "CpuOps", logits: Buffer, layer: Experts) -> tuple[Buffer, Buffer]:
        chosen, shares = ops.new(logits, layer.top_k, torch.int32), ops.new(logits, layer.top_k)
        ops.launch(
            route, Grid(logits.count, ops.recording.row_block), chosen=chosen.tensor, shares=shares.tensor,
            logits=logits.tensor, experts=layer.count, top_k=layer.top_k, normalize=layer.normalize,
            sigmoid=layer.sigmoid, bias=torch.zeros(layer.count) if layer.bias is None else layer.bias,
            groups=layer.groups, top_groups=layer.top_groups,
            gains=torch.ones(layer.count) if layer.gains is None else layer.gains, root_softplus=layer.root_softplus,
            by_token=NO_INTEGERS if layer.by_token is None else layer.by_token, fixed=layer.by_token is not None,
            ids=ops.batch.token_ids,
        )  # fmt: skip
        return chosen, shares

    def dispatch(
        self, ops: "CpuOps", x: Buffer, chosen: Buffer, shares: Buffer, layer: Experts
    ) -> tuple[Buffer, SortedPairs]:
        return _sort(
            ops, arrange, x, layer.top_k, x.width, chosen=chosen.tensor, lowest=layer.first, experts=layer.held,
            top_k=layer.top_k,
        )  # fmt: skip

    def compute(self, ops: "CpuOps", rows: Buffer, routes: SortedPairs, layer: Experts) -> Buffer:
        return ops.multiply(ops.multiply(rows, layer.up, routes.jobs), layer.down, routes.jobs)

    def combine(self, ops: "CpuOps", results: Buffer, shares: Buffer, routes: SortedPairs) -> Buffer:
        return ops.each_row(
            combine, ops.new(shares, results.width), results=results.tensor, width=results.width,
            slots=routes.slots.tensor, shares=shares.tensor, top_k=shares.width,
        )  # fmt: skip


def dispatch_by_head(ops: "CpuOps", x: Buffer, heads: int) -> tuple[Buffer, SortedPairs]:
    return _sort(ops, by_head, x, heads, x.width // heads, heads=heads)


def _sort(
    ops: "CpuOps", kernel: Kernel, x: Buffer, pairs: int, width: int, **own: Argument
) -> tuple[Buffer, SortedPairs]:
    """Each row of x gives so many pairs, of this width."""
    sources, slots = ops.new(x, pairs, torch.int32), ops.new(x, pairs, torch.int32)
    counts, jobs = integers(2), ops.new(x, 3 * pairs, torch.int32)
    ops.launch(
        kernel, Grid(x.count), counts=counts, jobs=jobs.tensor, sources=sources.tensor, slots=slots.tensor,
        job_rows=float_block(width), **own,
    )  # fmt: skip
    rows = ops.kernels.activations.new(counts[:1], pairs * x.capacity, width)
    return ops.gather(rows, x, sources.tensor, width), SortedPairs(Jobs(counts[1:], jobs), slots)


def route(
    start: int, stop: int, _: int, scratch: Ptr, chosen: Ptr, shares: Ptr, logits: Ptr, experts: int, top_k: int,
    normalize: int, sigmoid: int, bias: Ptr, groups: int, top_groups: int, gains: Ptr, root_softplus: int,
    by_token: Ptr, fixed: int, ids: Ptr,
) -> None:  # fmt: skip
    """Each row's experts, best first, and their shares."""
    ranks, size = scratch + experts, experts // groups
    group_ranks = ranks + experts
    for row in range(start, stop):
        scores, most, whole, taken = logits + row * experts, -math.inf, 0.0, 1e-20
        for expert in range(experts):
            most = max(most, scores[expert])
        for expert in range(experts):
            scratch[expert] = 1 / (1 + math.exp(-scores[expert])) if sigmoid else math.exp(scores[expert] - most)
            if root_softplus:
                scratch[expert] = math.sqrt(max(scores[expert], 0) + math.log1p(math.exp(-abs(scores[expert]))))
            ranks[expert] = scratch[expert] + bias[expert]
            whole += scratch[expert]
        if top_groups < groups:
            for group in range(groups):
                first = second = -math.inf
                for expert in range(group * size, (group + 1) * size):
                    first, second = max(first, ranks[expert]), max(second, min(first, ranks[expert]))
                group_ranks[group] = first + second if sigmoid else first
            for _ in range(top_groups):
                _take_best(group_ranks, groups)
            for expert in range(experts):
                if group_ranks[expert // size] != -math.inf:
                    ranks[expert] = -math.inf
        for place in range(row * top_k, (row + 1) * top_k):
            chosen[place] = by_token[ids[row] * top_k + place % top_k] if fixed else _take_best(ranks, experts)
            taken += scratch[chosen[place]]
        for place in range(row * top_k, (row + 1) * top_k):
            shares[place] = scratch[chosen[place]] / (taken if normalize else 1.0 if sigmoid else whole)
            shares[place] *= gains[chosen[place]]


@native
def _take_best(ranks: Ptr, count: int) -> int:
    best = 0
    for index in range(count):
        if ranks[index] > ranks[best]:
            best = index
    ranks[best] = -math.inf
    return best


def by_head(
    _: int, rows: int, __: int, ___: Ptr, counts: Ptr, jobs: Ptr, sources: Ptr, slots: Ptr, heads: int, job_rows: int
) -> None:
    """Like `arrange`, where each head of a row goes to the expert of its own number."""
    count = 0
    for head in range(heads):
        for row in range(rows):
            sources[head * rows + row], slots[row * heads + head] = row * heads + head, head * rows + row
            if row % job_rows == 0:
                job = jobs + 3 * count
                job[0], job[1], job[2] = head, head * rows + row, head * rows + min(row + job_rows, rows)
                count += 1
    counts[0], counts[1] = rows * heads, count


def arrange(
    _: int, rows: int, __: int, scratch: Ptr, counts: Ptr, jobs: Ptr, sources: Ptr, slots: Ptr, chosen: Ptr,
    lowest: int, experts: int, top_k: int, job_rows: int,
) -> None:  # fmt: skip
    """Sorts the (row, expert) pairs into slots by expert, and cuts those into jobs. counts: slots, then jobs.

    A pair whose expert another rank holds gets the slot -1.
    """
    cursors = as_ints(scratch)
    for expert in range(experts):
        cursors[expert] = 0
    for place in range(rows * top_k):
        if 0 <= chosen[place] - lowest < experts:
            cursors[chosen[place] - lowest] += 1
    start = count = 0
    for expert in range(experts):
        stop, cursors[expert] = start + cursors[expert], start
        for first in range(start, stop, job_rows):
            jobs[3 * count], jobs[3 * count + 1], jobs[3 * count + 2] = expert, first, min(first + job_rows, stop)
            count += 1
        start = stop
    for place in range(rows * top_k):
        expert, slots[place] = chosen[place] - lowest, -1
        if 0 <= expert < experts:
            slots[place] = cursors[expert]
            sources[slots[place]] = place // top_k
            cursors[expert] += 1
    counts[0], counts[1] = start, count


def combine(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, results: Ptr, width: int, slots: Ptr, shares: Ptr, top_k: int
) -> None:
    for row in range(start, stop):
        for index in range(0, width, LANES):
            mixed = splat(0)
            for place in range(row * top_k, (row + 1) * top_k):
                if slots[place] >= 0:
                    result = load_first(results + (slots[place] * width + index), width - index)
                    mixed = fma(result, shares[place], mixed)
            store_first(out + (row * width + index), width - index, mixed)
