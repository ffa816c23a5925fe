"""The defaults that depend on the device. EngineConfig's own suit a CPU."""

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.devices import find_devices
from halimede.config.engine import EngineConfig
from halimede.config.layout import Layout

_LARGE_BYTES = 70 << 30
_SLOT_TOKENS = 1 << 26  # all slots together: at four bytes a token, 256 MiB of the device


def accelerator(config: EngineConfig) -> str | None:
    """The torch device type that these settings run on, unless that is the CPU."""
    kind, _ = find_devices("cpu" if (config.device, config.kernels) == ("auto", "cpu") else config.device)
    return None if kind == "cpu" else kind


def with_device_defaults(config: EngineConfig, checkpoint: Checkpoint, layout: Layout) -> EngineConfig:
    """Cards of several sizes may serve one model from several machines, so there the size does not count."""
    if (kind := accelerator(config)) is None:
        return config
    module, defaults = torch.get_device_module(kind), {"max_num_batched_tokens": 2048}
    sizes = [module.get_device_properties(index).total_memory for index in range(module.device_count())]
    if layout.nnodes == 1 and min(sizes) >= _LARGE_BYTES:
        sequences = min(max(_SLOT_TOKENS // checkpoint.max_model_len, 256), 1024)
        defaults = {"max_num_batched_tokens": 8192, "max_num_seqs": sequences}
    return config.model_copy(update={name: defaults[name] for name in defaults.keys() - config.model_fields_set})
