"""Sorts a model's layers into cache groups. Every rank comes to the same answer, since it looks at the whole model.

A block holds `block_size` tokens of the layers that keep everything. A page of another group takes as many such blocks
as its layers fill, so one pool serves them all with little waste.
"""

import math

from halimede.config.engine import EngineConfig
from halimede.config.speculation import read_speculation
from halimede.kernels.layers import DeltaShape
from halimede.models.config import ModelConfig
from halimede.protocol.cache import CacheGroup

_CHECKPOINT_COST = 4  # a recurrent state is kept so seldom that it takes at most this many times the KV cache
_LONGEST_INTERVAL = 1024  # tokens; a prefix hit loses up to this many


def cache_groups(model: ModelConfig, config: EngineConfig, length: int, itemsize: int) -> tuple[CacheGroup, ...]:
    """For sequences of up to `length` tokens, and a KV cache with `itemsize` bytes to a value."""
    full, speculation = CacheGroup.full(config.block_size, length), read_speculation(config)
    attending = [layer for layer in range(model.num_hidden_layers) if not model.recurrent(layer)]
    windows = [size for size in map(model.window, attending) if size and size < length]
    keeping, groups = len(attending) - len(windows), [full]
    if windows and model.window_blocks:
        return full, full._replace(width=model.window_blocks, reach=windows[0] - 1)
    if windows and not keeping and not speculation.draft:  # a draft model's cache follows the first group's blocks
        return (full._replace(reach=windows[0] - 1),)
    if keeping and 2 * len(windows) > keeping:
        sizes = {layer: math.prod(model.kv_shape(layer)) for layer in attending}
        sliding = sum(size for layer, size in sizes.items() if (model.window(layer) or length) < length)
        groups.append(full._replace(width=-(-sliding // (sum(sizes.values()) - sliding)), reach=windows[0] - 1))
    if recurrent := model.num_hidden_layers - len(attending):
        replay, ranks = speculation.tokens + 1 if speculation.tokens else 0, config.tensor_parallel_size
        kv_values, shape, span = 2 * max(keeping, 1) * model.head_dim, model.delta_shape, config.block_size
        whole = recurrent * shape.key_heads * _state_bytes(shape, 0)
        while whole > _CHECKPOINT_COST * span * 2 * kv_values * model.num_key_value_heads and span < _LONGEST_INTERVAL:
            span *= 2
        state = recurrent * -(-shape.key_heads // ranks) * _state_bytes(shape, replay)
        block = config.block_size * kv_values * -(-model.num_key_value_heads // ranks) * itemsize
        piece = 4 * max(shape.pieces(replay))  # a page's blocks fill to within one piece of each other
        width = -(-state // max(block - piece, piece))
        groups.append(CacheGroup(span, -(-length // span), width, reach=1, recurrent=True, replay=replay))
    return tuple(groups)


def _state_bytes(shape: DeltaShape, replay: int) -> int:
    return 4 * sum(shape.pieces(replay))
