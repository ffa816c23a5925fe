"""Runs the tests that are marked `gpu`, and then measures the speed. The exit status is 0 only if every line passed."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from halimede.config.devices import find_devices
from halimede.config.host import cpu_count
from halimede.measure.gpu_check.speed import Race
from halimede.measure.gpu_check.stages import CheckLog, run_checks, run_stage, run_tests
from halimede.protocol.errors import LoadError
from halimede.runner.loading.platform import has_bfloat16

_SECONDS = 8 * 60 - 15  # the rest is for starting and stopping
_SPEED_SECONDS = 4 * 60  # of those, kept on a device for the stages that need it alone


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
    dtype = "bfloat16" if kind != "cpu" and has_bfloat16(device) else "float16"  # the interpreter cannot multiply it
    if args.stage:
        stage, folder = args.stage
        run_checks(Race(name, device, dtype, Path(folder)).stages()[stage])
        return 0

    title = "Triton's interpreter" if args.interpret else f"{count} x {torch.get_device_module(kind).get_device_name()}"
    with tempfile.TemporaryDirectory() as folder:
        stages = ["tests", *Race(name, device, dtype, Path(folder)).stages()]
        if not (chosen := [stage for stage in stages if args.only in stage]):
            parser.error(f"--only: the stages are {json.dumps(stages)}")
        report = CheckLog(args.output, f"{title}, torch {torch.__version__}")
        for stage in chosen:
            if stage == "tests":
                marks = "gpu and not long" if args.interpret else "gpu"
                arguments = ["tests/gpu", "-q", "-m", marks, f"--device={name}", f"-n={min(cpu_count(), 12)}"]
                run_tests(arguments, deadline - _SPEED_SECONDS * (not args.interpret and len(chosen) > 1), report)
            else:
                command = [sys.executable, "-m", __package__, *sys.argv[1:], "--stage", stage, folder]
                run_stage(stage, command, deadline, report)
    return report.end()


if __name__ == "__main__":
    sys.exit(main())
