"""A matrix's second term: x @ A.T @ B.T, where each row takes the A and B of its own adapter's slot.

DoRA also rescales each output of the first term. So a row's result is y * gain + offset + x @ A.T @ B.T, where y is
the product with its bias. The offset takes the gain off the bias again.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from halimede.kernels.weights.formats import LazyWeight, Origin

RANKS = 16
"""Kernels take ranks in runs of this many."""

COLUMNS = 256
"""The most outputs in one task."""

Pair = tuple[Tensor, Tensor]
"""A [rank, inputs] and B [outputs, rank]."""


class Update(NamedTuple):
    a: Tensor
    b: Tensor
    gains: Tensor | None = None  # [outputs]


class AdapterRoom(NamedTuple):
    slots: int
    rank: int


class Lora:
    """Room for one matrix's adapters. A fused matrix has a part for each name, with an A of its own.

    With `by_head`, each weight is a part, and reads its own run of the inputs.
    """

    def __init__(
        self, weights: Sequence[LazyWeight], by_head: bool, room: AdapterRoom, device: torch.device, dtype: torch.dtype
    ) -> None:
        origins = [origin for weight in weights for origin in weight.origins]
        runs = groupby(enumerate(origins), lambda each: each[0] if by_head else each[1].name)
        self.parts: list[list[Origin]] = [[origin for _, origin in run] for _, run in runs]
        sizes = (sum(len(each.columns if each.flipped else each.rows) for each in part) for part in self.parts)
        self.bounds = list(accumulate(sizes, initial=0))  # of the parts' outputs
        self.base, self.inputs, self.rank = weights[0], weights[0].shape[1], room.rank + -room.rank % RANKS
        self.shift = self.inputs * by_head  # from one part's inputs to the next
        self.used: set[int] = set()  # slots whose adapter has this matrix
        self.ranks = torch.zeros(room.slots, len(self.parts), dtype=torch.int32, device=device)
        self.tasks = column_tasks(self.bounds).to(device, torch.int32)
        self.a, self.b = self.allocate(room.slots, device, dtype)
        self.bias: Tensor | None = None  # the matrix's, on the host
        self.gains = torch.ones(room.slots, self.bounds[-1], device=device)
        self.offsets = torch.zeros_like(self.gains)

    def allocate(self, slots: int, device: torch.device, dtype: torch.dtype) -> Pair:
        a = torch.zeros(slots, len(self.parts), self.rank, self.inputs, dtype=dtype, device=device)
        b = torch.zeros(slots, self.bounds[-1], self.rank, dtype=dtype, device=device)
        return a, b

    def store(self, slot: int, pairs: Sequence[Update | None]) -> None:
        """Put an adapter in a slot that no row has. A part that it lacks has the rank 0."""
        if slot not in self.used and not any(pairs):
            return
        for index, pair in enumerate(pairs):
            outputs = self.bounds[index + 1] - self.bounds[index]
            a, b = torch.zeros(self.rank, self.inputs), torch.zeros(outputs, self.rank)
            own, gains = slice(*self.bounds[index : index + 2]), torch.ones(outputs)
            if pair:
                gains = gains if pair.gains is None else pair.gains
                a[: len(pair.a)], b[:, : len(pair.a)] = pair.a, pair.b * gains[:, None]
            self.write(slot, index, a, b)
            self.gains[slot, own] = gains
            self.offsets[slot, own] = 0 if self.bias is None else (1 - gains) * self.bias[own]
        self.ranks[slot] = torch.tensor([len(pair.a) if pair else 0 for pair in pairs], dtype=torch.int32)
        self.used = self.used | {slot} if any(pairs) else self.used - {slot}  # a step may be reading the old set

    def write(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        self.a[slot, part], self.b[slot, self.bounds[part] : self.bounds[part + 1]] = a, b


def column_tasks(bounds: Sequence[int]) -> Tensor:
    """[tasks, 3]: a part, and the start and the end of some of its outputs."""
    spans = enumerate(pairwise(bounds))
    return torch.tensor(
        [(i, at, min(at + COLUMNS, end)) for i, (start, end) in spans for at in range(start, end, COLUMNS)]
    )
