"""The names that --device takes, and the torch device behind each. Only `cpu` has run on its hardware."""

import contextlib
import importlib
import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

from halimede.protocol.errors import LoadError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Vendor:
    device_type: str
    plugin: str | None  # the package whose import teaches torch this device type
    collectives: str


_CUDA_LIKE = ("nvidia", "cuda", "amd", "metax", "kunlunxin", "iluvatar", "hygon", "ali", "qy")
VENDORS = {
    "cpu": Vendor("cpu", None, "gloo"),
    **dict.fromkeys(_CUDA_LIKE, Vendor("cuda", None, "nccl")),
    "ascend": Vendor("npu", "torch_npu", "hccl"),
    "cambricon": Vendor("mlu", "torch_mlu", "cncl"),
    "moore": Vendor("musa", "torch_musa", "mccl"),
    "biren": Vendor("supa", "torch_br", "sccl"),
    "vastai": Vendor("vacc", "torch_vacc", "vccl"),
    "sunrise": Vendor("ptpu", "torch_ptpu", "pccl"),
}


def find_devices(name: str) -> tuple[str, int]:
    """The torch device type that --device `name` means, and how many there are. Imports the vendor's plug-in."""
    if name == "auto":
        return _first_present()
    if name not in VENDORS:
        raise LoadError(f"device: {name!r} is not supported; the choices are auto, {', '.join(VENDORS)}")
    vendor = VENDORS[name]
    if name == "cpu":
        return "cpu", 1

    import torch

    kind = vendor.device_type
    if vendor.plugin:
        try:
            importlib.import_module(vendor.plugin)
        except Exception as error:  # a plug-in without its driver raises whatever its loader does
            raise LoadError(
                f"device: {name} needs the package {vendor.plugin}, which failed to load: {error}"
            ) from None
        if not hasattr(torch, kind):  # a plug-in may register another name than the one listed here
            kind = torch._C._get_privateuse1_backend_name()
    module = getattr(torch, kind, None)
    count = module.device_count() if module and module.is_available() else 0
    if not count:
        raise LoadError(
            f"device: torch {torch.__version__} finds no {name} device; check the driver, and that "
            f"{vendor.plugin or 'torch'} is the vendor's build"
        )
    return kind, count


def installed_plugins() -> list[str]:
    """The --device names whose plug-in is installed."""
    return [name for name, vendor in VENDORS.items() if vendor.plugin and importlib.util.find_spec(vendor.plugin)]


def collectives(device: "torch.device") -> str:
    """The torch.distributed back end for a device: torch's own answer where it has one."""
    import torch.distributed as dist

    with contextlib.suppress(AttributeError, ValueError):
        return dist.get_default_backend_for_device(device)
    for vendor in VENDORS.values():
        if vendor.device_type == device.type:
            return vendor.collectives
    raise LoadError(f"device: torch.distributed has no back end for {device.type}")


def _first_present() -> tuple[str, int]:
    from loguru import logger

    # Plug-ins go first, since some of them also pose as CUDA.
    for name in installed_plugins():
        try:
            return find_devices(name)
        except LoadError as error:
            logger.warning("Passing over an installed plug-in: {}", error)
    with contextlib.suppress(LoadError):
        return find_devices("cuda")
    return "cpu", 1
