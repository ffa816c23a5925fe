"""Large host buffers that cost nothing until they are touched."""

import contextlib
import mmap
import sys

import torch

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_HUGE_PAGE = 2 << 20


def lazy_bytes(size: int, huge_pages: bool = True) -> torch.Tensor:
    """Zeroed bytes. With huge pages, a pass over them seldom misses the TLB, but a touch commits 2 MB."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]
