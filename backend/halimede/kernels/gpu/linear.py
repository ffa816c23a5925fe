"""Matrices on a device. Quantized codes stay packed, and the kernel unpacks them in registers."""

# mypy: allow-untyped-defs
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.linear import LinearMethod, PackedWeights, Product, Segment
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import GROUP, Part, Quantized, joined

_TENSORS = ("low", "high", "scales", "offsets", "multipliers", "min_multipliers", "order")


class ExpertRoutes(NamedTuple):
    """A token's choice of an expert is a pair, numbered token * top_k + choice."""

    members: Tensor  # [experts, tokens]: each expert's pairs
    counts: Tensor  # [experts]: how many it has
    shares: Tensor | None = None  # a factor on each pair's row


class PackedLinear(LinearMethod[EagerOps, Tensor, ExpertRoutes]):
    """A row for each output. `low` has bytes at 8 bits, and else the low nibbles, the even input's first. At 5 and 6
    bits, `high` has the bits above, lowest first. `offsets` are zeros or mins.
    """

    name = "packed"

    def supports(self, part: Part) -> bool:
        return isinstance(part, Quantized)

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        part = joined(parts, memory.dtype)
        assert isinstance(part, Quantized)
        tensors = {
            "low": part.codes if part.bits == 8 else _packed(part.codes & 15, 4),
            "high": _packed(part.codes >> 4, part.bits - 4) if part.bits in (5, 6) else None,
            "scales": part.scales,
            "offsets": part.mins if part.zeros is None else part.zeros,
            "multipliers": part.multipliers,
            "min_multipliers": part.min_multipliers,
            "order": part.order,
        }
        return {name: memory.copy(values) for name, values in tensors.items() if values is not None}

    def apply(self, ops: EagerOps, segment: Segment, product: Product[Tensor, ExpertRoutes]) -> None:
        """Under `batch_invariant`, the tile is the same for any number of rows, and so is the order of each sum."""
        weights, x, out, routes = segment.weights, product.x, product.out, product.routes
        # With few rows the time goes into reading weights, which narrow, deep tiles spread over more of the device.
        rows, columns, depth = (16, 32, 256) if len(out) <= 16 * weights.count else (64, 128, 128)
        if ops.kernels.precision.batch_invariant:
            rows, columns, depth = 32, 64, 256
        tiles = min(len(out), (len(out) + weights.count * (rows - 1)) // rows)  # an expert's last is partly empty
        _matmul[tiles, triton.cdiv(weights.outputs, columns)](
            out=out[:, segment.first :], x=x, bias=segment.bias, members=routes and routes.members,
            counts=routes and routes.counts, shares=routes and routes.shares,
            tokens=routes.members.shape[1] if routes else len(x), **_named(weights),
            OUTPUTS=weights.outputs, STRIDE=out.shape[1], FAN=len(out) // len(x), ROWS=rows, COLUMNS=columns,
            SPAN=depth // x.itemsize, EXPERTS=weights.count, WIDTH=triton.next_power_of_2(weights.count),
            num_stages=2 if torch.version.hip else 3,
        )  # fmt: skip

    def embed(self, ops: EagerOps, weights: PackedWeights, ids: Tensor, first: int, scale: float) -> Tensor:
        rows = ids[: ops.rows] - first
        held = (rows >= 0) & (rows < weights.outputs)
        return self.look_up(weights, rows * held, ops.kernels.dtype).mul_(scale).masked_fill_(~held[:, None], 0)

    def look_up(self, weights: PackedWeights, rows: Tensor, dtype: torch.dtype) -> Tensor:
        out = torch.empty(len(rows), weights.inputs, dtype=dtype, device=rows.device)
        _lookup[len(rows), triton.cdiv(weights.depth, 1024)](out=out, rows=rows, **_named(weights), SPAN=1024)
        return out


class UnquantizedLinear(PackedLinear):
    """The vendor's library multiplies, unless there are experts or the order of sums must be fixed."""

    name = "unquantized"

    def supports(self, part: Part) -> bool:
        return isinstance(part, Tensor)

    def load(self, parts: Sequence[Part], gated: bool, memory: WeightMemory) -> dict[str, Tensor]:
        weight = joined(parts, memory.dtype)
        assert isinstance(weight, Tensor)
        return {"low": memory.copy(weight)}

    def apply(self, ops: EagerOps, segment: Segment, product: Product[Tensor, ExpertRoutes]) -> None:
        weight = segment.weights.tensors["low"]
        if product.routes or len(product.matrix.segments) > 1 or ops.kernels.precision.batch_invariant:
            super().apply(ops, segment, product)
        elif segment.bias is None:
            torch.mm(product.x, weight.T, out=product.out)
        else:
            torch.addmm(segment.bias[0], product.x, weight.T, out=product.out)

    def look_up(self, weights: PackedWeights, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return weights.tensors["low"].index_select(0, rows)


def _packed(values: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return (values.unflatten(1, (-1, len(shifts))) << shifts).sum(dim=2, dtype=torch.uint8)


def _named(weights: PackedWeights) -> dict[str, object]:
    tensors, form = {name: weights.tensors.get(name) for name in _TENSORS}, weights.format
    return dict(
        tensors, INPUTS=weights.inputs, DEPTH=weights.depth or weights.inputs, BLOCK=weights.block or GROUP,
        BITS=form.bits if form else 0, FLOATS=bool(form and form.floats), OFFSET=form.offset if form else "none",
        RUN=(form and form.run) or GROUP,
    )  # fmt: skip


@triton.jit
def _weights(
    lines, begin, low, high, scales, offsets, multipliers, min_multipliers,
    DEPTH: tl.constexpr, BITS: tl.constexpr, FLOATS: tl.constexpr, OFFSET: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, LINES: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """[LINES, SPAN]: the weights of these outputs from the input `begin` on. Past the depth they are zero."""
    places = begin + tl.arange(0, SPAN)[None, :]
    if BITS == 0:
        return tl.load(low + lines * DEPTH + places, places < DEPTH, other=0.0)
    else:
        if BITS == 8:
            codes = tl.load(low + lines * DEPTH + places, places < DEPTH, other=0).to(tl.int32)
        else:
            pairs = begin // 2 + tl.arange(0, SPAN // 2)[None, :]
            nibbles = tl.load(low + lines * (DEPTH // 2) + pairs, pairs < DEPTH // 2, other=0).to(tl.int32)
            codes = tl.interleave(nibbles & 15, nibbles >> 4)
            if BITS > 4:
                bit = places * (BITS - 4)
                tops = tl.load(high + lines * (DEPTH * (BITS - 4) // 8) + bit // 8, places < DEPTH, other=0)
                codes |= (tops.to(tl.int32) >> bit % 8 & (1 << BITS - 4) - 1) << 4
        if FLOATS:  # as the bits of a float16, which needs no fp8 in the hardware
            if BITS == 8:
                halves, unit = (codes & 0x80) << 8 | (codes & 0x7F) << 7, 256.0
            else:
                halves, unit = (codes & 8) << 12 | (codes & 7) << 9, 16384.0
            values = halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * unit
        elif OFFSET == "none":
            values = (codes - (1 << BITS - 1)).to(tl.float32)
        else:
            values = codes.to(tl.float32)

        runs = begin // RUN + tl.arange(0, SPAN // RUN)[None, :]
        live, blocks = runs < DEPTH // RUN, lines * (DEPTH // BLOCK) + runs // (BLOCK // RUN)
        scale = tl.load(scales + blocks, live, other=0.0).to(tl.float32)
        if multipliers is not None:
            scale *= tl.load(multipliers + lines * (DEPTH // RUN) + runs, live, other=0).to(tl.float32)
        grouped = tl.reshape(values, [LINES, SPAN // RUN, RUN])
        if OFFSET == "zeros":
            grouped -= tl.load(offsets + blocks, live, other=0).to(tl.float32)[:, :, None]
        grouped *= scale[:, :, None]
        if OFFSET == "mins":
            least = tl.load(offsets + blocks, live, other=0.0).to(tl.float32)
            if min_multipliers is not None:
                least *= tl.load(min_multipliers + lines * (DEPTH // RUN) + runs, live, other=0).to(tl.float32)
            grouped -= least[:, :, None]
        return tl.reshape(grouped, [LINES, SPAN])


@triton.jit
def _inputs(order, begin, INPUTS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr):
    """The input that each code from `begin` on meets, and whether it meets any."""
    places = begin + tl.arange(0, SPAN)[None, :]
    if order is not None:
        places = tl.load(order + places, places < DEPTH, other=-1)
    return places, (places >= 0) & (places < INPUTS)


@triton.jit
def _lookup(
    out, rows, low, high, scales, offsets, multipliers, min_multipliers, order,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, FLOATS: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    token, begin = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN
    line = tl.load(rows + token + tl.arange(0, 1)).to(tl.int64)[:, None]
    values = _weights(
        line, begin, low, high, scales, offsets, multipliers, min_multipliers, DEPTH, BITS, FLOATS, OFFSET, BLOCK, RUN,
        1, SPAN,
    )  # fmt: skip
    places, met = _inputs(order, begin, INPUTS, DEPTH, SPAN)
    tl.store(out + token * INPUTS + places, values.to(out.dtype.element_ty), met)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out, x, bias, members, counts, shares, tokens, low, high, scales, offsets, multipliers, min_multipliers, order,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, FLOATS: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, RUN: tl.constexpr,
    OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, FAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SPAN: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Row r of `out` comes from row r // FAN of `x`."""
    expert = tl.full([], 0, tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if members is not None:
        every = tl.arange(0, WIDTH)
        tiles = (tl.load(counts + every, every < EXPERTS, other=0) + ROWS - 1) // ROWS
        earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
        expert = tl.sum(earlier.to(tl.int64), 0)
        if expert >= EXPERTS:
            return
        rows -= tl.sum(tl.where(earlier, tiles, 0), 0) * ROWS
        live = rows < tl.load(counts + expert)
        rows = tl.load(members + expert * tokens + rows, live, other=0)
    else:
        live = rows < tokens
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    lines = (expert * OUTPUTS + tl.minimum(columns, OUTPUTS - 1))[:, None]
    source = x + (rows // FAN).to(tl.int64)[:, None] * INPUTS

    sums = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for begin in range(0, DEPTH, SPAN):
        places, met = _inputs(order, begin, INPUTS, DEPTH, SPAN)
        left = tl.load(source + places, live[:, None] & met, other=0.0)
        right = _weights(
            lines, begin, low, high, scales, offsets, multipliers, min_multipliers, DEPTH, BITS, FLOATS, OFFSET, BLOCK,
            RUN, COLUMNS, SPAN,
        ).to(left.dtype)  # fmt: skip
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + expert * OUTPUTS + columns, columns < OUTPUTS, other=0.0).to(tl.float32)[None, :]
    if shares is not None:
        sums *= tl.load(shares + rows, live, other=0.0)[:, None]
    target = out + rows.to(tl.int64)[:, None] * STRIDE + columns[None, :]
    tl.store(target, sums.to(out.dtype.element_ty), live[:, None] & (columns[None, :] < OUTPUTS))
