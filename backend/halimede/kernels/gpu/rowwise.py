"""Kernels that treat each row alone. Arithmetic is float32, whatever the rows are stored as."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.layers import Norm
from halimede.kernels.linear import Matrix

_COLUMNS = 1024


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    width = triton.next_power_of_2(x.shape[1])
    _add_norm[(len(x),)](
        out=out, total=total, x=x, residual=residual, weight=norm.weight, bias=norm.bias, eps=norm.eps, SIZE=x.shape[1],
        WIDTH=width, num_warps=min(max(width // 512, 1), 8),
    )  # fmt: skip
    return out, total


def activate(y: Tensor, matrix: Matrix) -> Tensor:
    """All that follows a matrix's product and bias."""
    if not matrix.activation and not matrix.gated:
        return y if matrix.scale == 1 else y * matrix.scale
    out = y.new_empty(len(y), y.shape[1] // 2 if matrix.gated else y.shape[1])
    _activate[len(y), triton.cdiv(out.shape[1], _COLUMNS)](
        out=out, y=y, scale=matrix.scale, limit=matrix.limit, SIZE=out.shape[1], KIND=matrix.activation,
        GATED=matrix.gated, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


def gate(x: Tensor, logits: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _gate[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
        out=out, x=x, logits=logits, SIZE=x.shape[1], GATES=logits.shape[1], COLUMNS=_COLUMNS
    )
    return out


@triton.jit
def _add_norm(out, total, x, residual, weight, bias, eps, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    live = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    row = tl.load(x + at, live, other=0.0).to(tl.float32)
    if residual is not None:
        rounded = (row + tl.load(residual + at, live, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, live)
        row = rounded.to(tl.float32)
    if bias is not None:
        row = tl.where(live, row - tl.sum(row, 0) / SIZE, 0.0)
    row = row / tl.sqrt(tl.sum(row * row, 0) / SIZE + eps) * tl.load(weight + columns, live, other=0.0)
    if bias is not None:
        row += tl.load(bias + columns, live, other=0.0)
    tl.store(out + at, row.to(out.dtype.element_ty), live)


@triton.jit
def _activate(out, y, scale, limit, SIZE: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < SIZE
    source = y + row * (2 * SIZE if GATED else SIZE) + columns
    x = tl.load(source, live, other=0.0).to(tl.float32)
    if KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)  # a maximum would hide NaN
    elif KIND == "swiglu_oai":
        x = tl.where(x > limit, limit, x)
        x = x / (1 + tl.exp(-1.702 * x))
    else:
        tl.static_assert(KIND is None, "unknown activation")
    if GATED:
        values = tl.load(source + SIZE, live, other=0.0).to(tl.float32)
        if KIND == "swiglu_oai":
            values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values)) + 1
        x *= values
    tl.store(out + row * SIZE + columns, (x * scale).to(out.dtype.element_ty), live)


@triton.jit
def _gate(out, x, logits, SIZE: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < SIZE
    odds = tl.exp(-tl.load(logits + row * GATES + columns % GATES, live, other=0.0).to(tl.float32))
    gated = tl.load(x + row * SIZE + columns, live, other=0.0).to(tl.float32) / (1 + odds)
    tl.store(out + row * SIZE + columns, gated.to(out.dtype.element_ty), live)
