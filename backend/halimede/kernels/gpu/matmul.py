"""The products that torch has no kernel for: with int8 weights, and with a different expert for each row."""

# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.rowwise import activate
from halimede.kernels.interface import GROUP, Experts
from halimede.kernels.reference import TorchMatrix


class Routes(NamedTuple):
    """A token's choice of an expert is a pair, numbered token * top_k + choice."""

    members: Tensor  # [experts, tokens]: each expert's pairs
    counts: Tensor  # [experts]: how many it has
    pairs: int


def matmul(x: Tensor, matrix: TorchMatrix, routes: Routes | None = None, shares: Tensor | None = None) -> Tensor:
    """With routes, the matrix has experts one after another, and the result has a row per pair."""
    experts, tokens = routes.members.shape if routes else (1, len(x))
    outputs = len(matrix.weight) // experts
    out = x.new_empty(routes.pairs if routes else tokens, outputs)
    # With few rows the time goes into reading weights, which narrow, deep tiles spread over more of the device.
    rows, columns, depth = (16, 32, 256) if len(out) <= 16 * experts else (64, 128, 128)
    depth //= x.itemsize
    _matmul[triton.cdiv(tokens, rows), triton.cdiv(outputs, columns), experts](
        *(out, x, matrix.weight, matrix.scales, matrix.bias, *(routes[:2] if routes else (None, None)), shares, tokens),
        *(outputs, matrix.inputs, matrix.weight.stride(0), len(out) // len(x), GROUP, rows, columns, depth),
        num_stages=2 if torch.version.hip else 3,
    )
    return activate(out, matrix)


def moe(x: Tensor, router_logits: Tensor, layer: Experts) -> Tensor:
    """Routing stays on the device: every expert is launched, and a tile with no rows ends at once."""
    (tokens, experts), top_k = router_logits.shape, layer.top_k
    chosen = x.new_empty(tokens * top_k, dtype=torch.int32)
    shares = x.new_empty(tokens * top_k, dtype=torch.float32)
    routes = Routes(chosen.new_empty(experts, tokens), chosen.new_empty(experts), len(chosen))
    _route[(tokens,)](chosen, shares, router_logits, experts, top_k, layer.normalize, triton.next_power_of_2(experts))
    _gather_members[(experts,)](routes.members, routes.counts, chosen, tokens, top_k, 1024)
    return matmul(matmul(x, layer.up, routes), layer.down, routes, shares).view(tokens, top_k, -1).sum(dim=1)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out, x, weight, scales, bias, members, counts, shares, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, STRIDE: tl.constexpr, FAN: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Row r of `out` comes from row r // FAN of `x`."""
    expert = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if members is not None:
        count = tl.load(counts + expert)
        if tl.program_id(0) * ROWS >= count:
            return
        live = rows < count
        rows = tl.load(members + expert * tokens + rows, live, other=0)
    else:
        live = rows < tokens
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    lines = (expert * OUTPUTS + tl.minimum(columns, OUTPUTS - 1))[:, None]
    source = x + (rows // FAN).to(tl.int64)[:, None] * INPUTS

    sums = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for begin in range(0, INPUTS, DEPTH):
        inputs = begin + tl.arange(0, DEPTH)[None, :]
        left = tl.load(source + inputs, live[:, None] & (inputs < INPUTS), other=0.0)
        right = tl.load(weight + lines * STRIDE + inputs, inputs < STRIDE, other=0.0)
        if scales is not None:
            groups = begin // GROUP + tl.arange(0, DEPTH // GROUP)[None, :]
            factors = tl.load(scales + lines * (STRIDE // GROUP) + groups, groups < STRIDE // GROUP, other=0.0)
            grouped = tl.reshape(right, [COLUMNS, DEPTH // GROUP, GROUP]).to(tl.float32)
            right = tl.reshape((grouped * factors.to(tl.float32)[:, :, None]).to(left.dtype), [COLUMNS, DEPTH])
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS, other=0.0).to(tl.float32)[None, :]
    if shares is not None:
        sums *= tl.load(shares + rows, live, other=0.0)[:, None]
    target = out + rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, sums.to(out.dtype.element_ty), live[:, None] & (columns[None, :] < OUTPUTS))


@triton.jit
def _route(
    chosen, shares, logits, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, WIDTH: tl.constexpr
):
    token = tl.program_id(0)
    experts = tl.arange(0, WIDTH)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, other=-float("inf")).to(tl.float32)
    odds = tl.exp(scores - tl.max(scores, 0))
    # A row of NaN must still choose distinct experts, or their lists of members would overflow.
    left = tl.where(experts < EXPERTS, tl.where(odds >= 0, odds, 0.0), -1.0)
    places = tl.full([WIDTH], TOP_K, tl.int32)
    for place in range(TOP_K):
        best = experts == tl.argmax(left, 0)
        places = tl.where(best, place, places)
        left = tl.where(best, -1.0, left)
    taken = places < TOP_K
    if NORMALIZE:
        odds = tl.where(taken, odds, 0.0)
    tl.store(chosen + token * TOP_K + places, experts, taken)
    tl.store(shares + token * TOP_K + places, odds / tl.sum(odds, 0), taken)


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
