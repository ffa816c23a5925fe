"""Whether a model can be loaded beside what is running. It is a program, so that it leaves no context on a device."""

import sys

import torch

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.host import available_memory
from halimede.config.layout import plan_layout
from halimede.config.speculation import with_verifier
from halimede.llm.assemble import check_settings
from halimede.llm.inspection import FITTING_TOKENS
from halimede.protocol.errors import LoadError
from halimede.runner.loading.defaults import accelerator
from halimede.runner.loading.survey import survey


def check_fit(config: EngineConfig) -> None:
    """Raises LoadError. It reads only the model's small files."""
    check_settings(config := with_verifier(config))
    checkpoint = open_checkpoint(config, weights=False)
    about, ranks = survey(config, checkpoint), config.ranks
    cache = about.cache_bytes(min(checkpoint.max_model_len, FITTING_TOKENS))
    needed = about.weight_bytes + (ranks * config.kv_cache_memory_bytes if config.kv_cache_memory_bytes else cache)
    if (kind := accelerator(config)) is None:
        needed, free, place = needed * config.data_parallel_size, available_memory(), "memory"
        advice = "quantize it, or restart the server"
    else:
        devices = plan_layout(config).devices.values()
        needed, free = needed // ranks, min(torch.get_device_module(kind).mem_get_info(index)[0] for index in devices)
        place, advice = "each device", "give other --device-ids, or serve with --gpu-memory-utilization 0.45"
    if needed > free:
        sizes = f"the new one needs {needed / 2**30:.1f} GiB of {place}, and {free / 2**30:.1f} GiB are free"
        raise LoadError(f"both versions do not fit: {sizes}; {advice}")


def main() -> int:
    """The settings come as JSON on standard input, and a refusal goes to standard output."""
    try:
        check_fit(EngineConfig.model_validate_json(sys.stdin.read()))
    except LoadError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
