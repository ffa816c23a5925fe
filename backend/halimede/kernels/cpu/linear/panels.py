"""What the CPU's linear methods share: strips of two panels, their tasks, and the end of each product.

A panel is 16 outputs. In a gated matrix, a strip holds 16 gates and their values.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from halimede.kernels.cpu.rowwise import gated_by
from halimede.kernels.cpu.runtime import simd
from halimede.kernels.cpu.runtime.compiler import Argument, native
from halimede.kernels.cpu.runtime.pool import NO_FLOATS, NO_INTEGERS, Grid, Kernel
from halimede.kernels.cpu.runtime.recording import Buffer
from halimede.kernels.cpu.runtime.simd import LANES, Ptr, Vec, exp, fma, if_less, load, load_first, maximum, store_first
from halimede.kernels.linear import LinearMethod, PackedWeights, Product, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Part

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_SLAB = 1 << 20  # weights converted at a time, to bound the memory that loading needs
_LISTED = -1
_ACTIVATIONS = {
    None: 0,
    "silu": 1,
    "gelu_tanh": 2,
    "relu": 3,
    "swiglu_oai": 4,
    "gelu": 5,
    "relu2": 6,
    "swiglu_clamped": 7,
}


class Jobs(NamedTuple):
    """Each is three integers: an expert, or if `listed` a strip, then its first row and the end of its rows."""

    number: Tensor
    table: Buffer
    listed: bool = False


class PanelLinear(LinearMethod["CpuOps", Buffer, Jobs]):
    def load_bias(self, bias: Tensor | None, weights: PackedWeights, gated: bool, memory: WeightMemory) -> Tensor:
        bias = torch.zeros(weights.count, weights.outputs) if bias is None else bias.float()
        return bias[:, strip_rows(weights.outputs, gated)].contiguous()


def launch(
    ops: "CpuOps", kernel: Kernel, segment: Segment, product: Product[Buffer, Jobs], block: int, **own: Argument
) -> None:
    """A task is a strip of `block` rows, or of a job. Beside its `own` arguments, the kernel gets those of `finish`."""
    matrix, jobs, terms, first = product.matrix, product.routes, product.terms, segment.first
    strips = count_strips(segment.weights.outputs, matrix.gated)
    if jobs is None:
        grid, expert_strips = Grid(product.x.count, block, strips), 0
    elif jobs.listed:
        grid, expert_strips = Grid(jobs.number, 1), _LISTED
    else:
        grid, expert_strips = Grid(jobs.number, 1, strips), strips
    assert segment.bias is not None
    ops.launch(
        kernel, grid, **own,
        out=product.out.tensor[:, first:], stride=product.out.width, outputs=segment.weights.outputs >> matrix.gated,
        bias=segment.bias, activation=_ACTIVATIONS[matrix.activation], gated=matrix.gated, scale=matrix.scale,
        limit=matrix.limit, jobs=jobs.table.tensor if jobs else NO_INTEGERS, expert_strips=expert_strips,
        terms=terms.tensor[:, first:] if terms else NO_FLOATS, terms_stride=terms.width if terms else 0,
        adapters=ops.by_adapter.slots if terms else NO_INTEGERS,
    )  # fmt: skip


def block_rows(row_bytes: int, tile_rows: int, cached_bytes: int) -> int:
    """Long rows overflow the cache rather than let the weights be read for too few of them."""
    return min(max(cached_bytes // row_bytes, 64), 264) // tile_rows * tile_rows


def count_strips(outputs: int, gated: bool) -> int:
    return -(-outputs // 2 // LANES) if gated else -(-outputs // (2 * LANES))


def strip_rows(count: int, gated: bool) -> Tensor:
    """The row that each column of the panels holds. The last strip is filled up with repeats, which nothing keeps."""
    if not gated:
        return torch.arange(count + -count % (2 * LANES)).clamp(max=count - 1)
    half = count // 2
    gates = torch.arange(half + -half % LANES).clamp(max=half - 1).view(-1, LANES)
    return torch.stack([gates, gates + half], dim=1).flatten()


def slab_rows(parts: Sequence[Part], gated: bool, inputs: int) -> Iterator[tuple[slice, Any, Tensor]]:
    """A few panels at a time: their places among all the parts' panels, their part, and their rows in it."""
    start, rows = 0, strip_rows(len(parts[0]), gated)
    for part in parts:
        for some in rows.split(max(_SLAB // (inputs * LANES), 1) * LANES):
            end = start + len(some) // LANES
            yield slice(start, end), part, some
            start = end


def slabs(parts: Sequence[Part], gated: bool, inputs: int) -> Iterator[tuple[slice, Any]]:
    """The same, with those rows' weights."""
    return ((place, part[rows]) for place, part, rows in slab_rows(parts, gated, inputs))


@native
def locate(start: int, stop: int, strip: int, jobs: Ptr, expert_strips: int) -> tuple[int, int, int, int]:
    """A task's rows, its strip of the output, and its strip of the weights.

    Unless `expert_strips` is 0, `start` names one of the `Jobs`.
    """
    if not expert_strips:
        return start, stop, strip, strip
    which, start, stop = jobs[3 * start], jobs[3 * start + 1], jobs[3 * start + 2]
    if expert_strips == _LISTED:
        return start, stop, which, which
    return start, stop, strip, strip + which * expert_strips


@native
def finish(
    out: Ptr, stride: int, outputs: int, sums: Ptr, start: int, stop: int, strip: int, bias: Ptr, activation: int,
    gated: int, scale: float, limit: float, first_scale: Vec, second_scale: Vec, terms: Ptr, terms_stride: int,
    adapters: Ptr,
) -> None:  # fmt: skip
    """Writes a strip's sums out, scaled, with their bias and activation.

    Unless `terms_stride` is 0, a row that has an adapter first takes that one's terms, and its gains after them.
    """
    column = strip * (LANES if gated else 2 * LANES)
    first_bias, second_bias = load(bias), load(bias + LANES)
    for row in range(start, stop):
        at, to = sums + (row - start) * 2 * LANES, out + (row * stride + column)
        first, second = fma(load(at), first_scale, first_bias), fma(load(at + LANES), second_scale, second_bias)
        if terms_stride and adapters[row] >= 0:
            own, gap = terms + (row * terms_stride + column), outputs if gated else LANES
            gains, left = own + terms_stride // 2, outputs - column - (0 if gated else LANES)
            first = fma(first, load_first(gains, outputs - column), load_first(own, outputs - column))
            second = fma(second, load_first(gains + gap, left), load_first(own + gap, left))
        if activation in (4, 7):
            first = if_less(limit, first, limit, first)
            second = maximum(if_less(limit, second, limit, second), -limit) + (1 if activation == 4 else 0)
        first = _activate(first, activation)
        if gated:
            store_first(to, outputs - column, first * second * scale)
        else:
            store_first(to, outputs - column, first * scale)
            store_first(to + LANES, outputs - column - LANES, _activate(second, activation) * scale)


@native
def _activate(x: Vec, activation: int) -> Vec:
    if activation == 0:
        return x
    if activation == 3:
        return maximum(x, 0)
    if activation == 6:
        return maximum(x, 0) * maximum(x, 0)
    if activation == 5:  # max(x, 0) less |x| times the normal tail, which is Abramowitz and Stegun's 26.2.17
        size = simd.absolute(x)
        t = simd.splat(1) / fma(size, 0.2316419, 1)
        series = fma(fma(fma(fma(t, 0.5307027145, -0.7265760135), t, 0.7107068705), t, -0.142248368), t, 0.127414796)
        return maximum(x, 0) - size * t * series * exp(x * x * -0.5)
    # GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
    if activation == 2:
        return gated_by(x, x * fma(x * x, 0.0713548162726, 1.5957691216057))
    return gated_by(x, x * 1.702 if activation == 4 else x)
