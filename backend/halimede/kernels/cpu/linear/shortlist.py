"""Shortlists the strips of the output head that can hold a row's largest logit, from an estimate with fewer bits.

With w an output's weights and x the row, and primes for their rounded forms, by Cauchy and Schwarz

    |w.x - w'.x'| <= |w - w'| |x'| + |w| |x - x'|

An output is ruled out if its estimate plus this bound is below another's estimate minus its own. The rest are computed
in full, so the largest logit and its place are exactly those of the whole head. Where the head itself rounds x to
bfloat16, that distance counts too.
"""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from halimede.kernels.batch import StepContext
from halimede.kernels.cpu.linear.panels import Jobs, count_strips
from halimede.kernels.cpu.runtime.pool import Grid
from halimede.kernels.cpu.runtime.recording import Buffer, integers
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Ptr,
    absolute,
    fma,
    keep,
    largest,
    load,
    load_first,
    maximum,
    round_to_bfloat16,
    splat,
    total,
)
from halimede.kernels.linear import Matrix
from halimede.kernels.weights.formats import GROUP, Part, Quantized, as_floats
from halimede.kernels.weights.lora import Lora
from halimede.kernels.weights.quantize import to_searched

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_MOST_ROWS = 4  # past these, arithmetic and not reading is what a head costs
ESTIMATE_BITS = 6
_SLAB = 4096  # rows
_RETRY = 16  # steps, after which the slower way is timed again


class Shortlist:
    """Both ways are recorded, and the one that a step does not take is given no rows."""

    def __init__(self, lora: Lora | None) -> None:
        self._lora, self._timer, counts = lora, Timer(), integers(3)
        self._whole, self._estimated, self._listed = counts.split(1)
        self._counts = counts.numpy()

    def record(self, ops: "CpuOps", x: Buffer, head: Matrix, estimate: Matrix) -> Buffer:
        out = ops.new(x, head.outputs)
        ops.multiply(Buffer(x.tensor, self._whole), head, out=out)
        x, jobs = Buffer(x.tensor, self._estimated), integers(3 * count_strips(head.outputs, False))
        ops.multiply(x, estimate, out=out)
        norms = estimate.segments[0].weights.tensors["norms"]
        ops.launch(
            choose_strips, Grid(x.count), count=self._listed, jobs=jobs, estimates=out.tensor, outputs=out.width,
            x=x.tensor, width=x.width, norms=norms, padded=norms.shape[1], scale=head.scale,
            rounds=ops.kernels.precision.bfloat16_products,
        )  # fmt: skip
        return ops.multiply(x, head, Jobs(self._listed, Buffer(jobs.view(-1, 3), self._listed), listed=True), out=out)

    def run(self, replay: Callable[[], None], context: StepContext) -> None:
        adapted = self._lora and self._lora.used  # the bounds know nothing of an adapter on the head
        timed = context.greedy and context.picks <= _MOST_ROWS and not adapted
        estimated = context.picks if timed and self._timer.start(context.picks) else 0
        self._counts[:] = context.picks - estimated, estimated, 0
        replay()
        if timed:
            self._timer.stop()


class Timer:
    """A shortlist pays only where memory is slow and the text leaves few strips, so each step goes the faster way."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._steps = clock, 0
        self._seconds = [[0.0, 0.0] for _ in range(_MOST_ROWS + 1)]  # by rows: of the whole head, and of a shortlist
        self._rows, self._listing, self._began = 0, False, 0.0  # of the step that is running

    def start(self, rows: int) -> bool:
        """Whether to make a shortlist."""
        self._steps += 1
        whole, listed = self._seconds[rows]
        self._listing = listed > whole if self._steps % _RETRY == 0 else listed <= whole
        self._rows, self._began = rows, self._clock()
        return self._listing

    def stop(self) -> None:
        means = self._seconds[self._rows]
        seconds, mean = self._clock() - self._began, means[self._listing]
        if 0 < mean < 2 * seconds:
            means[self._listing] += (min(seconds, 2 * mean) - mean) / 4
        else:  # the first timing, or the mean is of cold steps
            means[self._listing] = seconds


def make_estimate(weight: Part) -> tuple[Quantized, torch.Tensor]:
    """The copy, and [2, outputs padded to strips]: each output's |w - w'|, and its |w|."""
    parts, norms = [], []
    for start in range(0, len(weight), _SLAB):
        rows = weight[start : start + _SLAB]
        exact = as_floats(rows).float()
        parts.append(to_searched(exact, ESTIMATE_BITS, mins=False))
        size, rounding = exact.norm(dim=1), 4 * exact.shape[1] * torch.finfo(torch.float32).eps  # of both sums
        norms.append(torch.stack([(exact - parts[-1].dequantize()).norm(dim=1) + rounding * size, size]))
    copy = parts[0].with_tensors({name: torch.cat([p.tensors[name] for p in parts]) for name in parts[0].tensors})
    return copy, torch.nn.functional.pad(torch.cat(norms, dim=1), (0, -len(weight) % (2 * LANES)))


def choose_strips(
    _: int, rows: int, __: int, scratch: Ptr, count: Ptr, jobs: Ptr, estimates: Ptr, outputs: int, x: Ptr, width: int,
    norms: Ptr, padded: int, rounds: int, scale: float,
) -> None:  # fmt: skip
    """Lists a job for each strip that some row cannot rule out. A NaN rules nothing out."""
    strips = padded // (2 * LANES)
    for strip in range(strips):
        scratch[strip] = 0
    for row in range(rows):
        squares, lost, steps = splat(0), splat(0), 0.0
        for at in range(0, width, GROUP):
            low = load_first(x + (row * width + at), width - at)
            high = load_first(x + (row * width + at + LANES), width - at - LANES)
            squares = fma(high, high, fma(low, low, squares))
            steps += GROUP * (largest(maximum(absolute(low), absolute(high))) / 254) ** 2  # half a step, at worst
            low, high = low - round_to_bfloat16(low), high - round_to_bfloat16(high)
            lost = fma(high, high, fma(low, low, lost))
        moved = (math.sqrt(steps) + rounds * math.sqrt(total(lost))) * scale * 1.001
        length = math.sqrt(total(squares)) * scale * 1.001 + moved

        own, floor = estimates + row * outputs, splat(-math.inf)
        for at in range(0, outputs, LANES):
            bound = fma(load(norms + at), length, load(norms + (padded + at)) * moved)
            floor = maximum(floor, keep(load_first(own + at, outputs - at) - bound, 0, outputs - at, -math.inf))
        least = largest(floor)
        for at in range(0, outputs, LANES):
            bound = fma(load(norms + at), length, load(norms + (padded + at)) * moved)
            if not largest(keep(load_first(own + at, outputs - at) + bound, 0, outputs - at, -math.inf)) < least:
                scratch[at // (2 * LANES)] = 1
    listed = 0
    for strip in range(strips):
        if scratch[strip]:
            jobs[3 * listed], jobs[3 * listed + 1], jobs[3 * listed + 2] = strip, 0, rows
            listed += 1
    count[0] = listed
