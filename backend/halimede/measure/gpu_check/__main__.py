"""Checks the kernels, then the engine, then the speed. The exit status is 0 only if every line passed."""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from halimede.config.devices import find_devices
from halimede.kernels.interface import Precision
from halimede.measure.gpu_check import engines, speed
from halimede.measure.gpu_check.engines import Verdict
from halimede.protocol.errors import LoadError
from halimede.runner.platform import has_bfloat16
from halimede.runner.selftest import SELF_TESTS, SelfTest

_SECONDS = 8 * 60


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--device", default="auto", help="as for halimede serve")
    parser.add_argument("--interpret", action="store_true", help="run at toy size on Triton's interpreter")
    args = parser.parse_args()
    name = "cpu" if args.interpret else args.device
    os.environ |= {"TRITON_INTERPRET": str(int(args.interpret)), "HF_HUB_OFFLINE": "1"}  # before either is imported
    try:
        kind, count = find_devices(name)
        if kind == "cpu" and not args.interpret:
            raise LoadError(f"torch {torch.__version__} finds none")
    except LoadError as error:
        print(f"gpu-check: there is no GPU: {error}. INTERPRET=1 runs the checks at toy size.", file=sys.stderr)
        return 1

    faulthandler.dump_traceback_later(_SECONDS, exit=True)  # a hang ends as a failure that shows where
    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on
    device, began, failures = torch.device(kind), time.monotonic(), 0
    title = "Triton's interpreter" if args.interpret else f"{count} x {torch.get_device_module(kind).get_device_name()}"
    print(f"{title}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for label, check in _checks(name, device, count, Path(folder)):
            try:
                passed, detail = check()
            except Exception as error:  # the other checks still tell something
                passed, detail = False, f"{type(error).__name__}: {error}"
            failures += passed is False
            print({True: "ok  ", False: "FAIL", None: "skip"}[passed], f"{label}: {detail}", flush=True)
    print(f"{f'{failures} failed' if failures else 'Passed'}, in {time.monotonic() - began:.0f} s")
    return int(failures > 0)


def _checks(name: str, device: torch.device, count: int, folder: Path) -> Iterator[tuple[str, Callable[[], Verdict]]]:
    # The interpreter cannot multiply bfloat16.
    halves = ["float16", "bfloat16"] if device.type != "cpu" and has_bfloat16(device) else ["float16"]
    for dtype in halves:
        for test in SELF_TESTS:
            yield f"{test.name}, {dtype}", partial(_kernel, test, device, getattr(torch, dtype))
    yield from engines.checks(name, device, count, halves, folder / "toy")
    yield from speed.Race(name, device, halves[-1], folder / "race").checks()


def _kernel(test: SelfTest, device: torch.device, dtype: torch.dtype) -> Verdict:
    from halimede.kernels.gpu.backend import GpuKernels

    error = test.error(GpuKernels, device, Precision(dtype, dtype))
    return error <= 1, f"{error:.2f} of the error allowed"


if __name__ == "__main__":
    sys.exit(main())
