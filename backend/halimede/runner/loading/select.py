"""Chooses what runs a checkpoint: a native family on our kernels, or transformers' code."""

from halimede.config.checkpoint import Checkpoint, rope_settings
from halimede.config.engine import EngineConfig
from halimede.config.layout import Layout
from halimede.config.lora import lora_limits
from halimede.config.quantization import check_quantization
from halimede.kernels.memory import WeightMemory
from halimede.models.registry import check_layout, check_supported, is_native
from halimede.models.rope import check_rope_type
from halimede.models.weights.files import weight_files
from halimede.protocol.errors import LoadError
from halimede.runner.loading.native import load_native
from halimede.runner.model import Model, Rank


def check_loadable(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """Refuses what the small files show to be wrong, so that no weights need be downloaded to find that out."""
    check_supported(checkpoint)
    check_quantization(config, checkpoint)
    if is_native(config, checkpoint):
        check_layout(checkpoint, config.tensor_parallel_size, config.pipeline_parallel_size)
        check_rope_type(rope_settings(checkpoint.text_config))
        return
    features = {
        "kv_transfer_config": config.kv_transfer_config,
        "LoRA": lora_limits(config, checkpoint),
        "pooling": checkpoint.pooling,
        "batch_invariant": config.batch_invariant,
    }
    wanted = [name for name, value in features.items() if value]
    if wanted:
        raise LoadError(f"{wanted[0]}: needs a native family, and this model would run on transformers' code")

    from halimede.runner.transformers_backend.loading import read_settings  # transformers takes seconds to import

    read_settings(config, checkpoint)


def needs_ranks(config: EngineConfig, checkpoint: Checkpoint, layout: Layout, isolate: bool = False) -> bool:
    """Whether the layout takes a process for each rank. Refuses one that cannot work, and reads no weights.

    With `isolate`, even a single rank gets one.
    """
    tp, pp = config.tensor_parallel_size, config.pipeline_parallel_size
    if not layout.sharded:
        return isolate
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


def load_model(config: EngineConfig, checkpoint: Checkpoint, rank: Rank, reused: WeightMemory | None = None) -> Model:
    """The first of loading's three steps. A native family packs its weights into the memory that is `reused`."""
    check_supported(checkpoint)
    check_quantization(config, checkpoint)
    folder = checkpoint.weights_path
    if config.load_format == "safetensors" and any(file.suffix == ".bin" for file in weight_files(folder)):
        raise LoadError(f"load_format: safetensors was asked for, but {folder} has .bin files")
    if is_native(config, checkpoint):
        return load_native(config, checkpoint, rank, reused=reused)

    from halimede.runner.transformers_backend.model import TransformersModel  # transformers takes seconds to import

    return TransformersModel(config, checkpoint, rank)
