"""Host KV space: where blocks wait while they are off the device."""

import torch
from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.config.host import available_memory
from halimede.config.layout import plan_layout
from halimede.kernels.memory import lazy_bytes
from halimede.protocol.errors import LoadError
from halimede.protocol.step import StepPlan

_SLAB_BYTES = 128 << 20  # a power of two, since torch rounds pinned allocations up to one


def count_host_blocks(config: EngineConfig, block_bytes: int) -> int:
    wanted = int(config.swap_space * 2**30)
    if 0 < wanted < block_bytes:
        raise LoadError(f"swap_space: {config.swap_space:g} GiB is less than one KV block of {block_bytes} bytes")
    room = available_memory() // 2 // len(plan_layout(config).devices) if wanted else 0
    if wanted > room:
        logger.warning("swap_space is cut to {:.2f} GiB a rank: the ranks share half of the free memory", room / 2**30)
    return min(wanted, room) // block_bytes


class HostBlocks:
    """Memory is taken a slab at a time, when first needed. Copies queue on the device in order with its steps."""

    def __init__(self, cache: torch.Tensor) -> None:
        self._cache = cache
        self._per_slab = max(_SLAB_BYTES // cache.shape[1], 1)
        self._slabs: dict[int, torch.Tensor] = {}

    def move(self, plan: StepPlan) -> None:
        for block, slot in plan.swap_out:
            self._slot(slot).copy_(self._cache[block], non_blocking=True)
        for slot, block in plan.swap_in:
            self._cache[block].copy_(self._slot(slot), non_blocking=True)

    def _slot(self, slot: int) -> torch.Tensor:
        slab, row = divmod(slot, self._per_slab)
        if slab not in self._slabs:
            size, on_cpu = self._per_slab * self._cache.shape[1], self._cache.device.type == "cpu"
            memory = lazy_bytes(size) if on_cpu else torch.empty(size, dtype=torch.uint8, pin_memory=True)
            self._slabs[slab] = memory.view(self._per_slab, -1)
        return self._slabs[slab][row]
