"""Pools runs of tokens into one key each, from their inputs in the cache."""

from typing import TYPE_CHECKING

import numpy as np

from halimede.kernels.cpu.attention.paged import PAGE
from halimede.kernels.cpu.attention.sparse import sequence_of
from halimede.kernels.cpu.runtime.pool import Grid
from halimede.kernels.cpu.runtime.recording import Buffer
from halimede.kernels.cpu.runtime.simd import LANES, Ptr, as_floats, exp, fma, is_int8, load, maximum, splat, store
from halimede.kernels.layers import Compressor

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps


def record(ops: "CpuOps", x: Buffer, layer: Compressor) -> Buffer:
    (span, dim), batch, table = layer.biases.shape, ops.batch, ops.batch.table_of(layer.inputs)
    out = ops.new(x, dim)
    ops.launch(
        compress, Grid(x.count, 4), out=out.tensor, biases=layer.biases, span=span, dim=dim, stride=layer.stride,
        starts=batch.starts, positions=batch.positions, tables=table, table_stride=table.stride(0),
        **ops.kernels.layout.arguments(ops.cache, layer.inputs),
    )  # fmt: skip
    return out


def compress(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, biases: Ptr, span: int, dim: int, stride: int, starts: Ptr,
    positions: Ptr, tables: Ptr, table_stride: int, cache: Ptr, block_stride: int, page_size: int, block_size: int,
) -> None:  # fmt: skip
    """A running softmax for each vector of dimensions. `dim` is a multiple of the lanes."""
    half = span // stride * dim
    for row in range(start, stop):
        blocks, first = tables + sequence_of(row, starts) * table_stride, positions[row] + 1 - span
        members = 0 if (positions[row] + 1) % stride else span
        for at in range(0, dim, LANES):
            sums, weights, top = splat(0), splat(1e-30), splat(-1e38)
            for member in range(max(-first, 0), members):
                block, offset = divmod(first + member, block_size)
                page = cache + (blocks[block] * block_stride + offset // PAGE * page_size)
                scale = as_floats(page + 2 * half * PAGE)[offset % PAGE] if is_int8(cache) else np.float32(1)
                values = page + ((member // stride * dim + at) * PAGE + offset % PAGE * LANES)
                logits = fma(load(values + half * PAGE), scale, load(biases + (member * dim + at)))
                higher = maximum(logits, top)
                fade, share = exp(top - higher), exp(logits - higher)
                sums, weights, top = fma(load(values) * scale, share, sums * fade), fma(weights, fade, share), higher
            store(out + (row * dim + at), sums / weights)
