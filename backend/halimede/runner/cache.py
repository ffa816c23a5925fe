"""How large the KV cache is."""

from halimede.config.engine import EngineConfig
from halimede.config.host import available_memory
from halimede.protocol.errors import LoadError


def count_blocks(config: EngineConfig, max_model_len: int, block_bytes: int) -> int:
    """The blocks that one rank can hold, once the weights are loaded."""
    available = available_memory()
    if config.num_blocks or config.kv_cache_memory_bytes:
        setting = "num_blocks" if config.num_blocks else "kv_cache_memory_bytes"
        blocks = config.num_blocks or (config.kv_cache_memory_bytes or 0) // block_bytes
        if blocks * block_bytes > available:
            raise LoadError(f"{setting}: needs {blocks * block_bytes >> 20} MiB, but {available >> 20} MiB are free")
    else:
        setting = "gpu_memory_utilization"
        ranks = config.tensor_parallel_size * config.pipeline_parallel_size * config.data_parallel_size
        affordable = int(available * config.gpu_memory_utilization / ranks) // block_bytes
        blocks = min(affordable, config.max_num_seqs * -(-max_model_len // config.block_size))
    if blocks < 1:
        raise LoadError(f"{setting}: leaves no room for one KV block of {block_bytes} bytes")
    return blocks
