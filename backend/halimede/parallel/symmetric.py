"""torch's all-reduce over symmetric memory, as a rival to NCCL's for small messages. It has not run on a card.

It is the two-shot kind: one rank adds each element, so all ranks get the same bits.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from loguru import logger
from torch import Tensor

_SIZES = (16 << 10, 128 << 10, 1 << 20, 4 << 20)  # bytes
_REPEATS = 20


class SymmetricSum:
    """Every rank of the group must make one. It serves the sizes up to which it was right, and faster than NCCL."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, by_all: Callable[[int], int]) -> None:
        """`by_all` gives the least of all ranks' values."""
        self._group, self._limit = group, 0
        if not (by_all(self._passes(partial(self._allocate, device))) and by_all(self._passes(self._meet))):
            return
        for size in _SIZES:
            rows = (torch.arange(size // 2, device=device) % 13 + group.rank()).to(torch.bfloat16)
            if not by_all(self._passes(partial(self._is_better, rows))):
                break
            self._limit = size
        logger.info("All-reduces of up to {} KiB go through symmetric memory", self._limit >> 10)

    def takes(self, rows: Tensor) -> bool:
        return rows.dtype == torch.bfloat16 and 0 < rows.nbytes <= self._limit and rows.nbytes % 16 == 0

    def __call__(self, rows: Tensor) -> None:
        shared = self._buffer[: rows.numel()]
        shared.view_as(rows).copy_(rows)
        torch.ops.symm_mem.two_shot_all_reduce_(shared, "sum", self._group.group_name)
        rows.copy_(shared.view_as(rows))

    def _allocate(self, device: torch.device) -> bool:
        from torch.distributed import _symmetric_memory

        self._buffer = _symmetric_memory.empty(_SIZES[-1] // 2, dtype=torch.bfloat16, device=device)
        return self._group.size() in (2, 4, 8)

    def _meet(self) -> bool:
        from torch.distributed import _symmetric_memory

        return _symmetric_memory.rendezvous(self._buffer, self._group.group_name) is not None

    def _is_better(self, rows: Tensor) -> bool:
        """The rows are small whole numbers, so both sums are exact."""
        ours, theirs, usual = rows.clone(), rows.clone(), partial(dist.all_reduce, group=self._group)
        self(ours)
        usual(theirs)
        right = torch.equal(ours, theirs)
        return (_milliseconds(self, ours) < _milliseconds(usual, theirs)) and right

    def _passes(self, step: Callable[[], bool]) -> bool:
        try:
            return step()
        except (ImportError, AttributeError, RuntimeError) as error:
            logger.info("Symmetric memory is not used: {}", str(error)[:300])
            return False


def _milliseconds(add_up: Callable[[Tensor], object], rows: Tensor) -> float:
    """From a graph, as in a step. The first replay brings the ranks into step."""
    graph, before, after = torch.cuda.CUDAGraph(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_REPEATS):
            add_up(rows)
    graph.replay()
    before.record()
    graph.replay()
    after.record()
    after.synchronize()
    return before.elapsed_time(after)
