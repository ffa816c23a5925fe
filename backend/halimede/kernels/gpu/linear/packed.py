"""Integer and FP4 weights, repacked on the device so that unpacking them takes a few instructions.

A step is four planes of SPAN inputs. A word of `low`, which is [steps, outputs, SPAN], holds the codes of four inputs
that lie SPAN apart. One shift and one mask then give a plane, in the registers where the dot wants it, two codes to a
register. At 5 and 6 bits, a byte of `high` has two more bits of each. Fewer than 4 bits take 4, and a
table's codes are replaced by their 8-bit values. `scales` is [steps, outputs, groups, 2]: a
scale, and either minus the zero or, where there is a min, the middle code's value, which keeps both roundings small.
"""

# mypy: allow-untyped-defs
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import Candidate, ProductCase, Size
from halimede.kernels.gpu.linear import base
from halimede.kernels.gpu.linear.base import DeviceLinear, DeviceProduct
from halimede.kernels.gpu.linear.tiled import Tile, launch, load_inputs
from halimede.kernels.gpu.linear.unpacking import FP4_PLACES, SPAN, widen_plane
from halimede.kernels.linear import PackedWeights, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import TABLES, Format, Part, Quantized

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

_STEP = 4 * SPAN.value
_SLAB = 1 << 25  # weights that are repacked at a time
_WIDENED_FROM_ROWS, _MOST_WIDENED = 128, 1 << 28  # weights


