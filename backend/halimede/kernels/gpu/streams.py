"""Hyper-connections: the shares by which a branch reads and writes the residual streams, and the mixing itself."""

# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.layers import StreamGates

_COLUMNS = 1024


def stream_shares(logits: Tensor, layer: StreamGates) -> Tensor:
    out = torch.empty_like(logits, dtype=torch.float32)
    _stream_shares[(len(logits),)](
        out=out, logits=logits, scales=layer.scales, biases=layer.biases, iterations=layer.iterations, eps=layer.eps,
        SIZE=logits.shape[1], STREAMS=layer.streams, WIDTH=triton.next_power_of_2(layer.streams), num_warps=1,
    )  # fmt: skip
    return out


def mix_streams(x: Tensor, shares: Tensor, first: int, inputs: int, outputs: int) -> Tensor:
    dim = x.shape[1] // inputs
    out = x.new_empty(len(x), outputs * dim)
    _mix_streams[len(x), outputs, triton.cdiv(dim, _COLUMNS)](
        out=out, x=x, shares=shares, FIRST=first, STRIDE=shares.shape[1], INPUTS=inputs, OUTPUTS=outputs, DIM=dim,
        COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


@triton.jit
def _logits(logits, scales, biases, places, live):
    values = tl.load(logits + places, live, other=0.0).to(tl.float32)
    return values * tl.load(scales + places, live, other=0.0) + tl.load(biases + places, live, other=0.0)


@triton.jit
def _stream_shares(
    out, logits, scales, biases, iterations, eps, SIZE: tl.constexpr, STREAMS: tl.constexpr, WIDTH: tl.constexpr
):
    row, gates = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, 2 * WIDTH)
    gated = (gates < 2 * STREAMS) & (gates < SIZE)
    odds = 1 / (1 + tl.exp(-_logits(logits + row, scales, biases, gates, gated)))
    tl.store(out + row + gates, tl.where(gates < STREAMS, odds + eps, 2 * odds), gated)
    if SIZE > STREAMS:
        sources, targets = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
        places, live = (2 + sources) * STREAMS + targets, (sources < STREAMS) & (targets < STREAMS)
        square = tl.where(targets < STREAMS, _logits(logits + row, scales, biases, places, live), -float("inf"))
        square = tl.exp(square - tl.max(square, 1, keep_dims=True))
        square = tl.where(live, square / tl.sum(square, 1, keep_dims=True) + eps, 0.0)
        square /= tl.sum(square, 0, keep_dims=True) + eps
        for _ in range(iterations - 1):
            square /= tl.sum(square, 1, keep_dims=True) + eps
            square /= tl.sum(square, 0, keep_dims=True) + eps
        tl.store(out + row + places, square, live)


@triton.jit
def _mix_streams(
    out, x, shares, FIRST: tl.constexpr, STRIDE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, stream = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, mixed = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros([COLUMNS], tl.float32)
    for source in tl.static_range(INPUTS):
        values = tl.load(x + (row * INPUTS + source) * DIM + columns, columns < DIM, other=0.0).to(tl.float32)
        mixed += values * tl.load(shares + row * STRIDE + FIRST + source * OUTPUTS + stream)
    tl.store(out + (row * OUTPUTS + stream) * DIM + columns, mixed.to(out.dtype.element_ty), columns < DIM)
