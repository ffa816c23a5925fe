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
from halimede.measure.gpu_check.speed import RUNS, SpeedTable
from halimede.measure.gpu_check.stages import CheckLog, run_checks, run_stage, run_tests
from halimede.protocol.errors import LoadError
from halimede.runner.loading.platform import has_bfloat16

_SECONDS = 8 * 60 - 15  # the rest is for starting and stopping
_TEST_SECONDS = 180  # of those, on a device
_TUNING_SHARE = 0.4  # of a stage's time
_LEAST_STAGE_SECONDS = 120  # before it counts as hung, so that the later stages still get their turn
_SHARES = {"layers": 2.0} | {name: 0.6 if "layers" in name else 1.0 for name in RUNS}  # of the time that is left


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--device", default="auto", help="as for halimede serve")
    parser.add_argument("--interpret", action="store_true", help="run at toy size on Triton's interpreter")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose name has this in it")
    parser.add_argument(
        "--output", type=Path, default=Path("results/gpu-check.jsonl"), help="gets each line as it comes"
    )
    parser.add_argument("--stage", nargs=3, help=argparse.SUPPRESS)  # its name, the shared folder, the time to tune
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
        stage, folder, seconds = args.stage
        run_checks(SpeedTable(name, device, dtype, Path(folder), float(seconds)).checks(stage))
        return 0

    title = "Triton's interpreter" if args.interpret else f"{count} x {torch.get_device_module(kind).get_device_name()}"
    titles = {"tests": "tests"} | {stage: f"speed, {stage}" for stage in _SHARES}
    if not (chosen := [stage for stage in titles if args.only in titles[stage]]):
        parser.error(f"--only: the stages are {json.dumps(list(titles.values()))}")
    if "batch-invariant" in chosen and "16 bits" not in chosen:  # it is compared with that
        chosen.insert(chosen.index("batch-invariant"), "16 bits")
    report = CheckLog(args.output, f"{title}, torch {torch.__version__}")
    if chosen[0] == "tests":
        marks = "gpu and not long" if args.interpret else "gpu"
        arguments = ["tests/gpu", "-q", "-m", marks, f"--device={name}", f"-n={min(cpu_count(), 12)}"]
        alone = args.interpret or len(chosen) == 1
        run_tests(arguments, deadline if alone else time.monotonic() + _TEST_SECONDS, report)
        chosen.pop(0)
    with tempfile.TemporaryDirectory() as folder:
        for index, stage in enumerate(chosen):
            seconds = (
                max(deadline - time.monotonic(), 0) * _SHARES[stage] / sum(map(_SHARES.__getitem__, chosen[index:]))
            )
            own = ["--stage", stage, folder, str(seconds * _TUNING_SHARE)]
            latest = min(deadline, time.monotonic() + max(3 * seconds, _LEAST_STAGE_SECONDS))
            run_stage(titles[stage], [sys.executable, "-m", __package__, *sys.argv[1:], *own], latest, report)
    return report.end()


if __name__ == "__main__":
    sys.exit(main())
