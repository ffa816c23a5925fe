"""Kernels that treat each row alone. Arithmetic is float32, whatever the rows are stored as."""

# mypy: allow-untyped-defs
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.layers import GroupNorm, Norm
from halimede.kernels.linear import Matrix

_COLUMNS = 1024


class Fp8Rows(NamedTuple):
    """Quantized activations. The rows are padded to a multiple of 4, as cuBLAS wants for scales by block."""

    codes: Tensor
    scales: Tensor  # float32 [groups, rows]

    @classmethod
    def empty(cls, rows: int, width: int, group: int, device: torch.device) -> "Fp8Rows":
        rows += -rows % 4
        codes = torch.empty(rows, width, dtype=torch.float8_e4m3fn, device=device)
        return cls(codes, codes.new_empty(width // group, rows, dtype=torch.float32))


def add_norm(out: Tensor, x: Tensor, residual: Tensor | None, norm: Norm, fp8: Fp8Rows | None = None) -> Tensor:
    """Gives x + residual."""
    total = x if residual is None else torch.empty_like(x)
    width = triton.next_power_of_2(x.shape[1])
    _add_norm[(len(x),)](
        out=out, total=total, x=x, residual=residual, weight=norm.weight, bias=norm.bias, eps=norm.eps, **_named(fp8),
        SIZE=x.shape[1], WIDTH=width, num_warps=min(max(width // 512, 1), 8),
    )  # fmt: skip
    return total


def activate(y: Tensor, matrix: Matrix | None, out: Tensor | None, fp8: Fp8Rows | None = None) -> None:
    """What follows a product and its bias, into `out`, into `fp8`, or both. With no matrix it only quantizes."""
    gated = bool(matrix and matrix.gated)
    size = y.shape[1] >> gated
    columns = triton.next_power_of_2(size) if fp8 and len(fp8.scales) == 1 else _COLUMNS
    _activate[len(y), triton.cdiv(size, columns)](
        out=out, y=y, stride_out=0 if out is None else out.stride(0), scale=matrix.scale if matrix else 1.0,
        limit=matrix.limit if matrix else 0.0, **_named(fp8), SIZE=size, KIND=matrix and matrix.activation, GATED=gated,
        COLUMNS=columns, num_warps=min(max(columns // 1024, 4), 16),
    )  # fmt: skip


def gate(x: Tensor, logits: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _gate[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
        out=out, x=x, logits=logits, SIZE=x.shape[1], GATES=logits.shape[1], COLUMNS=_COLUMNS
    )
    return out


def mean_squares(x: Tensor, layer: GroupNorm) -> Tensor:
    out, length = x.new_empty(len(x), layer.shared or layer.groups, dtype=torch.float32), x.shape[1] // layer.groups
    _mean_squares[out.shape](
        out=out, x=x, size=layer.size, FIRST=layer.first, GROUPS=layer.groups, LENGTH=length,
        WIDTH=triton.next_power_of_2(length),
    )  # fmt: skip
    return out


def divide_by_roots(x: Tensor, squares: Tensor, layer: GroupNorm) -> Tensor:
    out = torch.empty_like(x)
    _divide_by_roots[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
        out=out, x=x, squares=squares, weight=layer.norm.weight, eps=layer.norm.eps, FIRST=layer.first,
        STRIDE=squares.shape[1], SIZE=x.shape[1], LENGTH=x.shape[1] // layer.groups, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


def rotate_pairs(x: Tensor, angles: Tensor, heads: int, backwards: bool) -> Tensor:
    out = torch.empty_like(x)
    _rotate_pairs[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
        out=out, x=x, angles=angles, sign=-1.0 if backwards else 1.0, SIZE=x.shape[1], DIM=x.shape[1] // heads,
        HALF=angles.shape[1] // 2, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


def _named(fp8: Fp8Rows | None) -> dict[str, object]:
    if fp8 is None:
        return dict(codes=None, scales=None, padded_rows=0, GROUP=0)
    groups, rows = fp8.scales.shape
    return dict(codes=fp8.codes, scales=fp8.scales, padded_rows=rows, GROUP=fp8.codes.shape[1] // groups * (groups > 1))


@triton.jit
def activated(x, values, limit, KIND: tl.constexpr):
    """With `values`, x is their gates."""
    if KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)  # a maximum would hide NaN
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "swiglu_oai":
        x = tl.where(x > limit, limit, x)
        x = x / (1 + tl.exp(-1.702 * x))
        values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values)) + 1
    elif KIND == "swiglu_clamped":
        x = tl.where(x > limit, limit, x)
        x = x / (1 + tl.exp(-x))
        values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
    else:
        tl.static_assert(KIND is None, "unknown activation")
    if values is not None:
        x *= values
    return x


@triton.jit
def to_e4m3(x):
    """It rounds by itself, so that the result does not depend on how a compiler converts. NaN stays NaN."""
    x = tl.where(x > 448.0, 448.0, tl.where(x < -448.0, -448.0, x))
    power = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 0.015625)
    rounder = power * 1572864.0  # 1.5 x 2^20: a float32 of this size has three bits below `power`
    return (x + rounder - rounder).to(tl.float8e4nv)


@triton.jit
def _store_fp8(codes, scales, padded_rows, values, row, first, SIZE: tl.constexpr, GROUP: tl.constexpr):
    """The row's values from `first` on, which are zero past its end. GROUP is 0 for one scale."""
    WIDTH: tl.constexpr = GROUP if GROUP else values.shape[0]
    COUNT: tl.constexpr = values.shape[0] // WIDTH
    groups = first // WIDTH + tl.arange(0, COUNT)[:, None]
    values, columns = tl.reshape(values, [COUNT, WIDTH]), groups * WIDTH + tl.arange(0, WIDTH)[None, :]
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-12) / 448
    tl.store(codes + row * SIZE + columns, to_e4m3(values * (1 / scale)), columns < SIZE)
    tl.store(scales + groups * padded_rows + row, scale, groups * WIDTH < SIZE)


@triton.jit(do_not_specialize=["padded_rows"])
def _add_norm(
    out, total, x, residual, weight, bias, eps, codes, scales, padded_rows, GROUP: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    live, at = columns < SIZE, token * SIZE + columns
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
    result = row.to(out.dtype.element_ty)
    tl.store(out + at, result, live)
    if codes is not None:
        _store_fp8(codes, scales, padded_rows, result.to(tl.float32), token, 0, SIZE, GROUP)


@triton.jit(do_not_specialize=["padded_rows"])
def _activate(
    out, y, stride_out, scale, limit, codes, scales, padded_rows, GROUP: tl.constexpr, SIZE: tl.constexpr,
    KIND: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    live, source = columns < SIZE, y + row * (2 * SIZE if GATED else SIZE) + columns
    x = tl.load(source, live, other=0.0).to(tl.float32)
    if GATED:
        x = activated(x, tl.load(source + SIZE, live, other=0.0).to(tl.float32), limit, KIND)
    else:
        x = activated(x, None, limit, KIND)
    result = (x * scale).to(y.dtype.element_ty)
    if out is not None:
        tl.store(out + row * stride_out + columns, result, live)
    if codes is not None:
        _store_fp8(codes, scales, padded_rows, result.to(tl.float32), row, first, SIZE, GROUP)


@triton.jit
def _gate(out, x, logits, SIZE: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < SIZE
    odds = tl.exp(-tl.load(logits + row * GATES + columns % GATES, live, other=0.0).to(tl.float32))
    gated = tl.load(x + row * SIZE + columns, live, other=0.0).to(tl.float32) / (1 + odds)
    tl.store(out + row * SIZE + columns, gated.to(out.dtype.element_ty), live)


@triton.jit
def _mean_squares(out, x, size, FIRST: tl.constexpr, GROUPS: tl.constexpr, LENGTH: tl.constexpr, WIDTH: tl.constexpr):
    row, group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) - FIRST, tl.arange(0, WIDTH)
    live = columns < tl.where((group >= 0) & (group < GROUPS), LENGTH, 0)
    values = tl.load(x + (row * GROUPS + group) * LENGTH + columns, live, other=0.0).to(tl.float32)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(values * values, 0) / size)


@triton.jit
def _divide_by_roots(
    out, x, squares, weight, eps, FIRST: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr, LENGTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < SIZE
    roots = tl.sqrt(tl.load(squares + row * STRIDE + FIRST + columns // LENGTH, live, other=1.0) + eps)
    values = tl.load(x + row * SIZE + columns, live, other=0.0).to(tl.float32) / roots
    tl.store(out + row * SIZE + columns, (values * tl.load(weight + columns, live)).to(out.dtype.element_ty), live)


@triton.jit
def _rotate_pairs(
    out, x, angles, sign, SIZE: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, within = columns < SIZE, columns % DIM - (DIM - 2 * HALF)
    turns, pair = live & (within >= 0), angles + row * 2 * HALF + within // 2
    sin = tl.load(pair + HALF, turns, other=0.0) * tl.where(within % 2 == 0, -sign, sign)
    values = tl.load(x + row * SIZE + columns, live, other=0.0).to(tl.float32) * tl.load(pair, turns, other=1.0)
    values += tl.load(x + row * SIZE + (columns ^ 1), turns, other=0.0).to(tl.float32) * sin
    tl.store(out + row * SIZE + columns, values.to(out.dtype.element_ty), live)
