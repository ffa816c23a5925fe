"""Compiles the gpu kernels for a card that is not here, from the very arguments that their launchers pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from halimede.kernels.gpu.card import CardProperties

CARDS = {
    "sm_80": CardProperties("NVIDIA A100", 80, 108, 163 << 10),
    "sm_89": CardProperties("NVIDIA L40S", 89, 142, 99 << 10),
    "sm_90": CardProperties("NVIDIA H100", 90, 132, 227 << 10),
    "sm_100": CardProperties("NVIDIA B200", 100, 148, 227 << 10),
    "gfx942": CardProperties("AMD Instinct MI300X", 0, 304, 64 << 10),
}


class KernelLaunch(NamedTuple):
    name: str
    arguments: dict[str, Any]
    binary: Any  # Triton's CompiledKernel


@contextmanager
def compiling_for(target: str, build: bool = True) -> Iterator[list[KernelLaunch]]:
    """Launches are listed instead of run, so their tensors may be on the meta device."""
    capability, launches, run = CARDS[target].capability, list[KernelLaunch](), JITFunction.run
    chip = GPUTarget("cuda", capability, 32) if capability else GPUTarget("hip", target, 64)

    def compile_only(kernel: Any, *, grid: object, warmup: bool, **arguments: Any) -> None:
        binary = run(kernel, grid=grid, warmup=True, **arguments) if build else None
        launches.append(KernelLaunch(kernel.__name__, arguments, binary))

    absent = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda device: 0, get_current_target=lambda: chip
    )
    with (
        mock.patch.object(driver, "_active", absent),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(torch.version, "hip", None if capability else "6"),
    ):
        yield launches
