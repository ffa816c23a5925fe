"""halimede doctor: what this machine has, and what is wrong with it."""

import argparse
import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING

from halimede.config.devices import VENDORS, collectives, find_devices, installed_plugins
from halimede.config.host import available_memory, cpu_count
from halimede.config.numa import numa_nodes
from halimede.protocol.errors import LoadError
from halimede.serving.triton import programs

if TYPE_CHECKING:
    import torch

_REQUIRED = ("halimede", "torch", "numpy", "numba", "transformers", "tokenizers", "safetensors", "tritonclient")
_OPTIONAL = ("triton", "flash-attn")

Finding = tuple[str, str, bool]  # its subject, what was found, and whether that is a problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help=f"the device to examine: auto, {', '.join(VENDORS)}")


def run(args: argparse.Namespace) -> int:
    problems = 0
    for findings in (_software(), _hardware(args.device)):
        for subject, text, wrong in findings:
            print(f"{subject:<15}{'PROBLEM: ' * wrong}{text}", flush=True)
            problems += wrong
    print(f"Problems found: {problems}" if problems else "No problems found")
    return int(problems > 0)


def _software() -> Iterator[Finding]:
    yield "python", f"{platform.python_version()} on {platform.platform()}", False
    for name in (*_REQUIRED, *_OPTIONAL):
        try:
            yield name, metadata.version(name), False
        except metadata.PackageNotFoundError:
            yield name, "not installed", name in _REQUIRED
    server, analyzer = programs.find("tritonserver") or programs.installed_wheel(), programs.find("perf_analyzer")
    yield "tritonserver", str(server or "not found; run `halimede setup`, or serve with --no-triton"), not server
    yield "perf_analyzer", str(analyzer or "not found"), False


def _hardware(name: str) -> Iterator[Finding]:
    try:
        import torch
    except Exception as error:  # a broken build, or a plug-in that torch loads by itself
        yield "torch", f"cannot be imported: {error}", True
        return
    nodes = f" on {len(numa_nodes())} NUMA nodes" * (len(numa_nodes()) > 1)
    yield "host", f"{cpu_count()} cores{nodes}, {available_memory() / 2**30:.1f} GiB available", False
    present = set()
    for other in installed_plugins() if name == "auto" else [name]:
        try:
            present.add(find_devices(other))
        except LoadError as error:
            yield "device", str(error).removeprefix("device: "), True
    if name != "auto" and not present:
        return
    kind, count = find_devices(name)
    if kind != "cpu":
        yield from _accelerator(kind, count)
        return

    from halimede.kernels.cpu.runtime.target import HOST, MATRIX_UNIT

    yield "device", "cpu", False
    if name == "auto" and not torch.cuda.is_available() and (tool := shutil.which("nvidia-smi")):
        yield (
            "device",
            f"{tool} exists, but torch {torch.__version__} finds no GPU: check its build and the driver",
            True,
        )
    slow = "torch, which is slower: the CPU kernels need Linux on AArch64, or on x86-64 with AVX2"
    yield "kernels", "cpu" if HOST else slow, not HOST
    if HOST:
        from halimede.kernels.cpu.matrix_unit import matrix_unit_fault

        fault = matrix_unit_fault()
        yield "matrix unit", f"none: {fault}" if fault else MATRIX_UNIT, bool(fault) and MATRIX_UNIT != "none"
    if os.environ.get("TRITON_INTERPRET") == "1":
        yield from _choices(torch.device("cpu"))


def _accelerator(kind: str, count: int) -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    from halimede.kernels.backend import Precision
    from halimede.runner.selftest.fault import find_fault

    module, device = torch.get_device_module(kind), torch.device(kind, 0)
    try:
        for index in range(count):
            free, total = (size / 2**30 for size in module.mem_get_info(index))
            yield f"{kind}:{index}", f"{module.get_device_name(index)}, {free:.1f} of {total:.1f} GiB free", False
        backend = collectives(device)
        missing = not dist.is_backend_available(backend)
        yield "collectives", backend + " is not in this build of torch" * missing, missing and count > 1
    except Exception as error:  # whatever the driver or the plug-in raises
        yield "device", f"{type(error).__name__}: {error}", True
    for kernels in ("gpu", "reference"):
        fault = find_fault(kernels, device, Precision(torch.float16, torch.float16))
        yield "kernels", fault or f"the {kernels} kernels match the CPU's results", bool(fault)
        if kernels == "gpu" and not fault:
            yield from _choices(device)


def _choices(device: "torch.device") -> Iterator[Finding]:
    from halimede.kernels.gpu.card import find_card
    from halimede.runner.tuning.record import TuningRecord, record_path

    card = find_card(device)
    lines = list(TuningRecord.read(card).lines())
    yield (
        "tuning",
        str(record_path(card)) if lines else "none yet: a model's first start, or `halimede tune`, does it",
        False,
    )
    for line in lines:
        yield "", line, False
