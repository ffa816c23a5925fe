"""Host KV space: a second, larger level of the prefix cache.

A cached block that is evicted from the device moves here, and moves back when a request needs it. A preempted request
leaves its blocks in the cache, so it takes the same road, and only the blocks that others really need are copied.
"""

from collections import OrderedDict

from halimede.protocol.step import StepPlan

Key = tuple[int, bytes]
"""Of a cached page: its group, and the hash of the tokens up to its end."""


class HostSpace:
    def __init__(self, size: int) -> None:
        self._size = size
        self._touched = 0
        self._free: list[int] = []
        self._held: OrderedDict[Key, list[int]] = OrderedDict()  # each page's host blocks, the oldest page first
        self._out: dict[int, int] = {}  # host block: block
        self._in: list[tuple[int, int]] = []

    def __contains__(self, key: Key) -> bool:
        return key in self._held

    @property
    def pending(self) -> bool:
        """Whether some copies wait for the next plan."""
        return bool(self._out or self._in)

    def store(self, key: Key, blocks: list[int]) -> None:
        """Copy a page out before the next step overwrites it, dropping the oldest ones if the space is full."""
        while len(self._free) < len(blocks):
            if self._touched < self._size:
                self._free.append(self._touched)
                self._touched += 1
            elif self._held and len(blocks) <= self._size:
                self._free += self._held.popitem(last=False)[1]
            else:
                return
        self._held[key] = slots = [self._free.pop() for _ in blocks]
        self._out.update(zip(slots, blocks, strict=True))

    def withdraw(self, key: Key) -> list[int]:
        """Take a page's host blocks out of reach of `store`, until `restore` has copied them."""
        return self._held.pop(key)

    def restore(self, slots: list[int], blocks: list[int]) -> None:
        self._in += zip(slots, blocks, strict=True)

    def discard(self, key: Key) -> None:
        self._free += self._held.pop(key, ())

    def clear(self) -> None:
        for key in list(self._held):
            self.discard(key)

    def flush(self, plan: StepPlan) -> None:
        """Move the copies into a plan. Copies out run first, so a host block that it reads is free only after it."""
        if self.pending:
            plan.swap_out = [(block, slot) for slot, block in self._out.items()]
            plan.swap_in = self._in
            self._free += [slot for slot, _ in self._in]
            self._out, self._in = {}, []
