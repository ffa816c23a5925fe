"""What a model's instance_group means for the engine of one instance.

With no group, Triton makes a KIND_GPU instance on every GPU. Each is a process of its own, and becomes a replica.
"""

from collections.abc import Mapping
from typing import Any

from loguru import logger

from halimede.config.devices import find_devices
from halimede.config.engine import HOST_SHARE, EngineConfig
from halimede.config.host import cpu_count
from halimede.config.layout import plan_layout
from halimede.protocol.errors import LoadError

ONE_INSTANCE = "instance_group [{ kind: KIND_MODEL }]"


def instance_gpus(model: Mapping[str, Any]) -> list[int | None]:
    """The GPU of each instance, in a configuration as Triton has completed it."""
    groups = (
        (group["gpus"] if group["kind"] == "KIND_GPU" else [None], group["count"]) for group in model["instance_group"]
    )
    return [gpu for gpus, count in groups for gpu in gpus * count]


def for_instance(config: EngineConfig, gpus: list[int | None], own: int) -> EngineConfig:
    """The settings of the instance that Triton has put on GPU `own`."""
    if gpus == [None]:
        return config
    if None in gpus or len(set(gpus)) < len(gpus):
        raise _contradiction("makes several instances that have no GPU of their own; data_parallel_size gives replicas")
    used = list(plan_layout(config).devices.values())
    ranks = config.ranks
    if len(gpus) == 1 and (len(used) > 1 or config.device_ids):
        if own not in used and not config.device_ids:
            raise _contradiction(f"names GPU {own}, but the parallel sizes take the devices {used}")
        if used != [own]:
            logger.warning("instance_group names GPU {}, but the model uses {}: write `{}`", own, used, ONE_INSTANCE)
        return config
    if ranks > 1 or config.data_parallel_size not in (1, len(gpus)) or (config.device_ids and {*used} != {*gpus}):
        raise _contradiction(
            f"makes a replica on each of the GPUs {gpus}, but the settings ask for one engine on {used}"
        )

    settings: dict[str, Any] = {"data_parallel_size": 1, "device_ids": ((own,),)}
    kind = find_devices("cpu" if config.kernels == "cpu" else config.device)[0]
    if kind == "cpu" and len(gpus) > 1:
        logger.warning("Triton's {} instances share the CPU. One would be faster: write `{}`", len(gpus), ONE_INSTANCE)
        settings["threads"] = config.threads or max(cpu_count() // len(gpus), 1)
        settings["gpu_memory_utilization"] = (config.gpu_memory_utilization or HOST_SHARE) / len(gpus)
    return config.model_copy(update=settings)


def _contradiction(cause: str) -> LoadError:
    return LoadError(
        f"config.pbtxt: instance_group: it {cause}. Add this line, in place of any other group: {ONE_INSTANCE}"
    )
