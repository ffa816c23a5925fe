"""Host KV space: a second, larger level of the prefix cache.

A cached block that is evicted from the device moves here, and moves back when a request needs it. A preempted request
leaves its blocks in the cache, so it takes the same road, and only the blocks that others really need are copied.
"""

from collections import OrderedDict
from collections.abc import Hashable

from halimede.protocol.step import StepPlan


class HostSpace:
    def __init__(self, size: int) -> None:
        self._size = size
        self._touched = 0
        self._free: list[int] = []
        self._held: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()  # key: (name, host block), oldest first
        self._out: dict[int, int] = {}  # host block: block
        self._in: list[tuple[int, int]] = []

    def name(self, key: Hashable) -> int | None:
        """The name of the prefix that is held under this key."""
        held = self._held.get(key)
        return held[0] if held else None

    def store(self, key: Hashable, name: int, block: int) -> None:
        """Copy a block out before the next step overwrites it, dropping the oldest one if the space is full."""
        if self._free:
            slot = self._free.pop()
        elif self._touched < self._size:
            slot, self._touched = self._touched, self._touched + 1
        elif self._held:
            slot = self._held.popitem(last=False)[1][1]
        else:
            return
        self._held[key] = name, slot
        self._out[slot] = block

    def withdraw(self, key: Hashable) -> int:
        """Take a host block out of reach of `store`, until `restore` has copied it."""
        return self._held.pop(key)[1]

    def restore(self, slot: int, block: int) -> None:
        self._in.append((slot, block))

    def discard(self, key: Hashable) -> None:
        self._free.append(self.withdraw(key))

    def flush(self, plan: StepPlan) -> None:
        """Move the copies into a plan. Copies out run first, so a host block that it reads is free only after it."""
        if self._out or self._in:
            plan.swap_out = [(block, slot) for slot, block in self._out.items()]
            plan.swap_in = self._in
            self._free += [slot for slot, _ in self._in]
            self._out, self._in = {}, []
