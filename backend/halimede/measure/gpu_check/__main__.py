"""Checks the kernels, then the engine, then the speed. The exit status is 0 only if every line passed."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from halimede.config.devices import find_devices
from halimede.config.host import cpu_count
from halimede.kernels.interface import Precision
from halimede.measure.gpu_check import engines, speed
from halimede.measure.gpu_check.engines import Check, Verdict
from halimede.measure.gpu_check.stages import CheckLog, run_checks, run_stage
from halimede.protocol.errors import LoadError
from halimede.runner.platform import has_bfloat16
from halimede.runner.selftest.cases import SELF_TESTS
from halimede.runner.selftest.harness import SelfTest

_SECONDS = 8 * 60 - 15  # the rest is for starting and stopping
_SPEED_SECONDS = 4 * 60  # of those, kept on a device for the stages that need it alone
_KERNEL_STAGES = 3  # for each dtype, since compiling takes most of the time


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--device", default="auto", help="as for halimede serve")
    parser.add_argument("--interpret", action="store_true", help="run at toy size on Triton's interpreter")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose name has this in it")
    parser.add_argument(
        "--output", type=Path, default=Path("results/gpu-check.jsonl"), help="gets each line as it comes"
    )
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)  # its name, and the folder that stages share
    args, deadline = parser.parse_args(), time.monotonic() + _SECONDS
    name = "cpu" if args.interpret else args.device
    os.environ |= {"TRITON_INTERPRET": str(int(args.interpret)), "HF_HUB_OFFLINE": "1"}  # before either is imported
    try:
        kind, count = find_devices(name)
        if kind == "cpu" and not args.interpret:
            raise LoadError(f"torch {torch.__version__} finds none")
    except LoadError as error:
        print(f"gpu-check: there is no GPU: {error}. INTERPRET=1 runs the checks at toy size.", file=sys.stderr)
        return 1

    device = torch.device(kind)
    if args.stage:
        torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on
        shared, alone = _stages(name, device, count, Path(args.stage[1]))
        run_checks((shared | alone)[args.stage[0]])
        return 0

    title = "Triton's interpreter" if args.interpret else f"{count} x {torch.get_device_module(kind).get_device_name()}"
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(min(cpu_count(), 12)) as threads:
        shared, alone = _stages(name, device, count, Path(folder))
        if not any(args.only in stage for stage in shared | alone):
            parser.error(f"--only: the stages are {json.dumps([*shared, *alone])}")
        report = CheckLog(args.output, f"{title}, torch {torch.__version__}")

        def run(end: float, stage: str) -> None:
            if args.only in stage:
                command = [sys.executable, "-m", __package__, *sys.argv[1:], "--stage", stage, folder]
                run_stage(stage, command, end, report)

        list(threads.map(partial(run, deadline - _SPEED_SECONDS * (not args.interpret and not args.only)), shared))
        for stage in alone:
            run(deadline, stage)
    return report.end()


def _stages(
    name: str, device: torch.device, count: int, folder: Path
) -> tuple[dict[str, list[Check]], dict[str, list[Check]]]:
    """Those that can share the device, and those that time it."""
    # The interpreter cannot multiply bfloat16.
    halves = ["float16", "bfloat16"] if device.type != "cpu" and has_bfloat16(device) else ["float16"]
    shared = {
        f"kernels, {dtype}, part {part + 1}": list(_kernel_checks(SELF_TESTS[part::_KERNEL_STAGES], device, dtype))
        for dtype in halves
        for part in range(_KERNEL_STAGES)
    }
    shared |= {
        check[0]: [check] for check in engines.checks(name, device, count, halves, folder / f"toy-{os.getpid()}")
    }
    return shared, speed.Race(name, device, halves[-1], folder / "race").stages()


def _kernel_checks(tests: list[SelfTest], device: torch.device, dtype: str) -> Iterator[Check]:
    for test in tests:
        yield f"{test.name}, {dtype}", partial(_kernel, test, device, getattr(torch, dtype))


def _kernel(test: SelfTest, device: torch.device, dtype: torch.dtype) -> Verdict:
    from halimede.kernels.gpu.backend import GpuKernels

    error = test.error(GpuKernels, device, Precision(dtype, dtype))
    return error <= 1, f"{error:.2f} of the error allowed"


if __name__ == "__main__":
    sys.exit(main())
