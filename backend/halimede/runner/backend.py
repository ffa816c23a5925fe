"""Chooses the kernels and number formats for the given settings."""

import torch
from loguru import logger

from halimede.config.devices import find_devices
from halimede.config.engine import EngineConfig
from halimede.config.host import cpu_count
from halimede.kernels.cpu.target import HOST
from halimede.kernels.interface import Batch, Kernels, Precision
from halimede.kernels.reference import ReferenceKernels
from halimede.protocol.errors import LoadError


def choose_device(config: EngineConfig, index: int = 0) -> torch.device:
    """A rank's device, which becomes this thread's current one."""
    kind, count = find_devices(config.device)
    if kind == "cpu":
        return torch.device("cpu")
    if index >= count:
        raise LoadError(f"device_ids: a rank needs device {index}, but this machine has {kind} 0 to {count - 1}")
    torch.get_device_module(kind).set_device(index)
    return torch.device(kind, index)


def choose_precision(config: EngineConfig, stored: torch.dtype) -> Precision:
    weights = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    # A float16 cache moves logits a fifth as far as a bfloat16 one.
    cache = torch.float16 if config.kv_cache_dtype == "auto" else getattr(torch, config.kv_cache_dtype)
    return Precision(weights, cache, config.quantization == "int8")


def choose_kernels(config: EngineConfig, batch: Batch, precision: Precision) -> Kernels:
    if config.device not in ("auto", "cpu"):
        raise LoadError(f"device: {config.device!r} is not supported; the choices are auto and cpu")
    if config.kernels != "reference":
        if HOST:
            from halimede.kernels.cpu.backend import CpuKernels

            return CpuKernels(batch, precision, config.threads or cpu_count())
        reason = "the CPU kernels need Linux on AArch64, or on x86-64 with AVX2"
        if config.kernels == "cpu":
            raise LoadError(f"kernels: {reason}")
        logger.warning("Using the torch kernels, which are slower and not batch-invariant: {}", reason)
    return ReferenceKernels(batch, precision)
