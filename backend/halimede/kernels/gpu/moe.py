"""A mixture of experts in four launches: routing, the two products, and the sum. Each tile finds its own expert."""

# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.gpu.linear.tiled import ExpertRoutes
from halimede.kernels.moe import Experts, MoeMethod

_MOST_EXPERTS, _COLUMNS = 1 << 14, 1024


class GpuMoe(MoeMethod[EagerOps, Tensor, ExpertRoutes]):
    def __init__(self, device: torch.device) -> None:
        self._counts = torch.zeros(_MOST_EXPERTS, dtype=torch.int32, device=device)  # `combine` sets them back to zero
        self._routes: list[ExpertRoutes] = []  # between `route` and `dispatch`

    def __call__(self, ops: EagerOps, x: Tensor, router_logits: Tensor, layer: Experts) -> Tensor:
        try:
            return super().__call__(ops, x, router_logits, layer)
        except BaseException:
            self._counts.zero_()
            raise

    def route(self, ops: EagerOps, logits: Tensor, layer: Experts) -> tuple[Tensor, Tensor]:
        """It lists each expert's members too. Experts go by their numbers on this rank, and others' by `held`."""
        chosen = logits.new_empty(len(logits), layer.top_k, dtype=torch.int32)
        shares = torch.empty_like(chosen, dtype=torch.float32)
        routes = ExpertRoutes(chosen, chosen.new_empty(layer.held, len(logits)), self._counts[: layer.held])
        _route[(len(logits),)](
            **routes._asdict(), shares=shares, logits=logits, bias=layer.bias, gains=layer.gains, EXPERTS=layer.count,
            TOP_K=layer.top_k, NORMALIZE=layer.normalize, SIGMOID=layer.sigmoid, GROUPS=layer.groups,
            TOP_GROUPS=layer.top_groups, WIDTH=triton.next_power_of_2(layer.count), FIRST=layer.first, HELD=layer.held,
            ROOT_SOFTPLUS=layer.root_softplus, by_token=layer.by_token, ids=ops.batch.token_ids, num_warps=1,
        )  # fmt: skip
        self._routes.append(routes)
        return chosen, shares

    def dispatch(
        self, ops: EagerOps, x: Tensor, chosen: Tensor, shares: Tensor, layer: Experts
    ) -> tuple[Tensor, ExpertRoutes]:
        """The rows stay where they are."""
        return x, self._routes.pop()

    def compute(self, ops: EagerOps, rows: Tensor, routes: ExpertRoutes, layer: Experts) -> Tensor:
        inner = ops.multiply(rows, layer.up, routes, rows=routes.chosen.numel(), activates=True)
        return ops.multiply(inner, layer.down, routes, activates=True)

    def combine(self, ops: EagerOps, results: Tensor, shares: Tensor, routes: ExpertRoutes) -> Tensor:
        (tokens, top_k), width = shares.shape, results.shape[1]
        out = results.new_empty(tokens, width)
        _combine[tokens, triton.cdiv(width, _COLUMNS)](
            out=out, parts=results, shares=shares, chosen=routes.chosen, counts=routes.counts, SIZE=width, TOP_K=top_k,
            HELD=len(routes.counts), COLUMNS=_COLUMNS,
        )  # fmt: skip
        return out


@triton.jit
def _route(
    chosen, members, counts, shares, logits, bias, gains, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, WIDTH: tl.constexpr,
    FIRST: tl.constexpr, HELD: tl.constexpr, ROOT_SOFTPLUS: tl.constexpr, by_token, ids,
):  # fmt: skip
    token = tl.program_id(0)
    experts = tl.arange(0, WIDTH)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, other=-float("inf")).to(tl.float32)
    if ROOT_SOFTPLUS:
        small = tl.exp(-tl.abs(scores))
        odds = tl.sqrt(tl.maximum(scores, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small)))
    elif SIGMOID:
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
        if by_token is not None:
            best = experts == tl.load(by_token + tl.maximum(tl.load(ids + token), 0) * TOP_K + place)
        else:
            best = experts == tl.argmax(ranks, 0)
        places = tl.where(best, place, places)
        ranks = tl.where(best, -float("inf"), ranks)
    taken = places < TOP_K
    if NORMALIZE:
        odds /= tl.sum(tl.where(taken, odds, 0.0), 0) + 1e-20
    if gains is not None:
        odds *= tl.load(gains + experts, taken, other=0.0)
    own = experts - FIRST
    held = taken & (own >= 0) & (own < HELD)
    tl.store(chosen + token * TOP_K + places, tl.where(held, own, HELD), taken)
    tl.store(shares + token * TOP_K + places, odds, taken)
    earlier = tl.atomic_add(counts + own, 1, held, sem="relaxed")
    tl.store(members + own * tl.num_programs(0) + earlier, token * TOP_K + places, held)


@triton.jit
def _combine(
    out, parts, shares, chosen, counts, SIZE: tl.constexpr, TOP_K: tl.constexpr, HELD: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Adds each token's pairs, in the order of its choices."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(chosen + pair)
        part = tl.load(parts + pair * SIZE + columns, columns < tl.where(expert < HELD, SIZE, 0), other=0.0)
        total += part.to(tl.float32) * tl.load(shares + pair)
        tl.store(counts + expert, 0, (tl.program_id(1) == 0) & (expert < HELD))
    tl.store(out + token * SIZE + columns, total.to(out.dtype.element_ty), columns < SIZE)
