"""Shares the engine among tenants, by their weights.

Of equal priorities, the next sequence to start is that of the tenant with the fewest running for its weight. Between
tenants with equally few, it is that of the one which has had the fewest prompt tokens for its weight.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halimede.engine.sequence import Sequence


@dataclass(eq=False, slots=True)
class Share:
    """One tenant's, for as long as it has an open sequence."""

    weight: float = 1.0
    served: float = 0.0  # prompt tokens over the weight
    open: int = 0
    running: "set[Sequence]" = field(default_factory=set)
    waiting: "list[Sequence]" = field(default_factory=list)  # for any replica; sorted, the most urgent first

    def load(self, more: int = 0) -> float:
        return (len(self.running) + more) / self.weight


def rank(seq: "Sequence") -> tuple[float, ...]:
    """The lowest starts first. Within a tenant, this is the sequences' own order."""
    return seq.priority, seq.share.load(), seq.share.served, seq.turn, seq.id


def victim_among(running: "list[Sequence]") -> "Sequence":
    """The one to preempt: of the worst priority, the last of the tenant that has the most for its weight."""
    return max(running, key=lambda seq: (seq.priority, seq.share.load(), seq.turn, seq.id))


class Shares:
    """The tenants that have open sequences, and those sequences that wait for any replica. The queue locks it."""

    def __init__(self) -> None:
        self._by_name: dict[str, Share] = {}
        self.waiting = 0

    @property
    def several(self) -> bool:
        return len(self._by_name) > 1

    def has_room(self, seq: "Sequence", capacity: int) -> bool:
        """Whether a queue that is full has too few of this tenant's sequences to refuse it."""
        own = self._by_name.get(seq.tenant.name)
        others = sum(share.weight for share in self._by_name.values() if share is not own)
        part = capacity * seq.tenant.weight / (seq.tenant.weight + others)
        return bool(others) and len(own.waiting if own else ()) < part

    def join(self, seq: "Sequence") -> None:
        """A tenant that has been idle has no credit from that time."""
        if (share := self._by_name.get(seq.tenant.name)) is None:
            served = min((other.served for other in self._by_name.values()), default=0.0)
            share = self._by_name[seq.tenant.name] = Share(served=served)
        seq.share, share.weight = share, seq.tenant.weight
        share.open += 1

    def leave(self, seq: "Sequence") -> None:
        seq.share.running.discard(seq)
        seq.share.open -= 1
        if not seq.share.open:
            del self._by_name[seq.tenant.name]

    def add(self, seq: "Sequence") -> None:
        bisect.insort(seq.share.waiting, seq)
        self.waiting += 1

    def remove(self, seq: "Sequence") -> bool:
        found = remove_sorted(seq.share.waiting, seq)
        self.waiting -= found
        return found

    def first(self, *others: "Sequence") -> "Sequence | None":
        heads: Iterable[Sequence] = (share.waiting[0] for share in self._by_name.values() if share.waiting)
        return min((*heads, *others), key=rank, default=None)

    def take_all(self) -> "list[Sequence]":
        seqs = [seq for share in self._by_name.values() for seq in share.waiting]
        for share in self._by_name.values():
            share.waiting.clear()
        self.waiting = 0
        return seqs


def remove_sorted(seqs: "list[Sequence]", seq: "Sequence") -> bool:
    """Whether it was there."""
    index = bisect.bisect_left(seqs, seq)
    if found := index < len(seqs) and seqs[index] is seq:
        del seqs[index]
    return found
