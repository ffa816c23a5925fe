"""Where each layer's keys, values and state lie in a block of the cache."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from halimede.kernels.layers import Attention, DeltaShape, Place
from halimede.kernels.memory import lazy_bytes
from halimede.protocol.cache import CacheGroup


class Runs(NamedTuple):
    """Bytes of a block: `repeats` runs of `size`, each `stride` after the last."""

    offset: int
    size: int
    repeats: int = 1
    stride: int = 0


class CacheLayout(ABC):
    """Layers take their places while the model loads. The cache itself is then a tensor of [blocks, block_bytes]."""

    name: ClassVar[str]  # back ends with the same layout can read each other's cache

    def __init__(self, groups: tuple[CacheGroup, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.groups, self.dtype, self.device = groups, dtype, device
        self.block_size = groups[0].span
        self.extras: dict[str, Runs] = {}  # what the first group's blocks hold beside the layers
        self._taken = [[0] * group.width for group in groups]  # bytes, in each block of a group's page

    @abstractmethod
    def layer_bytes(self, layer: Attention) -> int:
        """The size of one layer's keys and values in a block."""

    @abstractmethod
    def head_runs(self, layer: Attention, head: int) -> list[Runs]:
        """Where one of a layer's KV heads lies in a block."""

    @property
    def block_bytes(self) -> int:
        return max(map(max, self._taken))

    def place_attention(self, layer: Attention) -> Place:
        """The first group takes the layers whose window has no group of its own."""
        windows = {group.reach + 1: index for index, group in enumerate(self.groups) if not group.recurrent}
        return self._place(windows.get(layer.window or 0, 0), [self.layer_bytes(layer)])[0]

    def place_state(self, shape: DeltaShape) -> Tensor:
        """int32 [key heads, pieces, 2]: a piece's row of the block table, and its offset in float32s.

        The recurrent group is the last.
        """
        sizes = [4 * size for size in shape.pieces(self.groups[-1].replay)] * shape.key_heads
        places = [(place.row, place.offset // 4) for place in self._place(-1, sizes)]
        return torch.tensor(places, dtype=torch.int32).view(shape.key_heads, -1, 2).to(self.device)

    def place_extra(self, name: str, size: int) -> Runs:
        self.extras[name] = Runs(self._place(0, [size])[0].offset, size)
        return self.extras[name]

    def allocate(self, blocks: int) -> Tensor:
        if self.device.type == "cpu":
            return lazy_bytes(blocks * self.block_bytes).view(blocks, self.block_bytes)
        return torch.zeros(blocks, self.block_bytes, dtype=torch.uint8, device=self.device)

    def _place(self, group: int, sizes: Sequence[int]) -> list[Place]:
        """Each goes to the emptiest of the page's blocks."""
        taken, places = self._taken[group], []
        emptiest = sorted((offset, row) for row, offset in enumerate(taken))
        for size in sizes:
            offset, row = emptiest[0]
            taken[row] += size
            heapq.heapreplace(emptiest, (taken[row], row))
            places.append(Place(group, row, offset))
        return places
