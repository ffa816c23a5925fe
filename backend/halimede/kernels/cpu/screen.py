"""Finds the few strips of the output head that can hold a row's largest logit, from a copy with fewer bits.

With w an output's weights and x the row, and primes for their rounded forms, by Cauchy and Schwarz

    |w.x - w'.x'| <= |w - w'| |x'| + |w| |x - x'|

An output is ruled out if its estimate plus this bound is below another's estimate minus its own. The rest are computed
in full, so the largest logit and its place are exactly those of the whole head.
"""

import math

import torch

from halimede.kernels.cpu.simd import LANES, Ptr, absolute, fma, keep, largest, load, load_first, maximum, splat, total
from halimede.kernels.formats import GROUP, Part, Quantized
from halimede.kernels.quantize import to_searched

MOST_ROWS = 4  # past these, arithmetic and not reading is what a head costs
_SLAB = 4096  # rows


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
