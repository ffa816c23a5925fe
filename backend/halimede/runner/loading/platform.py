"""Chooses the device, kernels and number formats for the given settings."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from loguru import logger

from halimede.config.devices import find_devices
from halimede.config.engine import EngineConfig
from halimede.config.host import cpu_count
from halimede.kernels.backend import Kernels, Precision
from halimede.kernels.batch import Batch
from halimede.kernels.gpu.card import find_card
from halimede.kernels.reference.backend import ReferenceKernels
from halimede.kernels.weights.formats import dtype_name
from halimede.kernels.weights.lora import AdapterRoom
from halimede.parallel.state import Communicator
from halimede.protocol.cache import CacheGroup
from halimede.protocol.errors import DeviceLost, LoadError
from halimede.protocol.step import Footprint
from halimede.runner.selftest.fault import find_fault
from halimede.runner.step.batch import BatchLimits, BatchWriter, StagedWriter
from halimede.runner.step.state import DeviceState, RunnerState

Kind = Literal["cpu", "gpu", "reference"]


@dataclass(frozen=True)
class Platform:
    config: EngineConfig
    device: torch.device
    precision: Precision
    kind: Kind

    @property
    def queued(self) -> bool:
        """Whether steps are handed to the device and waited for later. The gpu kernels always go this way."""
        return self.device.type != "cpu" or self.kind == "gpu"

    @property
    def graphed(self) -> bool:
        """Whether small steps are padded to fixed sizes: for graphs on CUDA, and on the interpreter to test that."""
        able = self.device.type == "cpu" or hasattr(torch.get_device_module(self.device), "CUDAGraph")
        return able and self.kind == "gpu" and self.config.attn != "torch" and not self.config.enforce_eager

    @cached_property
    def overflow(self) -> str:
        """What to tell a request whose logits are not finite."""
        weights, cache = _name(self.precision.weights), _name(self.precision.cache)
        return (
            f"the logits are not finite: a value overflowed with dtype {weights} and kv_cache_dtype {cache}; "
            "bfloat16 and float32 have a wider range than float16"
        )

    def footprint(self, weight_bytes: int, block_bytes: int, formats: Counter[str]) -> Footprint:
        """The weights' type is that of each format that has over a hundredth of them."""
        common = [name for name, count in formats.most_common() if 100 * count > formats.total()]
        weights, cache = " and ".join(common) or _name(self.precision.weights), _name(self.precision.cache)
        lazy, floats = block_bytes * (self.device.type == "cpu"), _name(self.precision.weights)
        return Footprint(str(self.device), self.kernels_name, weights, cache, weight_bytes, block_bytes, lazy, floats)

    @property
    def kernels_name(self) -> str:
        if self.kind != "cpu":
            return self.kind
        from halimede.kernels.cpu.runtime.target import MATRIX_UNIT, TARGET  # a GPU host need not have LLVM

        return MATRIX_UNIT if self.precision.bfloat16_products else TARGET.name

    def writer(self, limits: BatchLimits) -> BatchWriter:
        return StagedWriter(limits, self.device) if self.queued else BatchWriter(limits)

    def state(self, slots: int, groups: tuple[CacheGroup, ...]) -> RunnerState:
        return DeviceState(slots, groups, self.device) if self.queued else RunnerState(slots, groups)

    def kernels(self, batch: Batch, adapters: AdapterRoom | None = None, beside: Kernels | None = None) -> Kernels:
        if self.kind == "cpu":
            from halimede.kernels.cpu.backend import CpuKernels

            threads = beside.pool if isinstance(beside, CpuKernels) else self.config.threads or cpu_count()
            return CpuKernels(batch, self.precision, adapters, threads=threads)
        if self.kind == "gpu":
            from halimede.kernels.gpu.backend import GpuKernels

            return GpuKernels(batch, self.precision, adapters, self.config.attn)
        return ReferenceKernels(batch, self.precision, adapters)


def choose_platform(
    config: EngineConfig,
    stored: torch.dtype,
    index: int = 0,
    communicator: Communicator | None = None,
    causal: bool = True,
) -> Platform:
    device = choose_device(config, index)
    precision = _choose_precision(config, stored, device)
    kind = _choose_kernels(config, device, precision, communicator)
    precision = replace(precision, bfloat16_products=_on_matrix_unit(config, precision, kind, communicator))
    if device.type == "cpu" and config.kv_cache_dtype == "auto":
        if precision.bfloat16_products:
            precision = replace(precision, cache=torch.bfloat16)
        elif not causal:  # an encoder keeps next to nothing
            precision = replace(precision, cache=torch.float32)
    if kind != "gpu" and config.attn in ("flash-attn", "torch"):
        logger.warning("attn {} has no effect on the {} kernels", config.attn, kind)
    if config.batch_invariant and (kind == "reference" or (kind == "gpu" and config.attn in ("flash-attn", "torch"))):
        using = "the torch kernels" if kind == "reference" else f"attn {config.attn}"
        raise LoadError(f"batch_invariant: only our own kernels keep a fixed order of sums, and this would use {using}")
    return Platform(config, device, precision, kind)


