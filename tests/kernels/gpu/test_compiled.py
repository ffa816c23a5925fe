"""Every gpu kernel becomes a real binary, from the very arguments that its launcher passes."""

import contextlib
import importlib
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from halimede.kernels import gpu
from halimede.kernels.backend import Precision
from halimede.runner.selftest.cases import SELF_TESTS
from tests.elsewhere import compiled

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
SHARED_MEMORY = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}  # for sm_80, what sm_86 and sm_89 have
EVERY_KERNEL = [
    "residual with RMSNorm",
    "experts, few rows",
    "attention, split long context",
    "Q4_0, embedding",
    "sampling",
    "latent attention",
    "a matrix for each head, and gates",
    "gated delta rule",
    "LoRA adapters",
]
HELPERS = {
    "_weights",
    "_inputs",
    "_sample",
    "_select",
    "_weigh",
    "_favour",
    "_piece",
    "_seen",
    "_token",
}  # are compiled into the kernels that call them


def build(target, dtype, names, every_variant=False):
    """(kernel, bytes of binary, bytes of shared memory, whether it uses matrix units), and all kernels' names."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from halimede.kernels.gpu.backend import GpuKernels

    built, run = [], JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        if every_variant or kernel.__name__ not in [name for name, *_ in built]:
            binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
            text = binary.asm["amdgcn" if target == "gfx942" else "ptx"]
            built.append((kernel.__name__, len(binary.kernel), binary.metadata.shared, "mma" in text or "mfma" in text))

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: target,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*TARGETS[target]),
        )
    )
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(torch.version, "hip", "6" if target == "gfx942" else None),
    ):
        for test in (test for test in SELF_TESTS if test.name in names):
            harness = test.harness(GpuKernels, torch.device("cpu"), Precision(dtype, dtype))
            harness.kernels.dtype = harness.matrices.memory.dtype = dtype
            with contextlib.suppress(IndexError, RuntimeError) if test.name == "sampling" else contextlib.nullcontext():
                list(test.run(harness))  # its tokens are never written, and may be anything
    modules = [importlib.import_module(f"{gpu.__name__}.{found.name}") for found in pkgutil.iter_modules(gpu.__path__)]
    return built, {name for each in modules for name, value in vars(each).items() if isinstance(value, JITFunction)}


def check(built, target):
    for name, size, shared, matrix_units in built:
        assert size > 1000 and shared <= SHARED_MEMORY[target], name
        assert matrix_units == (name in ("_attend", "_matmul", "_shrink", "_expand")), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target, dtype):
    built, kernels = compiled(build, target, dtype, EVERY_KERNEL)
    assert {name for name, *_ in built} == kernels - HELPERS
    check(built, target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_int8_variants_compile(target):
    built, _ = compiled(build, target, torch.bfloat16, ["int8, one row", "attention, int8 cache"])
    assert {"_matmul", "_store_kv", "_attend"} <= {name for name, *_ in built}
    check(built, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", ["Q4_K, one row", "8-bit act-order, one row", "fp8, one row", "AWQ, experts", "matmul, fixed order"]
)
def test_the_packed_variants_compile(target, name):
    built, _ = compiled(build, target, torch.float16, [name])
    assert "_matmul" in {name for name, *_ in built}
    check(built, target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_variants_of_the_newer_families_compile(target):
    for name in "latent attention", "attention, sinks, gains and an image", "experts in groups, by sigmoid":
        check(compiled(build, target, torch.bfloat16, [name])[0], target)
