"""Every gpu kernel becomes a real binary, from the very arguments that its launcher passes."""

import contextlib
import importlib
import inspect
import pkgutil
import re
from functools import partial

import pytest
import torch

from halimede.kernels import gpu
from halimede.kernels.backend import Precision
from halimede.runner.selftest.cases import SELF_TESTS
from tests.elsewhere import compiled
from tests.gpu.cases import EXPERTS, GATED, attention, make_case, product

long = pytest.mark.long
TARGETS = ["sm_90", "gfx942", *(pytest.param(name, marks=long) for name in ("sm_80", "sm_89", "sm_100"))]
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
    "sparse attention",
    "compressed attention",
    "hyper-connections, and RoPE on adjacent pairs",
    "scales, caps and norms by group",
]
REAL_SHAPES = {
    "floats": product("bfloat16", False, None, 4096, 4096, **GATED),
    "floats, fixed order": product("bfloat16", True, None, 4096, 4096),
    "fp8 by block": product("bfloat16", False, "fp8", 4096, 4096),
    "fp8 by channel": product("bfloat16", False, "fp8", 4096, 4096, block=4096, **GATED),
    "AWQ": product("float16", False, "AWQ", 4096, 4096),
    "Q6_K": product("bfloat16", False, "Q6_K", 4096, 4096),
    "int8": product("bfloat16", False, "int8", 4096, 4096),
    "MXFP4, experts": product("bfloat16", False, "MXFP4", 5760, 2880, shared_input=True, **EXPERTS, **GATED),
    "attention": attention("bfloat16", False, (32, 8, 128)),
    "attention, fixed order": attention("bfloat16", True, (32, 8, 128), window=500, sinks=True),
    "attention, heads of 256": attention("bfloat16", False, (8, 4, 256), cache="int8"),
    "attention, fp8 cache": attention("bfloat16", False, (32, 8, 128), cache="float8_e4m3fn"),
    "latent attention": attention("bfloat16", False, (128, 1, 576), latent=512),
    "delta rule": make_case("delta rule", "bfloat16"),
}


def faults(launches, target):
    from halimede.benchmarks.offline import CARDS

    for name, _, binary in launches:
        text = binary.asm["amdgcn" if target == "gfx942" else "ptx"]
        if binary.metadata.shared > CARDS[target].shared_bytes:
            yield f"{name} takes {binary.metadata.shared} bytes of shared memory"
        if name in ("_attend", "_matmul", "_shrink", "_expand") and not ("mma" in text or "mfma" in text):
            yield f"{name} uses no matrix units"


def build_self_tests(target, dtype, names):
    """The faults, and the kernels that have a launcher but were not launched."""
    from triton.runtime import JITFunction

    from halimede.benchmarks.offline import CARDS, compiling_for
    from halimede.kernels.gpu.backend import GpuKernels

    with compiling_for(target) as launches:
        for test in (test for test in SELF_TESTS if test.name in names):
            make = partial(GpuKernels, card=CARDS[target], portable=True)
            harness = test.harness(make, torch.device("cpu"), Precision(dtype, dtype))
            with contextlib.suppress(IndexError, RuntimeError) if test.name == "sampling" else contextlib.nullcontext():
                list(test.run(harness))  # its tokens are never written, and may be anything
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")]
    kernels = {value for each in modules for value in vars(each).values() if isinstance(value, JITFunction)}
    source = "".join(map(inspect.getsource, modules))
    launched = {each.__name__ for each in kernels if re.search(rf"\b{each.__name__}\[", source)}
    return list(faults(launches, target)), launched - {launch.name for launch in launches}


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=long)], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target, dtype):
    found, left_out = compiled(build_self_tests, target, dtype, EVERY_KERNEL)
    assert found == [] and left_out == {"scan_chunks"}  # which is among the candidates below


def build_candidates(target, case, every):
    """The faults by candidate: of every one of ours, or of the likeliest for the fewest rows."""
    from halimede.benchmarks.offline import CARDS, compiling_for
    from halimede.runner.tuning.trials import make_trial

    trial, found = make_trial(case, torch.device("meta"), CARDS[target]), {}
    for size in case.sizes if every else case.sizes[:1]:
        ours = [each.name for each in trial.kernels.selector.candidates(case, size) if not each.name.endswith("mm")]
        for name in ours if every else ours[:1]:
            if (name, size.prompt) not in found:
                trial.use(size, name)
                with compiling_for(target) as launches:
                    trial.workload(size, size.rows)()
                found[name, size.prompt] = list(faults(launches, target))
    return found


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=long)], ids=["the likeliest", "all"])
@pytest.mark.parametrize("name", REAL_SHAPES)
@pytest.mark.parametrize("target", TARGETS)
def test_the_candidates_compile_and_fit(target, name, every):
    if name == "attention, fp8 cache" and target in ("sm_80", "gfx942"):
        pytest.skip("such a card gets an int8 cache")
    found = compiled(build_candidates, target, REAL_SHAPES[name], every)
    assert found and {candidate: own for candidate, own in found.items() if own} == {}


def reports(titles):
    from halimede.benchmarks import binaries

    rows = [binaries.report(*kernel) for kernel in binaries.kernels() if kernel[0] in titles and kernel[2].rows <= 32]
    return rows, {form: len(binaries.layer_launches(form)) for form in (None, "fp8", "AWQ")}


def test_the_benchmark_finds_the_loops_and_the_launches():
    (row,), launches = compiled(reports, ["AWQ, gate and up"])
    assert 2 < row.instructions <= 4 and row.wide_loads and row.wgmma and not row.spills
    assert launches == {None: 9, "fp8": 9, "AWQ": 8}
