"""The self-tests that are tried at every start on a device."""

from dataclasses import replace
from functools import partial

import torch

from halimede.kernels.backend import Precision
from halimede.kernels.reference.backend import ReferenceKernels
from halimede.protocol.errors import LoadError
from halimede.runner.selftest.cases import SELF_TESTS
from halimede.runner.selftest.harness import MakeKernels


def find_fault(
    kernels: str, device: torch.device, precision: Precision, attn: str = "default", block_size: int = 16
) -> str | None:
    """Why the gpu or the reference kernels cannot be used on this device, if they cannot."""
    name = "loading"
    try:
        make: MakeKernels = ReferenceKernels
        if kernels == "gpu":
            from halimede.kernels.gpu.backend import GpuKernels

            make = partial(GpuKernels, attn=attn, portable=True)
        for test in SELF_TESTS:
            name = test.name
            if test.basic and not (ratio := replace(test, block_size=block_size).error(make, device, precision)) <= 1:
                return f"the {kernels} kernels are wrong on {device} ({name}): {ratio:.3g} times the error allowed"
    except LoadError:
        raise
    except Exception as error:  # whatever a missing package, a vendor's compiler or its driver raises
        return f"the {kernels} kernels failed on {device} ({name}): {type(error).__name__}: {str(error)[-500:]}"
    return None
