"""Memory for weights and for large buffers."""

import contextlib
import math
import mmap
import sys
from collections.abc import Sequence

import torch

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 1 << 30


def lazy_tensor(shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> torch.Tensor:
    return lazy_bytes(math.prod(shape) * dtype.itemsize, huge_pages).view(dtype).view(*shape)


def lazy_bytes(size: int, huge_pages: bool = True) -> torch.Tensor:
    """Zeroed bytes of the host, which cost nothing until they are touched.

    With huge pages, a pass over them seldom misses the TLB, but a touch commits 2 MB.
    """
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


class WeightMemory:
    """Where weights go, and how many bytes they take. `dtype` is that of the activations."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.bytes = device, dtype, 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        return torch.empty(*shape, dtype=dtype, device=self.device)

    def give_back(self, last: torch.Tensor) -> None:
        """Undoes the latest `take`."""
        self.bytes -= last.nbytes

    def copy(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.take(values.shape, dtype or values.dtype).copy_(values)


class WeightArena(WeightMemory):
    """Hands out huge pages in order, so that a step reads its weights as one stream."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._arena, self._used = torch.empty(0, dtype=torch.uint8), 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size, start = math.prod(shape) * dtype.itemsize, self._used + -self._used % 64
        if start + size > len(self._arena):
            self._arena, start = lazy_bytes(max(size, _ARENA_BYTES)), 0
        self._used = start + size
        self.bytes += size
        return self._arena[start : self._used].view(dtype).view(*shape)

    def give_back(self, last: torch.Tensor) -> None:
        super().give_back(last)
        self._used -= last.nbytes
