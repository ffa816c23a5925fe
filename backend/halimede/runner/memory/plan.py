"""The second of loading's three steps: how large the KV cache is, once the weights are in memory."""

from collections.abc import Callable
from dataclasses import dataclass

from loguru import logger

from halimede.config.engine import DEVICE_SHARE, HOST_SHARE, EngineConfig
from halimede.config.host import available_memory
from halimede.config.kv_transfer import read_transfer
from halimede.config.layout import plan_layout
from halimede.protocol.cache import CacheGroup, blocks_kept, blocks_needed
from halimede.protocol.errors import LoadError
from halimede.runner.memory.device import Room
from halimede.runner.memory.rehearsal import rehearse
from halimede.runner.memory.swap import count_host_blocks
from halimede.runner.model import Model, short_of_memory

_GRAPH_BYTES = 512 << 20  # left for a model's graphs' own pool, and for what the driver keeps of each
_LANDING_BYTES = 16 << 20  # for each thread that receives another server's blocks


@dataclass(frozen=True)
class MemoryPlan:
    """The counts are the same on all of a replica's ranks, but for `landing_blocks`."""

    blocks: int
    landing_blocks: int  # after those, for blocks that arrive from another server
    host_blocks: int
    block_bytes: int  # with the draft's


def plan_memory(config: EngineConfig, model: Model, draft: Model | None, promised: int = 0) -> MemoryPlan:
    """Every rank must call it. `promised` is the RAM that this process's other engines will take."""
    communicator, own = model.rank.communicator, model.kernels.device
    least: Callable[[int], int] = communicator.minimum if communicator else int
    least(0)  # every rank's weights are in memory before any measures what is left
    models, sizes = [model, draft] if draft else [model], dict(model.block_bytes)
    landing = _count_landing_blocks(config, sizes.get(own, 0), model.rank.parallel.tp_size)
    kept = landing * sizes.get(own, 0) + sum(_graph_bytes(each) for each in models if each.platform.graphed)
    if draft:
        sizes[own] = sizes.get(own, 0) + draft.block_bytes[own]

    def largest_steps() -> None:
        for each in models:
            rehearse(each)

    share = config.gpu_memory_utilization or DEVICE_SHARE
    with short_of_memory("the largest step", "lower max_num_batched_tokens, max_num_seqs or max_model_len"):
        rooms = {device: memory.room(share, largest_steps, kept) for device, memory in model.memory.items()}
    groups = model.kernels.batch.groups
    blocks = min(_count_blocks(config, groups, size, rooms.get(device), promised) for device, size in sizes.items())
    host_blocks = count_host_blocks(config, max(model.block_bytes.values()))
    return MemoryPlan(least(blocks), landing, least(host_blocks), max(sizes.values()))


def _graph_bytes(model: Model) -> int:
    """Graphs that hold the head have two copies of the logits, and the sampler's list."""
    rows = min(model.logit_rows, len(model.kernels.batch.lengths)) * (not model.checkpoint.pooling)
    return _GRAPH_BYTES + rows * model.checkpoint.vocab_size * (2 * model.kernels.dtype.itemsize + 4)


def _count_landing_blocks(config: EngineConfig, block_bytes: int, tp_size: int) -> int:
    """Each thread's share holds at least a block of a rank that has all the heads."""
    transfer = read_transfer(config)
    if not (transfer and transfer.consumes):
        return 0
    return transfer.workers * max(-(-_LANDING_BYTES // block_bytes), 4 * tp_size)


def _host_room(config: EngineConfig, promised: int, least: int) -> Room:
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
    return Room(available, max(allowed, min(least, most)))


def _count_blocks(
    config: EngineConfig, groups: tuple[CacheGroup, ...], block_bytes: int, room: Room | None, promised: int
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
