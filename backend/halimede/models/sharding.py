"""Which heads, MLP columns and layers a rank holds. Sizes need not divide evenly."""

from collections.abc import Sequence
from itertools import pairwise

from halimede.kernels.weights.formats import GROUP
from halimede.parallel.state import ParallelState
from halimede.protocol.errors import LoadError


def head_shares(parallel: ParallelState, heads: int, kv_heads: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. Where ranks outnumber KV heads, several hold one and split its queries."""
    group = heads // kv_heads
    if parallel.tp_size <= kv_heads:
        kv = parallel.share(kv_heads)
        return range(kv.start * group, kv.stop * group), kv
    owners = [rank * kv_heads // parallel.tp_size for rank in range(parallel.tp_size)]
    head = owners[parallel.tp_rank]
    part = ParallelState(parallel.tp_rank - owners.index(head), owners.count(head)).share(group)
    return range(head * group + part.start, head * group + part.stop), range(head, head + 1)


def scaled(heads: range, dim: int, first: int = 0) -> range:
    """The columns of these heads."""
    return range(first + heads.start * dim, first + heads.stop * dim)


def column_share(parallel: ParallelState, columns: int, unit: int = GROUP) -> range:
    """Cut between blocks of scales where there are enough, so that every layout has the same quantized weights."""
    return parallel.share(
        columns, next(size for size in (unit, GROUP, 1) if size == 1 or columns >= size * parallel.tp_size)
    )


def expert_shares(parallel: ParallelState, experts: int, columns: int, unit: int) -> tuple[range, range]:
    """A rank's experts, and its columns of each."""
    if not parallel.whole_experts:
        return range(experts), column_share(parallel, columns, unit)
    if parallel.tp_size > experts:
        raise LoadError(f"enable_expert_parallel: {parallel.tp_size} ranks are too many for {experts} experts")
    return parallel.share(experts), range(columns)


def stage_layers(parallel: ParallelState, layers: int, head_cost: float, starts: Sequence[int]) -> range:
    """A stage's layers, at least one. The last stage also runs the output head, which costs `head_cost` layers.

    A stage begins at the nearest of `starts` that leaves one for each of the others.
    """
    stages = parallel.pp_size
    if stages == 1:
        return range(layers)
    last = min(max(round((layers + head_cost) / stages - head_cost), 1), layers - stages + 1)
    cuts = [0]
    for stage in range(1, stages):
        free = [start for start in starts[: len(starts) - (stages - 1 - stage)] if start > cuts[-1]]
        even = (layers - last) * stage // (stages - 1)
        cuts.append(min(free, key=lambda start: abs(start - even)))
    return range(*list(pairwise([*cuts, layers]))[parallel.pp_rank])
