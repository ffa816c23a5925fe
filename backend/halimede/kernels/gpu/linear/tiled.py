"""The one tiled matmul. A linear method gives it the loop over its own layout of weights.

The weights are the left operand, which tensor cores take from registers, so few rows waste little. The depth may be cut
into parts. They are added in order, whether one program does them all or each has its own.
"""

# mypy: allow-untyped-defs
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.rowwise import activated
from halimede.kernels.linear import Product, Segment

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps


class ExpertRoutes(NamedTuple):
    """A token's choice of an expert is a pair, numbered token * top_k + choice."""

    chosen: Tensor  # [tokens, top_k]; the number of experts stands for one that another rank holds
    members: Tensor  # [experts, tokens]: each expert's pairs, in any order
    counts: Tensor  # [experts]: how many it has


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    parts: int = 1
    split: bool = False  # each part has a program

    def __str__(self) -> str:
        parts = f" {'split' if self.split else 'folded'} in {self.parts}" * (self.parts > 1)
        return f"{self.m}x{self.n}x{self.k} warps={self.warps} stages={self.stages}{parts}"


def launch(
    ops: "GpuOps", tile: Tile, segment: Segment, product: Product[Tensor, ExpertRoutes], x: Tensor, **loop: object
) -> None:
    """`loop` is the method's `LOOP`, and what that reads."""
    weights, matrix, routes = segment.weights, product.matrix, product.routes
    out, gated = product.columns(segment), product.activates and matrix.gated
    tiles_m = min(len(out), (len(out) + weights.count * (tile.m - 1)) // tile.m)  # an expert's last is partly empty
    tiles_n = triton.cdiv(out.shape[1], tile.n >> gated)
    steps = triton.cdiv(x.shape[1], tile.k)
    partials = (
        x.new_empty(tiles_m * tiles_n * tile.parts * tile.m * tile.n, dtype=torch.float32) if tile.split else None
    )
    defaults = dict(x_scales=None, high=None, scales=None, BITS=0, KIND="", GROUP=0, NATIVE=False)
    _matmul[tiles_m * tiles_n, tile.parts if tile.split else 1](
        out=out, x=x, bias=segment.bias, members=routes and routes.members, counts=routes and routes.counts,
        partials=partials, arrivals=ops.kernels.arrivals, **defaults | loop,
        tokens=routes.members.shape[1] if routes else len(out), x_rows=len(x), tiles_m=tiles_m, width=out.shape[1],
        outputs=weights.outputs, inputs=x.shape[1], depth=weights.depth or weights.inputs, stride_out=out.stride(0),
        steps=steps, scale=matrix.scale if product.activates else 1.0, limit=matrix.limit,
        ACTIVATION=matrix.activation if product.activates else None, GATED=gated, FAN=len(out) // len(product.x),
        EXPERTS=weights.count, EXPERTS_PADDED=triton.next_power_of_2(weights.count), BLOCK_M=tile.m, BLOCK_N=tile.n,
        BLOCK_K=tile.k, PARTS=tile.parts, RAGGED=x.shape[1] % tile.k > 0, STAGES=tile.stages,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def load_inputs(xs, begin, inputs, COUNT: tl.constexpr, RAGGED: tl.constexpr):
    """So many values from `begin` on, of the rows that start at `xs`."""
    places = begin + tl.arange(0, COUNT)[None, :]
    if RAGGED:
        return tl.load(xs + places, places < inputs, other=0.0)
    else:
        return tl.load(xs + places)


@triton.jit
def is_last(counter, programs):
    """Whether all the programs that share this counter have stored their parts. The last sets it back to zero."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, last)
    return last


@triton.jit(do_not_specialize=["tokens", "x_rows", "tiles_m", "steps"])
def _matmul(
    out, x, bias, members, counts, partials, arrivals, x_scales, weights, high, scales,
    tokens, x_rows, tiles_m, width, outputs, inputs, depth, stride_out, steps, scale, limit,
    LOOP: tl.constexpr, BITS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, FAN: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr, RAGGED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Row r of `out` comes from row r // FAN of `x`. Spare rows and columns of a tile repeat real ones."""
    tiles_n = tl.num_programs(0) // tiles_m
    band = tl.program_id(0) // (8 * tiles_n)  # of eight tiles of rows, which stay in L2 while the weights pass
    height, within = tl.minimum(tiles_m - 8 * band, 8), tl.program_id(0) % (8 * tiles_n)
    tile_m, tile_n = 8 * band + within % height, within // height

    expert = tl.full([], 0, tl.int64)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    if members is not None:
        every = tl.arange(0, EXPERTS_PADDED)
        tiles = (tl.load(counts + every, every < EXPERTS, other=0) + BLOCK_M - 1) // BLOCK_M
        earlier = tl.cumsum(tiles, 0) <= tile_m
        expert = tl.sum(earlier.to(tl.int64), 0)
        if expert >= EXPERTS:
            return
        rows -= tl.sum(tl.where(earlier, tiles, 0), 0) * BLOCK_M
        live = rows < tl.load(counts + expert)
        rows = tl.load(members + expert * tokens + rows, live, other=0)
    else:
        live = rows < tokens
        rows = tl.minimum(rows, tokens - 1)

    own = tl.arange(0, BLOCK_N)
    if GATED:  # eight gates and then their values, so that a thread holds both
        columns = tl.minimum(tile_n * (BLOCK_N // 2) + own // 16 * 8 + own % 8, width - 1) + own // 8 % 2 * width
    else:
        columns = tl.minimum(tile_n * BLOCK_N + own, width - 1)
    lines, sources = (expert * outputs + columns)[:, None], rows // FAN
    xs, each = x + sources.to(tl.int64)[:, None] * inputs, tl.cdiv(steps, PARTS)

    first = tl.program_id(1) * each
    sums = LOOP(
        xs, x_scales, sources, x_rows, weights, high, scales, lines, outputs * EXPERTS, inputs, depth, first,
        tl.minimum(each, steps - first), BITS, KIND, GROUP, NATIVE, BLOCK_K, RAGGED, STAGES,
    )  # fmt: skip
    if partials is not None:
        cells = own[:, None] * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        cells += tl.program_id(0) * (PARTS * BLOCK_N * BLOCK_M)
        tl.store(partials + cells + tl.program_id(1) * (BLOCK_N * BLOCK_M), sums, live[None, :])
        if not is_last(arrivals + tl.program_id(0), PARTS):
            return
        sums = tl.load(partials + cells, live[None, :], other=0.0, cache_modifier=".cg")
        for part in tl.static_range(1, PARTS):
            sums += tl.load(
                partials + cells + part * (BLOCK_N * BLOCK_M), live[None, :], other=0.0, cache_modifier=".cg"
            )
    elif PARTS > 1:
        for begin in range(each, steps, each):
            sums += LOOP(
                xs, x_scales, sources, x_rows, weights, high, scales, lines, outputs * EXPERTS, inputs, depth, begin,
                tl.minimum(each, steps - begin), BITS, KIND, GROUP, NATIVE, BLOCK_K, RAGGED, STAGES,
            )  # fmt: skip

    if bias is not None:
        sums += tl.load(bias + lines).to(tl.float32)
    if GATED:
        gates, values = tl.split(tl.permute(tl.reshape(sums, [BLOCK_N // 16, 2, 8, BLOCK_M]), [0, 2, 3, 1]))
        results = tl.reshape(activated(gates, values, limit, ACTIVATION), [BLOCK_N // 2, BLOCK_M])
    else:
        results = activated(sums, None, limit, ACTIVATION)
    places = (tile_n * results.shape[0] + tl.arange(0, results.shape[0]))[:, None]
    target = out + rows.to(tl.int64)[None, :] * stride_out + places
    tl.store(target, (results * scale).to(out.dtype.element_ty), live[None, :] & (places < width))
