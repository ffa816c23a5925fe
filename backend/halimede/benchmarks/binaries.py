"""Reads the code that the gpu kernels compile to for an H100, at the shapes of Llama-3-8B. It needs no card.

python -m halimede.benchmarks.binaries
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from prettytable import PrettyTable, TableStyle
from torch.utils._python_dispatch import TorchDispatchMode

from halimede.benchmarks.offline import CARDS, KernelLaunch, compiling_for
from halimede.kernels.backend import Precision
from halimede.kernels.batch import StepContext
from halimede.kernels.gpu.backend import GpuKernels
from halimede.kernels.gpu.choice import AttentionCase, DeltaCase, KernelCase, Size
from halimede.kernels.layers import Attention, DeltaShape, Linear, Norm
from halimede.kernels.weights.formats import LazyWeight, Part
from halimede.kernels.weights.samples import random_quantized
from halimede.models.layers import MLP, Block, Hidden, SelfAttention
from halimede.protocol.cache import CacheGroup
from halimede.runner.step.batch import BatchLimits, StagedWriter
from halimede.runner.tuning.trials import make_trial, product_case

_TARGET, _META = "sm_90", torch.device("meta")
_MOST_INSTRUCTIONS, _MOST_LAUNCHES = 4, 9
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass
class Loop:
    """An innermost loop that multiplies on tensor cores."""

    operations: list[str]

    def count(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, operation)) for operation in self.operations)


class LoopReport(NamedTuple):
    title: str
    size: Size
    tile: str
    instructions: float  # for each weight of a 4-bit loop; else 0
    spills: int
    wide_loads: int | None  # asynchronous ones. None if the loop waits on its own state, and not on memory
    wgmma: bool

    @property
    def met(self) -> bool:
        lean = self.instructions <= _MOST_INSTRUCTIONS and not self.spills
        return lean and self.wide_loads != 0 and (self.wgmma or self.size.rows <= 256)

    def cells(self) -> list[object]:
        instructions, loads = f"{self.instructions:.2f}" if self.instructions else "", self.wide_loads
        found = [instructions, self.spills, "" if loads is None else loads, "yes" if self.wgmma else "no"]
        return [self.title, self.size, self.tile, *found, "met" if self.met else "MISSED"]


def main() -> int:
    argparse.ArgumentParser(prog="binaries", description=__doc__).parse_args()
    reports = [report(*kernel) for kernel in kernels()]
    columns = ["kernel", "rows", "tile", "instructions a weight", "spills", "wide async loads", "wgmma", "verdict"]
    table = PrettyTable(columns)
    table.set_style(TableStyle.MARKDOWN)
    table.align = "l"
    table.add_rows([each.cells() for each in reports])
    print(f"Triton {triton.__version__}, {_TARGET}\n\n{table}\n")
    met = all(each.met for each in reports)
    for form in (None, "fp8", "AWQ"):
        names = layer_launches(form)
        met &= len(names) <= _MOST_LAUNCHES
        verdict = "met" if len(names) <= _MOST_LAUNCHES else "MISSED"
        print(f"A dense layer's decode, {form or 'bfloat16'}: {len(names)} launches, {verdict} ({', '.join(names)})")
    return int(not met)


def inner_loops(cubin: bytes) -> list[Loop]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    code = [(int(address, 16), operation, rest) for address, operation, rest in _INSTRUCTION.findall(text)]
    jumps = [
        (int(found[1], 16), at)
        for at, name, rest in code
        if name.startswith("BRA") and (found := re.search(r"0x(\w+)", rest))
    ]
    loops = {
        span: Loop([name for at, name, _ in code if span[0] <= at <= span[1]]) for span in jumps if span[0] < span[1]
    }
    spans = [span for span, loop in loops.items() if loop.count(r"\w+MMA")]
    return [loops[a, b] for a, b in spans if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in spans)]


def kernels() -> Iterator[tuple[str, KernelCase, Size]]:
    gated: dict[str, Any] = {"activation": "silu", "gated": True}
    for form in ("AWQ", "Q4_0", "Q4_K", "MXFP4", "fp8", None):
        for rows in (16, 4096):
            yield (
                f"{form or 'bfloat16'}, gate and up",
                product_case(form, "bfloat16", 28672, 4096, prequantized=form == "fp8", **gated),
                Size(rows),
            )
        yield f"{form or 'bfloat16'}, down", product_case(form, "bfloat16", 4096, 14336), Size(16)
    experts = product_case("MXFP4", "bfloat16", 5760, 2880, experts=32, top_k=4, shared_input=True, **gated)
    yield from (("MXFP4, experts", experts, Size(rows)) for rows in (16, 4096))
    for cache in ("bfloat16", "float8_e4m3fn"):
        case = AttentionCase("attention", "bfloat16", False, 32, 8, 128, cache, 16, 8192)
        yield from ((f"attention, {cache} cache", case, size) for size in (Size(32), Size(4096, True)))
    latent = AttentionCase("attention", "bfloat16", False, 128, 1, 576, "bfloat16", 16, 8192, latent=512)
    windowed = AttentionCase("attention", "bfloat16", False, 64, 8, 64, "bfloat16", 16, 8192, window=128, sinks=True)
    for title, case in ("latent attention", latent), ("attention, window and sinks", windowed):
        yield from ((title, case, size) for size in (Size(32), Size(4096, True)))
    yield "delta rule", DeltaCase("delta", "bfloat16", False, DeltaShape(16, 32, 128, 128, 4), 512), Size(1024, True)


def report(title: str, case: KernelCase, size: Size) -> LoopReport:
    """Of the likeliest candidate that is ours."""
    trial = make_trial(case, _META, CARDS[_TARGET])
    name = next(each.name for each in trial.kernels.selector.candidates(case, size) if "warps" in each.name)
    trial.use(size, name)
    with compiling_for(_TARGET) as launches:
        trial.workload(size, size.rows)()
    launch = next(each for each in launches if each.name in ("_matmul", "_attend", "scan_chunks"))
    loops = inner_loops(launch.binary.asm["cubin"])
    loads = None if isinstance(case, DeltaCase) else max(loop.count(r"LDGSTS\S*\.128|UTMALDG") for loop in loops)
    spills, wgmma = sum(loop.count("LDL|STL") for loop in loops), all(loop.count(r"\wGMMA") for loop in loops)
    return LoopReport(title, size, name, _instructions_for_a_weight(launch, loops), spills, loads, wgmma)


def _instructions_for_a_weight(launch: KernelLaunch, loops: list[Loop]) -> float:
    given = launch.arguments
    if given.get("BITS") != 4:
        return 0
    return max(len(loop.operations) for loop in loops) * 32 * given["num_warps"] / (given["BLOCK_N"] * given["BLOCK_K"])


class _TorchLaunches(TorchDispatchMode):
    def __init__(self, launches: list[KernelLaunch]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, operation: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not (operation.is_view or "empty" in operation.__name__):
            self._launches.append(KernelLaunch(operation.__name__, {}, None))
        if "out" in (kwargs or {}):  # not all of these can run on the meta device
            return kwargs["out"]
        return operation(*args, **kwargs or {})


def layer_launches(form: str | None, rows: int = 1) -> list[str]:
    """With the candidates that are the likeliest on that card."""
    writer = StagedWriter(BatchLimits(rows, rows, (CacheGroup.full(16, 8192),), 1), _META)
    backend = GpuKernels(writer.batch, Precision(torch.bfloat16, torch.bfloat16), card=CARDS[_TARGET])

    def matrix(outputs: int, inputs: int, **options: Any) -> Any:
        part: Part = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=_META)
        if form:
            row = random_quantized(form, 1, inputs, torch.Generator())
            part = row.map(lambda values: values.to(_META).expand(outputs, -1))
        return backend.matrices.load(Linear(LazyWeight("", (outputs, inputs), lambda: [part]), **options))

    norm, core = Norm(torch.empty(4096, device=_META), 1e-5), backend.add_attention(Attention(32, 8, 128, 1.0))
    mlp = MLP(matrix(28672, 4096, activation="silu", gated=True), matrix(4096, 14336))
    block = Block(norm, SelfAttention(matrix(6144, 4096), core, matrix(4096, 4096)), norm, mlp)
    ops, x = backend.ops(StepContext(rows, rows), backend.layout.allocate(1)), backend.buffer(rows, 4096)
    angles = torch.empty(rows, 128, device=_META)
    with compiling_for(_TARGET, build=False) as launches, _TorchLaunches(launches):
        block.finish(ops, *block.attend(ops, Hidden(x, x), angles))
    return [launch.name.strip("_") for launch in launches]


if __name__ == "__main__":
    sys.exit(main())
