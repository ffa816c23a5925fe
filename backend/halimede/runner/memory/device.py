"""Measures an accelerator's memory."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch


class Room(NamedTuple):
    """The bytes that are left for a KV cache."""

    free: int
    allowed: int  # within this rank's share


class DeviceMemory:
    """Made before the weights are loaded, to tell this rank's memory from that of other programs on the device."""

    def __init__(self, device: torch.device) -> None:
        self._module, self._index = torch.get_device_module(device), device.index
        self._free_at_start = self._free()[0]

    def room(self, share: float, largest_steps: Callable[[], None], kept: int) -> Room:
        """Beside the largest step, and so many bytes that are `kept` for other uses."""
        module = self._module
        self._free()
        module.reset_peak_memory_stats(self._index)
        held = module.memory_reserved(self._index)
        largest_steps()
        needed = module.max_memory_reserved(self._index) - held + kept
        free, total = self._free()
        return Room(free - needed, min(int(total * share) - (self._free_at_start - free), free) - needed)

    def _free(self) -> tuple[int, int]:
        gc.collect()
        self._module.synchronize(self._index)
        self._module.empty_cache()
        return self._module.mem_get_info(self._index)
