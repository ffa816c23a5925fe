"""Chooses what runs a checkpoint: a native family on our kernels, or transformers' code."""

from typing import Protocol

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import Layout
from halimede.models.registry import check_layout, check_supported, is_native
from halimede.models.weights import weight_files
from halimede.parallel.group import Peers, Place
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Executor
from halimede.runner.runner import Runner


class Rank(Executor, Protocol):
    place: Place


def needs_ranks(config: EngineConfig, checkpoint: Checkpoint, layout: Layout) -> bool:
    """Whether the layout takes a process for each rank. Refuses one that cannot work, and reads no weights."""
    tp, pp = config.tensor_parallel_size, config.pipeline_parallel_size
    if not layout.sharded:
        return False
    if is_native(config, checkpoint):
        check_layout(checkpoint, tp, pp)
        return True
    check_supported(checkpoint)
    if tp * pp > 1 and (layout.nnodes > 1 or config.data_parallel_size > 1):
        raise checkpoint.refusal(
            "on transformers' code, one process spreads it over its devices, so tensor or pipeline parallelism "
            "cannot be combined with nnodes or data_parallel_size"
        )
    return tp * pp == 1


def open_runner(
    config: EngineConfig,
    checkpoint: Checkpoint,
    place: Place = Place(),  # noqa: B008 (it is frozen)
    peers: Peers | None = None,
    device_index: int = 0,
    promised: int = 0,
) -> Rank:
    check_supported(checkpoint)
    if config.load_format == "safetensors" and any(file.suffix == ".bin" for file in weight_files(checkpoint.path)):
        raise LoadError(f"load_format: safetensors was asked for, but {checkpoint.path} has .bin files")
    if is_native(config, checkpoint):
        return Runner(config, checkpoint, place, peers, device_index, promised)

    from halimede.runner.general.runner import GeneralRunner  # transformers takes seconds to import

    return GeneralRunner(config, checkpoint, device_index, promised)
