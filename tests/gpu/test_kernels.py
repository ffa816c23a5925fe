"""The gpu kernels against the reference."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from halimede.kernels.backend import Precision
from halimede.kernels.moe import Experts
from halimede.runner.selftest.cases import SELF_TESTS
from halimede.runner.selftest.fault import find_fault
from halimede.runner.selftest.harness import Harness

pytestmark = pytest.mark.gpu
HALF = Precision(torch.float16, torch.float16)
BY_NAME = {test.name: test for test in SELF_TESTS}


def error_of(device, name, dtype=torch.float16):
    from halimede.kernels.gpu.backend import GpuKernels

    return BY_NAME[name].error(GpuKernels, torch.device(device.type), Precision(dtype, dtype))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name == "attention, unsplit")) for name in BY_NAME]
)
def test_kernel_matches_the_reference(device, name):
    for dtype in (torch.float16, torch.bfloat16)[: 1 + device.bfloat16]:
        assert device.run(error_of, device, name, dtype) <= 1


@pytest.mark.parametrize("name", ["residual with RMSNorm", "GELU", "int8, experts", "attention, split long context"])
def test_kernel_matches_closely_in_float32(device, name):
    assert device.run(error_of, device, name, torch.float32) <= 1


def error_with_a_wider_window(device):
    from halimede.kernels.gpu.ops import GpuOps

    real = GpuOps.attend
    with mock.patch.object(
        GpuOps, "attend", lambda ops, q, layer: real(ops, q, replace(layer, window=layer.window + 1))
    ):
        return error_of(device, "attention, heads of 64, window")


def test_a_window_that_is_off_by_one_fails_its_trial(device):
    assert device.run(error_with_a_wider_window, device) > 1


def faults_of_broken_kernels(device):
    from halimede.kernels.gpu import rowwise
    from halimede.kernels.gpu.linear import floats

    with mock.patch.object(rowwise, "add_norm", lambda out, x, *_: (out.fill_(torch.nan), x)[1]):
        wrong = find_fault("gpu", torch.device(device.type), HALF)
    with mock.patch.object(floats, "launch", side_effect=RuntimeError("no such instruction")):
        return wrong, find_fault("gpu", torch.device(device.type), HALF)


def test_the_start_up_trial_names_what_failed(device):
    wrong, raising = device.run(faults_of_broken_kernels, device)
    assert f"are wrong on {device.type} (residual with RMSNorm)" in wrong
    assert "(gated SiLU): RuntimeError: no such instruction" in raising


def mixtures_with_and_without_nan(device):
    from halimede.kernels.gpu.backend import GpuKernels

    harness = Harness(GpuKernels, torch.device(device.type), HALF, 16)
    ops, x, logits = harness.ops(), harness.rows(3, 32), harness.rows(3, 4)
    layer = Experts(
        *(harness.matrices.load_experts([harness.dense(32, 32) for _ in range(4)]) for _ in range(2)), 3, True
    )
    clean = ops.experts(x, logits, layer)
    logits[1] = torch.nan
    return clean.cpu().numpy(), ops.experts(x, logits, layer).cpu().numpy()


def test_a_row_of_nan_is_routed_without_harming_its_neighbours(device):
    clean, spoiled = map(torch.from_numpy, device.run(mixtures_with_and_without_nan, device))
    assert torch.equal(clean[::2], spoiled[::2]) and spoiled[1].isnan().all()


def errors_with_a_fault_in(device, operation):
    """Half a percent too large: far less than a wrong kernel gives, and just over twice what float16 is allowed."""
    from halimede.kernels.gpu.moe import GpuMoe
    from halimede.kernels.gpu.ops import GpuOps
    from halimede.kernels.reference.backend import ReferenceMoe, ReferenceOps

    ours, oracle = (GpuMoe, ReferenceMoe) if hasattr(GpuMoe, operation) else (GpuOps, ReferenceOps)
    real = getattr(ours, operation)
    assert real is not getattr(oracle, operation)

    def faulty(*arguments, **options):
        result = real(*arguments, **options)
        return tuple(each * 1.005 for each in result) if isinstance(result, tuple) else result * 1.005

    with mock.patch.object(ours, operation, faulty):
        return find_fault("gpu", torch.device(device.type), HALF)


@pytest.mark.parametrize(
    "operation", ["embed", "linear", "add", "add_norm", "rotary", "store_kv", "compute", "combine", "pick", "wrap"]
)
def test_a_small_fault_in_any_operation_stops_the_start(device, operation):
    assert "are wrong" in device.run(errors_with_a_fault_in, device, operation)
