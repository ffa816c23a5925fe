"""How large the KV cache is."""

import gc
from collections.abc import Callable

import torch
from loguru import logger

from halimede.config.engine import DEVICE_SHARE, HOST_SHARE, EngineConfig
from halimede.config.host import available_memory
from halimede.config.layout import plan_layout
from halimede.kernels.interface import Kernels
from halimede.kernels.memory import lazy_bytes
from halimede.protocol.cache import CacheGroup, blocks_kept, blocks_needed
from halimede.protocol.errors import LoadError

_GRAPH_BYTES = 512 << 20  # left for the graphs' own pool, and for what the driver keeps of each


class DeviceMemory:
    """Made before the weights are loaded, to tell this rank's memory from that of other programs on the device."""

    def __init__(self, device: torch.device) -> None:
        self._module, self._index = torch.get_device_module(device), device.index
        self.free_at_start = self._free()[0]

    def room(self, share: float, largest_steps: Callable[[], None], graphs: bool) -> tuple[int, int]:
        """The bytes that are left beside the largest step: in all, and within this rank's share of the device."""
        module = self._module
        self._free()
        module.reset_peak_memory_stats(self._index)
        held = module.memory_reserved(self._index)
        largest_steps()
        needed = module.max_memory_reserved(self._index) - held + _GRAPH_BYTES * graphs
        free, total = self._free()
        return free - needed, min(int(total * share) - (self.free_at_start - free), free) - needed

    def _free(self) -> tuple[int, int]:
        gc.collect()
        self._module.synchronize(self._index)
        self._module.empty_cache()
        return self._module.mem_get_info(self._index)


def _host_room(config: EngineConfig, promised: int, least: int) -> tuple[int, int]:
    """Like `DeviceMemory.room`, for the CPU ranks of this machine.

    A cache takes RAM only as it is used, so the `promised` bytes of this process's other engines still look free.
    """
    available = available_memory()
    given, ranks = config.gpu_memory_utilization, len(plan_layout(config).devices)
    share = (given or HOST_SHARE) / ranks
    allowed = int((available - promised) * share)
    if allowed < least <= available * share:
        logger.warning(
            "This process's other models have claimed the memory, so this one's KV cache holds just one sequence of "
            "max_model_len. Give each a gpu_memory_utilization or a kv_cache_memory_bytes"
        )
    most = int(available * (given or DEVICE_SHARE) / ranks)
    return available, max(allowed, min(least, most))


def count_blocks(
    config: EngineConfig,
    groups: tuple[CacheGroup, ...],
    block_bytes: int,
    room: tuple[int, int] | None = None,
    promised: int = 0,
) -> int:
    """The blocks that one rank can hold, once the weights are loaded.

    `num_blocks` counts blocks of tokens with all their layers, each of which may take several of the pool's.
    """
    length = groups[0].span * groups[0].pages
    sequence = blocks_needed(groups, length)
    sized = config.num_blocks or config.kv_cache_memory_bytes
    available, allowed = room or _host_room(config, 0 if sized else promised, sequence * block_bytes)
    if sized:
        setting = "num_blocks" if config.num_blocks else "kv_cache_memory_bytes"
        blocks = blocks_kept(groups, (config.num_blocks or 0) * config.block_size)
        blocks = blocks or (config.kv_cache_memory_bytes or 0) // block_bytes
        if blocks * block_bytes > available:
            free = max(available, 0) >> 20
            raise LoadError(f"{setting}: needs {blocks * block_bytes >> 20} MiB, but {free} MiB are free")
        advice = "raise it"
    else:
        setting = "gpu_memory_utilization"
        blocks = min(allowed // block_bytes, config.max_num_seqs * blocks_kept(groups, length))
        advice = "raise it, or lower max_num_batched_tokens or max_num_seqs"
    if blocks < (least := blocks_needed(groups, 1)):
        raise LoadError(f"{setting}: leaves no room for one KV block of {least * block_bytes} bytes; {advice}")
    return blocks


def allocate_cache(k: Kernels, blocks: int) -> None:
    if k.device.type == "cpu":
        k.cache = lazy_bytes(blocks * k.block_bytes).view(blocks, k.block_bytes)
    else:
        k.cache = torch.zeros(blocks, k.block_bytes, dtype=torch.uint8, device=k.device)
