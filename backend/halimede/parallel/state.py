"""One rank's place in a sharded model, and what the model and runner ask of its peers."""

from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass(frozen=True)
class ParallelState:
    """Which slices of the model a rank holds."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    whole_experts: bool = False  # a stage's ranks divide the experts, and not each one's columns

    @property
    def first(self) -> bool:
        return self.pp_rank == 0

    @property
    def last(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def samples(self) -> bool:
        """Whether this is the rank that holds whole logits and picks the tokens."""
        return self.last and self.tp_rank == 0

    def share(self, total: int, unit: int = 1) -> range:
        """This rank's part of `total` items, cut at multiples of `unit` and as evenly as that allows."""
        units = -(-total // unit)
        start, end = (min(total, unit * (units * rank // self.tp_size)) for rank in (self.tp_rank, self.tp_rank + 1))
        return range(start, end)


class Communicator(Protocol):
    """The other ranks of one replica. Tensors are contiguous, two-dimensional and on the rank's device."""

    summing: tuple[int, int, int] | None  # see kernels.ops.TensorParallel

    def all_reduce(self, rows: torch.Tensor) -> None:
        """Replace `rows` by the sum over this stage's ranks; on CPU, added in rank order."""

    def gather(self, part: torch.Tensor, whole: torch.Tensor | None) -> None:
        """Put the ranks' `part`s side by side, in rank order, into `whole` on tp_rank 0. Each is its rank's `share`."""

    def send(self, rows: torch.Tensor) -> None:
        """Pass activations to the same tp_rank of the next stage. `rows` may be overwritten once this returns."""

    def receive(self, rows: torch.Tensor) -> None:
        """Fill `rows` from the previous stage."""

    def exchange(self, own: bytes) -> list[bytes]:
        """What each rank of the replica gave."""

    def minimum(self, value: int) -> int:
        """The smallest value given by any rank of the replica."""
