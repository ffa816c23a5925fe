"""A mixture of experts. Routing stays on the device, where each tile finds its expert."""

# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.gpu.linear import ExpertRoutes
from halimede.kernels.gpu.rowwise import activate
from halimede.kernels.moe import Experts, MoeMethod


class GpuMoe(MoeMethod[EagerOps, Tensor, ExpertRoutes]):
    def route(self, ops: EagerOps, logits: Tensor, layer: Experts) -> tuple[Tensor, Tensor]:
        chosen = logits.new_empty(len(logits), layer.top_k, dtype=torch.int32)
        shares = torch.empty_like(chosen, dtype=torch.float32)
        _route[(len(logits),)](
            chosen=chosen, shares=shares, logits=logits, bias=layer.bias, EXPERTS=layer.count, TOP_K=layer.top_k,
            NORMALIZE=layer.normalize, SIGMOID=layer.sigmoid, GROUPS=layer.groups, TOP_GROUPS=layer.top_groups,
            WIDTH=triton.next_power_of_2(layer.count),
        )  # fmt: skip
        return chosen, shares

    def dispatch(
        self, ops: EagerOps, x: Tensor, chosen: Tensor, shares: Tensor, layer: Experts
    ) -> tuple[Tensor, ExpertRoutes]:
        """The rows stay where they are."""
        routes = ExpertRoutes(chosen.new_empty(layer.count, len(x)), chosen.new_empty(layer.count), shares)
        _gather_members[(layer.count,)](
            members=routes.members, counts=routes.counts, chosen=chosen, tokens=len(x), TOP_K=layer.top_k, PAIRS=1024
        )
        return x, routes

    def compute(self, ops: EagerOps, rows: Tensor, routes: ExpertRoutes, layer: Experts) -> Tensor:
        inner = ops.multiply(rows, layer.up, routes._replace(shares=None), rows=len(rows) * layer.top_k)
        return activate(ops.multiply(activate(inner, layer.up), layer.down, routes), layer.down)

    def combine(self, ops: EagerOps, results: Tensor, shares: Tensor, routes: ExpertRoutes) -> Tensor:
        """The last product has applied the shares."""
        (tokens, top_k), width = shares.shape, results.shape[1]
        out = results.new_empty(tokens, width)
        _combine[tokens, triton.cdiv(width, 1024)](out=out, parts=results, SIZE=width, TOP_K=top_k, COLUMNS=1024)
        return out


@triton.jit
def _route(
    chosen, shares, logits, bias, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    experts = tl.arange(0, WIDTH)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, other=-float("inf")).to(tl.float32)
    if SIGMOID:
        odds = 1 / (1 + tl.exp(-scores))
    else:
        odds = tl.exp(scores - tl.max(scores, 0))
        odds /= tl.sum(odds, 0)
    # A row of NaN must still choose distinct experts, or their lists of members would overflow.
    ranks = tl.where(odds >= 0, odds, 0.0)
    if bias is not None:
        ranks += tl.load(bias + experts, experts < EXPERTS, other=0.0)
    ranks = tl.where(experts < EXPERTS, ranks, -float("inf"))
    if TOP_GROUPS < GROUPS:
        groups = experts // (EXPERTS // GROUPS)
        group_ranks = tl.full([WIDTH], -float("inf"), tl.float32)  # each expert has its group's
        for group in range(GROUPS):
            own = tl.where(groups == group, ranks, -float("inf"))
            rank = tl.max(own, 0)
            if SIGMOID:
                rank += tl.max(tl.where(experts == tl.argmax(own, 0), -float("inf"), own), 0)
            group_ranks = tl.where(groups == group, rank, group_ranks)
        for _ in range(TOP_GROUPS):
            group_ranks = tl.where(
                groups == tl.argmax(group_ranks, 0) // (EXPERTS // GROUPS), -float("inf"), group_ranks
            )
        ranks = tl.where(group_ranks == -float("inf"), ranks, -float("inf"))
    places = tl.full([WIDTH], TOP_K, tl.int32)
    for place in range(TOP_K):
        best = experts == tl.argmax(ranks, 0)
        places = tl.where(best, place, places)
        ranks = tl.where(best, -float("inf"), ranks)
    taken = places < TOP_K
    if NORMALIZE:
        odds /= tl.sum(tl.where(taken, odds, 0.0), 0) + 1e-20
    tl.store(chosen + token * TOP_K + places, experts, taken)
    tl.store(shares + token * TOP_K + places, odds, taken)


@triton.jit(do_not_specialize=["tokens"])
def _gather_members(members, counts, chosen, tokens, TOP_K: tl.constexpr, PAIRS: tl.constexpr):
    expert = tl.program_id(0)
    count = tl.full([], 0, tl.int32)
    for begin in range(0, tokens * TOP_K, PAIRS):
        pairs = begin + tl.arange(0, PAIRS)
        mine = tl.load(chosen + pairs, pairs < tokens * TOP_K, other=-1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pairs, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def _combine(out, parts, SIZE: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds each token's pairs, in the order of its choices."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0.0, tl.float32)
    for choice in range(TOP_K):
        total += tl.load(parts + (token * TOP_K + choice) * SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, total.to(out.dtype.element_ty), columns < SIZE)