class PackedLinear(DeviceLinear):
    name = "packed"

    def supports(self, part: Part) -> bool:
        return isinstance(part, Quantized) and not (part.floats and part.bits == 8)

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        quantized = [part for part in parts if isinstance(part, Quantized)]
        first = quantized[0]
        steps, lines = triton.cdiv(first.depth, _STEP), len(parts) * len(first)
        group = _group(first.format, first.block)
        tensors = {
            "low": memory.take((steps, lines, SPAN.value), torch.int32 if _bits(first.format) == 8 else torch.int16)
        }
        if first.bits in (5, 6):
            tensors["high"] = memory.take((steps, lines, SPAN.value), torch.uint8)
        tensors["scales"] = memory.take((steps, lines, _STEP // group, 2), memory.dtype)
        height = max(_SLAB // first.depth, 1)
        for index, part in enumerate(quantized):
            for start in range(0, len(part), height):
                slab = part[start : start + height].map(lambda values: values.to(memory.device))
                line = index * len(part) + start
                for name, values in _repacked(slab, steps, group).items():
                    tensors[name][:, line : line + len(slab)] = values.transpose(0, 1)
        return tensors if first.order is None else tensors | {"order": memory.copy(first.order)}

    def rows_of(self, weights: PackedWeights, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return _widened(weights, rows, dtype)

    def candidates(self, case: ProductCase, card: CardProperties, size: Size) -> list[Candidate]:
        assert case.format
        itemsize, bits = getattr(torch, case.dtype).itemsize, max(_bits(case.format), 4)
        shapes, found = base.tiles(case, card, size, itemsize, _STEP, weight_bits=bits + 3), []
        if card.ptx and itemsize == 2 and bits < 8:
            found = [Candidate(f"paired {tile}", partial(_tiled, tile, True)) for tile in shapes]
            shapes = shapes[:1]
        shapes.append(base.portable_tile(itemsize, _STEP)._replace(m=16, stages=1))
        found += [Candidate(str(tile), partial(_tiled, tile, False)) for tile in shapes]
        small = case.outputs * case.depth <= _MOST_WIDENED
        if size.rows >= _WIDENED_FROM_ROWS and small and not (case.invariant or case.experts):
            found.insert(0 if size.rows > 256 else min(2, len(found) - 1), Candidate("widened torch.mm", _library))
        return found


def _bits(form: Format) -> int:
    return 8 if form.table else form.bits


def _group(form: Format, block: int) -> int:
    """The inputs that share a pair of `scales`."""
    return math.gcd(form.run or block, _STEP)


def _repacked(part: Quantized, steps: int, group: int) -> dict[str, Tensor]:
    """With the outputs first. Codes past the depth get the scale 0."""

    def by_group(values: Tensor | None, absent: float = 1) -> Tensor | float:
        return absent if values is None else values.float().repeat_interleave(part.depth // values.shape[1] // group, 1)

    def joined(fields: Tensor, bits: int) -> Tensor:
        return fields[:, :, 0] | fields[:, :, 1] << bits | fields[:, :, 2] << 2 * bits | fields[:, :, 3] << 3 * bits

    if part.table:
        values = (torch.tensor(TABLES[part.table], device=part.codes.device) + 128).to(torch.uint8)
        part = replace(part, bits=8, codes=values[part.codes.long()], table="")
    scales = torch.as_tensor(by_group(part.scales) * by_group(part.factors))
    if part.mins is None:
        offsets = torch.zeros_like(scales) - by_group(part.zeros, part.format.zero)
    else:
        offsets = scales * (1 << part.bits - 1) - by_group(part.mins) * by_group(part.min_multipliers)
    pairs = torch.stack([scales, offsets], dim=2)
    codes = F.pad(part.codes, (0, steps * _STEP - part.depth)).view(len(part), steps, 4, SPAN.value).int()
    pairs = F.pad(pairs, (0, 0, 0, steps * _STEP // group - pairs.shape[1]))
    packed = {"scales": pairs.unflatten(1, (steps, -1))}
    if part.floats:
        packed["low"] = torch.zeros_like(codes[:, :, 0])
        for plane, places in enumerate(FP4_PLACES):
            for bit, place in enumerate(reversed(places)):
                packed["low"] |= (codes[:, :, plane] >> bit & 1) << place
    else:
        packed["low"] = joined(codes, 8) if part.bits == 8 else joined(codes & 15, 4)
    return packed | {"high": joined(codes >> 4, 2)} if part.bits in (5, 6) else packed


def _named(weights: PackedWeights) -> dict[str, object]:
    form, scales = weights.format, weights.tensors["scales"]
    assert form
    kind = "floats" if form.floats else "mins" if form.offset == "mins" else "zeros"
    return dict(
        weights=weights.tensors["low"], high=weights.tensors.get("high"),
        scales=scales.view(torch.int32 if scales.itemsize == 2 else torch.int64), BITS=_bits(form), KIND=kind,
        GROUP=_group(form, weights.block),
    )  # fmt: skip


def _tiled(tile: Tile, paired: bool, ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    x = base.ordered_inputs(segment, product.x)
    launch(ops, tile, segment, product, x, LOOP=_packed_loop, NATIVE=paired, **_named(segment.weights))


def _library(ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    x = base.ordered_inputs(segment, product.x)
    base.dense_product(ops, segment, product, x, _widened(segment.weights, None, x.dtype)[:, : x.shape[1]])


def _widened(weights: PackedWeights, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    steps, lines, _ = weights.tensors["low"].shape
    out = weights.tensors["low"].new_empty(lines if rows is None else len(rows), steps * _STEP, dtype=dtype)
    _widen[triton.cdiv(len(out), 32), steps](out=out, rows=rows, count=len(out), all_lines=lines, **_named(weights))
    return out


@triton.jit
def _load_step(weights, high, scales, lines, all_lines, step, GROUP: tl.constexpr):
    GROUPS: tl.constexpr = 4 * SPAN // GROUP
    first, cells = step.to(tl.int64) * all_lines, lines * SPAN + tl.arange(0, SPAN)[None, :]
    words = tl.load(weights + first * SPAN + cells)
    pairs = tl.load(scales + first * GROUPS + (lines * GROUPS + tl.arange(0, GROUPS)[None, :]))
    if high is not None:
        return words, tl.load(high + first * SPAN + cells), pairs
    else:
        return words, words, pairs


@triton.jit
def _packed_loop(
    xs, x_scales, sources, x_rows, weights, high, scales, lines, all_lines, inputs, depth, first, steps,
    BITS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros([lines.shape[0], xs.shape[0]], tl.float32)
    tl.assume(steps > 0)  # or ptxas may wait after every wgmma
    for index in tl.range(steps, num_stages=STAGES):
        step = first + index
        words, tops, pairs = _load_step(weights, high, scales, lines, all_lines, step, GROUP)
        for plane in tl.static_range(4):
            right = load_inputs(xs, step * BLOCK_K + plane * SPAN, inputs, SPAN, RAGGED)
            left = widen_plane(words, tops, pairs, plane, BITS, KIND, NATIVE, right.dtype)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["count"])
def _widen(
    out, rows, count, weights, high, scales, all_lines, BITS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr
):
    places, step = tl.minimum(tl.program_id(0) * 32 + tl.arange(0, 32), count - 1)[:, None], tl.program_id(1)
    lines = places.to(tl.int64)
    if rows is not None:
        lines = tl.load(rows + places).to(tl.int64)
    words, tops, pairs = _load_step(weights, high, scales, lines, all_lines, step, GROUP)
    target = out + (places.to(tl.int64) * tl.num_programs(1) + step) * (4 * SPAN) + tl.arange(0, SPAN)[None, :]
    for plane in tl.static_range(4):
        values = widen_plane(words, tops, pairs, plane, BITS, KIND, False, out.dtype.element_ty)
        tl.store(target + plane * SPAN, values)
