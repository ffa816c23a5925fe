"""The gpu kernels against the reference, on Triton's interpreter. It cannot multiply bfloat16."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from halimede.kernels.interface import Experts, Precision
from halimede.runner.selftest.cases import SELF_TESTS
from halimede.runner.selftest.fault import find_fault
from halimede.runner.selftest.harness import Harness
from tests.elsewhere import interpreted

CPU = torch.device("cpu")
HALF = Precision(torch.float16, torch.float16)
BY_NAME = {test.name: test for test in SELF_TESTS}


def error_of(name, precision):
    from halimede.kernels.gpu.backend import GpuKernels

    return BY_NAME[name].error(GpuKernels, CPU, precision)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name == "attention, unsplit")) for name in BY_NAME]
)
def test_kernel_matches_the_reference(name):
    assert interpreted(error_of, name, HALF) <= 1


@pytest.mark.parametrize("name", ["residual with RMSNorm", "GELU", "int8, experts", "attention, split long context"])
def test_kernel_matches_closely_in_float32(name):
    assert interpreted(error_of, name, Precision(torch.float32, torch.float32)) <= 1


def error_with_a_wider_window():
    from halimede.kernels.gpu import attention

    real = attention.attend
    with mock.patch.object(
        attention, "attend", lambda q, a, *r, **k: real(q, replace(a, window=a.window + 1), *r, **k)
    ):
        return error_of("attention, heads of 64, window", HALF)


def test_a_window_that_is_off_by_one_fails_its_trial():
    assert interpreted(error_with_a_wider_window) > 1


def faults_of_broken_kernels():
    from halimede.kernels.gpu import rowwise

    with mock.patch.object(rowwise, "add_norm", lambda x, *_: (x * torch.nan, x)):
        wrong = find_fault("gpu", CPU, HALF)
    with mock.patch.object(rowwise, "activate", side_effect=RuntimeError("no such instruction")):
        return wrong, find_fault("gpu", CPU, HALF)


def test_the_start_up_trial_names_what_failed():
    wrong, raising = interpreted(faults_of_broken_kernels)
    assert "are wrong on cpu (residual with RMSNorm)" in wrong
    assert "(gated SiLU): RuntimeError: no such instruction" in raising


def mixtures_with_and_without_nan():
    from halimede.kernels.gpu.backend import GpuKernels

    harness = Harness(GpuKernels, CPU, HALF, 16)
    k, x, logits = harness.kernels, harness.rows(3, 32), harness.rows(3, 4)
    layer = Experts(*(k.prepare_experts([harness.dense(32, 32) for _ in range(4)]) for _ in range(2)), 3, True)
    clean = k.experts(x, logits, layer)
    logits[1] = torch.nan
    return clean.numpy(), k.experts(x, logits, layer).numpy()


def test_a_row_of_nan_is_routed_without_harming_its_neighbours():
    clean, spoiled = map(torch.from_numpy, interpreted(mixtures_with_and_without_nan))
    assert torch.equal(clean[::2], spoiled[::2]) and spoiled[1].isnan().all()


def errors_with_a_fault_in(operation):
    """Half a percent too large: far less than a wrong kernel gives, and just over twice what float16 is allowed."""
    from halimede.kernels.gpu.backend import GpuKernels
    from halimede.kernels.reference import ReferenceKernels

    real = getattr(GpuKernels, operation)
    assert real is not getattr(ReferenceKernels, operation)

    def faulty(*arguments, **options):
        result = real(*arguments, **options)
        return tuple(each * 1.005 for each in result) if isinstance(result, tuple) else result * 1.005

    with mock.patch.object(GpuKernels, operation, faulty):
        return find_fault("gpu", CPU, HALF)


@pytest.mark.parametrize(
    "operation", ["embed", "linear", "add", "add_norm", "rotary", "attention", "experts", "pick", "wrap"]
)
def test_a_small_fault_in_any_operation_stops_the_start(operation):
    assert "are wrong" in interpreted(errors_with_a_fault_in, operation)
