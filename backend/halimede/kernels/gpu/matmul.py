"""The matmuls that torch has no kernel for: with packed quantized weights, and with a different expert for each row."""

# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.formats import GROUP
from halimede.kernels.gpu.packing import DeviceMatrix, DeviceWeights
from halimede.kernels.gpu.rowwise import activate
from halimede.kernels.interface import Experts


class Routes(NamedTuple):
    """A token's choice of an expert is a pair, numbered token * top_k + choice."""

    members: Tensor  # [experts, tokens]: each expert's pairs
    counts: Tensor  # [experts]: how many it has
    pairs: int


def matmul(
    x: Tensor, matrix: DeviceMatrix, invariant: bool, routes: Routes | None = None, shares: Tensor | None = None
) -> Tensor:
    """The product and its bias. With routes, the matrix has experts one after another, and there is a row per pair.

    If `invariant`, the tile is the same for any number of rows, and so is the order of each sum.
    """
    experts, tokens = routes.members.shape if routes else (1, len(x))
    width, bias = sum(len(weights.low) for weights in matrix.segments) // experts, matrix.dense.bias
    out, first = x.new_empty(routes.pairs if routes else tokens, width), 0
    # With few rows the time goes into reading weights, which narrow, deep tiles spread over more of the device.
    rows, columns, depth = (16, 32, 256) if len(out) <= 16 * experts else (64, 128, 128)
    if invariant:
        rows, columns, depth = 32, 64, 256
    tiles = min(
        len(out), (len(out) + experts * (rows - 1)) // rows
    )  # each expert that has rows leaves one tile partly empty
    for weights in matrix.segments:
        outputs = len(weights.low) // experts
        _matmul[tiles, triton.cdiv(outputs, columns)](
            *(out[:, first:], x, None if bias is None else bias[first:], *(routes[:2] if routes else (None, None))),
            *(shares, tokens, *_arguments(weights)),
            *(outputs, width, len(out) // len(x), rows, columns, depth // x.itemsize),
            *(experts, triton.next_power_of_2(experts)),
            num_stages=2 if torch.version.hip else 3,
        )
        first += outputs
    return out


def by_head(x: Tensor, matrices: DeviceMatrix, heads: int, invariant: bool) -> Tensor:
    """Each head of a row goes to the expert of its own number."""
    members = torch.arange(len(x) * heads, dtype=torch.int32, device=x.device).view(-1, heads).T.contiguous()
    routes = Routes(members, members.new_full((heads,), len(x)), members.numel())
    return matmul(x.view(routes.pairs, -1), matrices, invariant, routes).view(len(x), -1)


def lookup(rows: Tensor, weights: DeviceWeights, dtype: torch.dtype) -> Tensor:
    """These rows of a table."""
    if weights.format is None:
        return weights.low.index_select(0, rows)
    out = torch.empty(len(rows), weights.inputs, dtype=dtype, device=rows.device)
    _lookup[len(rows), triton.cdiv(weights.depth, 1024)](out, rows, *_arguments(weights), 1024)
    return out


def _arguments(w: DeviceWeights) -> tuple[object, ...]:
    """Those that `_weights` takes, after its first two."""
    tensors = w.low, w.high, w.scales, w.offsets, w.multipliers, w.min_multipliers, w.order
    if w.format is None:
        return *tensors, w.inputs, w.inputs, 0, False, "none", GROUP, GROUP
    return *tensors, w.inputs, w.depth, w.format.bits, w.format.floats, w.format.offset, w.block, w.format.run or GROUP


def moe(x: Tensor, router_logits: Tensor, layer: Experts, invariant: bool) -> Tensor:
    """Routing stays on the device. The grid follows the number of pairs, and each tile finds its expert there."""
    (tokens, experts), top_k = router_logits.shape, layer.top_k
    chosen = x.new_empty(tokens * top_k, dtype=torch.int32)
    shares = x.new_empty(tokens * top_k, dtype=torch.float32)
    routes = Routes(chosen.new_empty(experts, tokens), chosen.new_empty(experts), len(chosen))
    rule = layer.normalize, layer.sigmoid, layer.groups, layer.top_groups
    _route[(tokens,)](chosen, shares, router_logits, layer.bias, experts, top_k, *rule, triton.next_power_of_2(experts))
    _gather_members[(experts,)](routes.members, routes.counts, chosen, tokens, top_k, 1024)
    inner = activate(matmul(x, layer.up, invariant, routes), layer.up.dense)
    parts = activate(matmul(inner, layer.down, invariant, routes, shares), layer.down.dense)
    out = parts.new_empty(tokens, parts.shape[1])
    _combine[tokens, triton.cdiv(out.shape[1], 1024)](out, parts, out.shape[1], top_k, 1024)
    return out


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
        sums += tl.load(bias + expert * STRIDE + columns, columns < OUTPUTS, other=0.0).to(tl.float32)[None, :]
    if shares is not None:
        sums *= tl.load(shares + rows, live, other=0.0)[:, None]
    target = out + rows.to(tl.int64)[:, None] * STRIDE + columns[None, :]
    tl.store(target, sums.to(out.dtype.element_ty), live[:, None] & (columns[None, :] < OUTPUTS))


@triton.jit
def _route(
    chosen, shares, logits, bias, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    experts = tl.arange(0, WIDTH)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, other=-float("inf")).to(tl.float32)
    if SIGMOID:
        odds = 1 / (1 + tl.exp(-scores))
    else:
        odds = tl.exp(scores - tl.max(scores, 0))
        odds /= tl.sum(odds, 0)
    # A row of NaN must still choose distinct experts, or their lists of members would overflow.
    ranks = tl.where(odds >= 0, odds, 0.0)
    if bias is not None:
        ranks += tl.load(bias + experts, experts < EXPERTS, other=0.0)
    ranks = tl.where(experts < EXPERTS, ranks, -float("inf"))
    if TOP_GROUPS < GROUPS:
        groups = experts // (EXPERTS // GROUPS)
        group_ranks = tl.full([WIDTH], -float("inf"), tl.float32)  # each expert has its group's
        for group in range(GROUPS):
            own = tl.where(groups == group, ranks, -float("inf"))
            rank = tl.max(own, 0)
            if SIGMOID:
                rank += tl.max(tl.where(experts == tl.argmax(own, 0), -float("inf"), own), 0)
            group_ranks = tl.where(groups == group, rank, group_ranks)
        for _ in range(TOP_GROUPS):
            group_ranks = tl.where(
                groups == tl.argmax(group_ranks, 0) // (EXPERTS // GROUPS), -float("inf"), group_ranks
            )
        ranks = tl.where(group_ranks == -float("inf"), ranks, -float("inf"))
    places = tl.full([WIDTH], TOP_K, tl.int32)
    for place in range(TOP_K):
        best = experts == tl.argmax(ranks, 0)
        places = tl.where(best, place, places)
        ranks = tl.where(best, -float("inf"), ranks)
    taken = places < TOP_K
    if NORMALIZE:
        odds /= tl.sum(tl.where(taken, odds, 0.0), 0) + 1e-20
    tl.store(chosen + token * TOP_K + places, experts, taken)
    tl.store(shares + token * TOP_K + places, odds, taken)


@triton.jit(do_not_specialize=["tokens"])
def _gather_members(members, counts, chosen, tokens, TOP_K: tl.constexpr, PAIRS: tl.constexpr):
    expert = tl.program_id(0)
    count = tl.full([], 0, tl.int32)
    for begin in range(0, tokens * TOP_K, PAIRS):
        pairs = begin + tl.arange(0, PAIRS)
        mine = tl.load(chosen + pairs, pairs < tokens * TOP_K, other=-1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pairs, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def _combine(out, parts, SIZE: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds each token's pairs, in the order of its choices."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0.0, tl.float32)
    for choice in range(TOP_K):
        total += tl.load(parts + (token * TOP_K + choice) * SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, total.to(out.dtype.element_ty), columns < SIZE)
