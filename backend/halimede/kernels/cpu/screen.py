"""Finds the few strips of the output head that can hold a row's largest logit, from a copy with fewer bits.

With w an output's weights and x the row, and primes for their rounded forms, by Cauchy and Schwarz

    |w.x - w'.x'| <= |w - w'| |x'| + |w| |x - x'|

An output is ruled out if its estimate plus this bound is below another's estimate minus its own. The rest are computed
in full, so the largest logit and its place are exactly those of the whole head.
"""

import math
import time
from collections.abc import Callable

import torch

from halimede.kernels.cpu.simd import LANES, Ptr, absolute, fma, keep, largest, load, load_first, maximum, splat, total
from halimede.kernels.formats import GROUP, Part, Quantized
from halimede.kernels.quantize import to_searched

MOST_ROWS = 4  # past these, arithmetic and not reading is what a head costs
_SLAB = 4096  # rows
_RETRY = 16  # steps, after which the slower way is timed again


class Timer:
    """Screening pays only where memory is slow and the text leaves few strips, so each step goes the faster way."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._steps = clock, 0
        self._seconds = [[0.0, 0.0] for _ in range(MOST_ROWS + 1)]  # by rows: of the whole head, and screened
        self._rows, self._screening, self._began = 0, False, 0.0  # of the step that is running

    def start(self, rows: int) -> bool:
        """Whether to screen."""
        self._steps += 1
        whole, screened = self._seconds[rows]
        self._screening = screened > whole if self._steps % _RETRY == 0 else screened <= whole
        self._rows, self._began = rows, self._clock()
        return self._screening

    def stop(self) -> None:
        means = self._seconds[self._rows]
        seconds, mean = self._clock() - self._began, means[self._screening]
        if 0 < mean < 2 * seconds:
            means[self._screening] += (min(seconds, 2 * mean) - mean) / 4
        else:  # the first timing, or the mean is of cold steps
            means[self._screening] = seconds


def make_screen(weight: Part, bits: int) -> tuple[Quantized, torch.Tensor]:
    """The copy, and [2, outputs padded to strips]: each output's |w - w'|, and its |w|."""
    parts, norms = [], []
    for start in range(0, len(weight), _SLAB):
        rows = weight[start : start + _SLAB]
        exact = rows.dequantize() if isinstance(rows, Quantized) else rows.float()
        parts.append(to_searched(exact, bits, mins=False))
        size, rounding = exact.norm(dim=1), 4 * exact.shape[1] * torch.finfo(torch.float32).eps  # of both sums
        norms.append(torch.stack([(exact - parts[-1].dequantize()).norm(dim=1) + rounding * size, size]))
    copy = parts[0].with_tensors({name: torch.cat([p.tensors[name] for p in parts]) for name in parts[0].tensors})
    return copy, torch.nn.functional.pad(torch.cat(norms, dim=1), (0, -len(weight) % (2 * LANES)))


def choose_strips(
    _: int, rows: int, __: int, scratch: Ptr, count: Ptr, jobs: Ptr, estimates: Ptr, outputs: int, x: Ptr, width: int,
    norms: Ptr, padded: int, scale: float,
) -> None:  # fmt: skip
    """Lists a job for each strip that some row cannot rule out. A NaN rules nothing out."""
    strips = padded // (2 * LANES)
    for strip in range(strips):
        scratch[strip] = 0
    for row in range(rows):
        squares, steps = splat(0), 0.0
        for at in range(0, width, GROUP):
            low = load_first(x + (row * width + at), width - at)
            high = load_first(x + (row * width + at + LANES), width - at - LANES)
            squares = fma(high, high, fma(low, low, squares))
            steps += GROUP * (largest(maximum(absolute(low), absolute(high))) / 254) ** 2  # half a step, at worst
        moved = math.sqrt(steps) * scale * 1.001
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
