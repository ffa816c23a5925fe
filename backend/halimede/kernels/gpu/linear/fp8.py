"""E4M3 weights, with float32 scales as [blocks, outputs].

Where the card multiplies FP8, the inputs are quantized too: for each token, or for each token and block of 128.
Otherwise the weights are widened in registers.
"""

# mypy: allow-untyped-defs
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import Candidate, ProductCase, Size
from halimede.kernels.gpu.linear import base
from halimede.kernels.gpu.linear.base import DeviceLinear, DeviceProduct
from halimede.kernels.gpu.linear.tiled import Tile, launch, load_inputs
from halimede.kernels.linear import PackedWeights, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Part, Quantized

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

E4M3 = torch.float8_e4m3fn
_BLOCK = 128
_FEW_ROWS = 32  # up to here, a launch that only quantizes costs more than it saves


class Fp8Linear(DeviceLinear):
    name, takes_fp8 = "fp8", True

    def supports(self, part: Part) -> bool:
        return isinstance(part, Quantized) and part.floats and part.bits == 8

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        quantized = [part for part in parts if isinstance(part, Quantized)]
        first = quantized[0]
        codes = memory.take((len(parts), *first.codes.shape), torch.uint8)
        for target, part in zip(codes, quantized, strict=True):
            target.copy_(part.codes)
        scales = memory.copy(torch.cat([part.scales for part in quantized]).T, torch.float32)
        order = {} if first.order is None else {"order": memory.copy(first.order)}
        return {"codes": codes.flatten(0, 1), "scales": scales, **order}

    def rows_of(self, weights: PackedWeights, rows: Tensor, dtype: torch.dtype) -> Tensor:
        values = weights.tensors["codes"].index_select(0, rows).view(E4M3).float().unflatten(1, (-1, weights.block))
        return (values * weights.tensors["scales"].index_select(1, rows).T[..., None]).flatten(1).to(dtype)

    def candidates(self, case: ProductCase, card: CardProperties, size: Size) -> list[Candidate]:
        itemsize, blocked = getattr(torch, case.dtype).itemsize, case.block < case.depth
        step = math.gcd(case.block, _BLOCK) if blocked else 0
        shapes = [
            *base.tiles(case, card, size, itemsize, step, weight_bits=8),
            base.portable_tile(itemsize, min(step, 64)),
        ]
        *widening, portable = [Candidate(f"widening {tile}", partial(_widening, tile)) for tile in shapes]
        if not card.fp8 or itemsize != 2 or case.inputs != case.depth or (blocked and case.block != _BLOCK):
            return [*widening, portable]
        native = [Candidate(f"fp8 {tile}", partial(_native, tile)) for tile in base.tiles(case, card, size, 1, step)]
        by_library = card.capability == 90 if blocked else card.capability >= 89
        if by_library and not (case.invariant or case.experts or case.outputs % 16):
            native.insert(0, Candidate("fp8 scaled_mm", _library))
        widens = card.interpreted or (base.rows_each(case, size) <= _FEW_ROWS and not case.prequantized)
        if widens and not case.invariant:
            return [*widening[:1], *native, *widening[1:], portable]
        return [*native[:2], *widening[:1], *native[2:], *widening[1:], portable]

    def input_group(self, case: ProductCase, candidate: Candidate) -> int | None:
        return case.block if candidate.name.startswith("fp8") else None


def _library(ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    weights = segment.weights
    x, x_scales = ops.as_fp8(product.x, weights.block)
    codes, scales = weights.tensors["codes"].view(E4M3).T, weights.tensors["scales"]
    own = x_scales.T if len(scales) > 1 else x_scales.view(-1, 1)

    def multiply(out: Tensor) -> None:
        direct = out.stride(0) == out.shape[1]
        whole = out.as_strided((len(x), out.shape[1]), out.stride()) if direct else out.new_empty(len(x), out.shape[1])
        torch._scaled_mm(x, codes, scale_a=own, scale_b=scales, out_dtype=out.dtype, out=whole)
        if segment.bias is not None:
            torch.add(whole[: len(out)], segment.bias[0], out=out)
        elif not direct:
            out.copy_(whole[: len(out)])

    base.through_library(ops, segment, product, multiply)


def _native(tile: Tile, ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    x, x_scales = ops.as_fp8(product.x, segment.weights.block)
    launch(ops, tile, segment, product, x, x_scales=x_scales, **_named(segment.weights, True))


def _widening(tile: Tile, ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
    x, converts = base.ordered_inputs(segment, product.x), ops.kernels.card.capability >= 89
    launch(ops, tile, segment, product, x, **_named(segment.weights, converts))


def _named(weights: PackedWeights, native: bool) -> dict[str, object]:
    codes, group = weights.tensors["codes"], weights.block * (weights.block < weights.depth)
    codes = codes.view(E4M3) if native else codes
    return dict(LOOP=_fp8_loop, weights=codes, scales=weights.tensors["scales"], GROUP=group, NATIVE=native)


@triton.jit
def _fp8_loop(
    xs, x_scales, sources, x_rows, weights, high, scales, lines, all_lines, inputs, depth, first, steps,
    BITS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr, BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """GROUP is the inputs that share a scale, or 0 for all. Unless NATIVE, the weights come as bytes."""
    sums, ws = tl.zeros([lines.shape[0], xs.shape[0]], tl.float32), weights + lines * depth
    UNIT: tl.constexpr = 1.0 if NATIVE else 256.0
    tl.assume(steps > 0)  # or ptxas may wait after every wgmma
    for step in tl.range(steps, num_stages=STAGES):
        begin = (first + step) * BLOCK_K
        left = load_inputs(ws, begin, inputs, BLOCK_K, RAGGED)
        right = tl.trans(load_inputs(xs, begin, inputs, BLOCK_K, RAGGED))
        if not NATIVE:  # as the bits of a float16
            bits = left.to(tl.uint16)
            left = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        if x_scales is None:  # straight to bfloat16 would take a slow instruction for each weight
            left = left.to(tl.float32).to(right.dtype)
        if GROUP:
            factors = tl.load(scales + begin // GROUP * all_lines + lines) * UNIT
            if x_scales is not None:
                factors = factors * tl.load(x_scales + begin // GROUP * x_rows + sources)[None, :]
            sums += tl.dot(left, right, input_precision="ieee") * factors
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee")
    if not GROUP:
        sums *= tl.load(scales + lines) * UNIT
        if x_scales is not None:
            sums *= tl.load(x_scales + sources)[None, :]
    return sums
