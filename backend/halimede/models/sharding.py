"""Which heads, MLP columns and layers a rank holds. Sizes need not divide evenly."""

from itertools import pairwise

from halimede.kernels.interface import GROUP
from halimede.parallel.group import Place


def head_shares(place: Place, heads: int, kv_heads: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. Where ranks outnumber KV heads, several hold one and split its queries."""
    group = heads // kv_heads
    if place.tp_size <= kv_heads:
        kv = place.share(kv_heads)
        return range(kv.start * group, kv.stop * group), kv
    owners = [rank * kv_heads // place.tp_size for rank in range(place.tp_size)]
    head = owners[place.tp_rank]
    part = Place(place.tp_rank - owners.index(head), owners.count(head)).share(group)
    return range(head * group + part.start, head * group + part.stop), range(head, head + 1)


def column_share(place: Place, columns: int) -> range:
    """Cut between int8 groups where there are enough, so that every layout quantizes to the same weights."""
    return place.share(columns, GROUP if columns >= GROUP * place.tp_size else 1)


def stage_layers(place: Place, layers: int, head_cost: float) -> range:
    """A stage's layers, at least one. The last stage also runs the output head, which costs `head_cost` layers."""
    if place.stages == 1:
        return range(layers)
    last = min(max(round((layers + head_cost) / place.stages - head_cost), 1), layers - place.stages + 1)
    cuts = [(layers - last) * stage // (place.stages - 1) for stage in range(place.stages)]
    return range(*list(pairwise([*cuts, layers]))[place.stage])
