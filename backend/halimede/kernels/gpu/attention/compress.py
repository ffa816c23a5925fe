"""Pools runs of tokens into one key each, from their inputs in the cache."""

# mypy: allow-untyped-defs
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.attention.sparse import locate, sequence_arguments
from halimede.kernels.layers import Compressor

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps


def compress(ops: "GpuOps", x: Tensor, layer: Compressor) -> Tensor:
    span, dim = layer.biases.shape
    out = x.new_empty(len(x), dim)
    _compress[len(x), dim // 16](
        out=out, biases=layer.biases, **ops.cache_of(layer.inputs).arguments, **sequence_arguments(ops, layer.inputs),
        SPAN=span, STRIDE=layer.stride, DIM=dim, MEMBERS=triton.next_power_of_2(span),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["sequences", "table_stride"])
def _compress(
    out, biases, cache, scales, block_stride, scale_stride, tables, table_stride, starts, lengths, sequences,
    PAGE: tl.constexpr, SEQUENCES: tl.constexpr, SPAN: tl.constexpr, STRIDE: tl.constexpr, DIM: tl.constexpr,
    MEMBERS: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SPAN // STRIDE * DIM
    token, dims, members = tl.program_id(0), tl.program_id(1) * 16 + tl.arange(0, 16), tl.arange(0, MEMBERS)[:, None]
    table, length = locate(token, tables, table_stride, starts, lengths, sequences, SEQUENCES)
    places = length - SPAN + members
    live = (members < tl.where(length % STRIDE == 0, SPAN, 0)) & (places >= 0)
    blocks = tl.load(table + places // PAGE, live, other=0).to(tl.int64)
    source = cache + blocks * block_stride + places % PAGE * (2 * HALF) + members // STRIDE * DIM + dims[None, :]
    values = tl.load(source, live, other=0.0).to(tl.float32)
    logits = tl.load(source + HALF, live, other=0.0).to(tl.float32)
    if scales is not None:
        scale = tl.load(scales + blocks * scale_stride + places % PAGE, live, other=0.0)
        values, logits = values * scale, logits * scale
    logits = tl.where(live, logits + tl.load(biases + members * DIM + dims[None, :], live, other=0.0), -1e30)
    shares = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
    pooled = tl.sum(values * shares, 0) / tl.sum(shares, 0)
    tl.store(out + token.to(tl.int64) * DIM + dims, pooled.to(out.dtype.element_ty))
