"""Memory for weights and for large buffers."""

import contextlib
import ctypes
import gc
import math
import mmap
import sys
from collections import defaultdict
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


def return_memory(device: torch.device | None = None) -> None:
    """Gives the system what nothing uses any more. A server's collector has been told to pass over the model."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()
    trim_heap()
    if device and device.type != "cpu":
        with contextlib.suppress(RuntimeError):  # a device that has failed refuses this too
            torch.get_device_module(device).empty_cache()


def trim_heap() -> None:
    """Loading and compiling leave glibc holding memory that nothing will use again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class WeightMemory:
    """Where weights go, and how many bytes they take. `dtype` is that of the activations."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.bytes = device, dtype, 0
        self.taken: list[torch.Tensor] = []
        self._spare: dict[tuple[tuple[int, ...], torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def reuse(self, other: "WeightMemory") -> None:
        """Hands the other's tensors out again, in the same order. So a second load packs its weights in place."""
        for tensor in reversed(other.taken):
            self._spare[tensor.shape, tensor.dtype].append(tensor)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """What it holds is undefined."""
        spare = self._spare[tuple(shape), dtype]
        self.taken.append(tensor := spare.pop() if spare else self._allocate(shape, dtype))
        self.bytes += tensor.nbytes
        return tensor

    def give_back(self) -> None:
        """Undoes the latest `take`."""
        last = self.taken.pop()
        self.bytes -= last.nbytes
        self._free(last)

    def copy(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.take(values.shape, dtype or values.dtype).copy_(values)

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(*shape, dtype=dtype, device=self.device)

    def _free(self, tensor: torch.Tensor) -> None:
        self._spare[tensor.shape, tensor.dtype].append(tensor)


class WeightArena(WeightMemory):
    """Hands out huge pages in order, so that a step reads its weights as one stream."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._arena, self._used = torch.empty(0, dtype=torch.uint8), 0

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size, start = math.prod(shape) * dtype.itemsize, self._used + -self._used % 64
        if start + size > len(self._arena):
            self._arena, start = lazy_bytes(max(size, _ARENA_BYTES)), 0
        self._used = start + size
        return self._arena[start : self._used].view(dtype).view(*shape)

    def _free(self, tensor: torch.Tensor) -> None:
        if tensor.data_ptr() + tensor.nbytes == self._arena.data_ptr() + self._used:
            self._used -= tensor.nbytes
        else:
            super()._free(tensor)