def choose_device(config: EngineConfig, index: int = 0) -> torch.device:
    """A rank's device, which becomes this thread's current one."""
    kind, count = find_devices("cpu" if (config.device, config.kernels) == ("auto", "cpu") else config.device)
    if kind == "cpu":
        return torch.device("cpu")
    if index >= count:
        raise LoadError(f"device_ids: a rank needs device {index}, but this machine has {kind} 0 to {count - 1}")
    torch.get_device_module(kind).set_device(index)
    return torch.device(kind, index)


def check_context(device: torch.device) -> None:
    """After some errors, every later call on a device fails, for as long as the process lives."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        raise DeviceLost(f"{device} is unusable in this process: {error}") from None


def _choose_precision(config: EngineConfig, stored: torch.dtype, device: torch.device) -> Precision:
    weights = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    cache = torch.float16  # on CPU: it moves logits a fifth as far as a bfloat16 one
    if device.type != "cpu":
        if config.dtype == "auto" and weights == torch.bfloat16 and not has_bfloat16(device):
            logger.warning("This device has no bfloat16, so the weights become float16")
            weights = torch.float16
        cache = weights
    if config.kv_cache_dtype == "fp8":
        cache = _fp8_cache(config, device)
    elif config.kv_cache_dtype != "auto":
        cache = getattr(torch, config.kv_cache_dtype)
    return Precision(weights, cache, config.batch_invariant)


def _on_matrix_unit(config: EngineConfig, precision: Precision, kind: Kind, communicator: Communicator | None) -> bool:
    """A replica's ranks decide alike, so that their caches have one type. A float32 cache asks for exactness."""
    if config.cpu_products == "float32" or (config.cpu_products == "auto" and precision.cache == torch.float32):
        return False
    if kind != "cpu":
        fault: str | None = f"the {kind} kernels are in use"
    elif precision.weights != torch.bfloat16:
        fault = f"the weights are {_name(precision.weights)}; set dtype to bfloat16"
    else:
        from halimede.kernels.cpu.matrix_unit import matrix_unit_fault

        fault = matrix_unit_fault()
    if communicator and not communicator.minimum(int(fault is None)):
        fault = fault or "another rank's processor has no matrix unit"
    if fault and config.cpu_products == "bfloat16":
        raise LoadError(f"cpu_products: bfloat16 is not possible, since {fault}")
    return fault is None


def _fp8_cache(config: EngineConfig, device: torch.device) -> torch.dtype:
    if config.kernels in ("gpu", "reference") if device.type == "cpu" else find_card(device).fp8:
        return torch.float8_e4m3fn
    logger.warning("kv_cache_dtype: this device has no E4M3, so the cache is int8, which is as small")
    return torch.int8


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return getattr(torch.get_device_module(device), "is_bf16_supported", lambda: True)()


def _choose_kernels(
    config: EngineConfig, device: torch.device, precision: Precision, communicator: Communicator | None
) -> Kind:
    if config.kernels == "reference":
        return "reference"
    if device.type == "cpu" and config.kernels == "gpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise LoadError("kernels: gpu needs an accelerator, or TRITON_INTERPRET=1 to run very slowly on the CPU")
        return "gpu"

    if device.type == "cpu":
        from halimede.kernels.cpu.runtime.target import HOST

        kind: Kind = "cpu"
        fault = None if HOST else "the CPU kernels need Linux on AArch64, or on x86-64 with AVX2"
    elif config.kernels == "cpu":
        raise LoadError(f"kernels: cpu cannot run on {device.type}")
    else:
        kind, fault = "gpu", find_fault("gpu", device, precision, config.attn, config.block_size)
        # Ranks that pad and ranks that do not cannot add up rows.
        if communicator and not communicator.minimum(int(fault is None)):
            fault = fault or "the gpu kernels failed on another rank"
    if not fault:
        return kind
    if config.kernels != "auto" or (kind, config.attn) == ("gpu", "flash-attn"):
        raise LoadError(f"{'attn' if config.kernels == 'auto' else 'kernels'}: {fault}")
    logger.warning("Using the torch kernels, which are slower and not batch-invariant: {}", fault)
    return "reference"


def _name(dtype: torch.dtype) -> str:
    return dtype_name(dtype).replace("float8_e4m3fn", "fp8")
