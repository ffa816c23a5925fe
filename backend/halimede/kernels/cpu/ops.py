"""Records a model's operations as native kernel calls."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from halimede.kernels.batch import StepContext
from halimede.kernels.cpu import moe, rowwise, streams
from halimede.kernels.cpu.attention import backends, compress, delta, sparse
from halimede.kernels.cpu.linear import lora
from halimede.kernels.cpu.linear.panels import Jobs
from halimede.kernels.cpu.linear.shortlist import Shortlist
from halimede.kernels.cpu.runtime import collective
from halimede.kernels.cpu.runtime.pool import NO_FLOATS, Grid
from halimede.kernels.cpu.runtime.recording import Buffer, CallRecording, integers
from halimede.kernels.layers import Attention, Compressor, DeltaRule, GroupNorm, Norm, Rope, StreamGates
from halimede.kernels.linear import Matrix, Product
from halimede.kernels.ops import Ops, TensorParallel

if TYPE_CHECKING:
    from halimede.kernels.cpu.backend import CpuKernels


class CpuOps(Ops[Buffer]):
    kernels: "CpuKernels"
    selection: sparse.Selection  # the latest

    def __init__(self, kernels: "CpuKernels", cache: Tensor, peers: TensorParallel | None, picked: bool) -> None:
        super().__init__(kernels, cache, peers, picked)
        self.recording, counts = CallRecording(kernels.pool), integers(2)
        self.launch, self.each_row = self.recording.launch, self.recording.each_row
        self.rows, self.sequences = counts.split(1)
        self._counts = counts.numpy()
        self._shortlist: Shortlist | None = None

    def replay(self, context: StepContext) -> None:
        self._counts[:] = context.picks if self.picked else context.tokens, context.sequences
        if self._shortlist:
            self._shortlist.run(self.recording.replay, context)
        else:
            self.recording.replay()

    def new(self, like: Buffer, width: int, dtype: torch.dtype = torch.float32) -> Buffer:
        return self.kernels.activations.new(like.count, like.capacity, width, dtype)

    @cached_property
    def by_adapter(self) -> lora.SortedRows:
        return lora.sort_rows(self)

    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Buffer:
        (segment,) = table.segments
        out = segment.method.embed(self, segment.weights, ids, first, scale)
        if term := self.lora_of(table):
            self.each_row(
                lora.add_rows, out, width=out.width, ids=ids, first=first, count=table.outputs, own=self.batch.adapters,
                a=term.a, b=term.b, slot_size=term.b.stride(0), ranks=term.ranks, rank=term.rank, scale=scale,
            )  # fmt: skip
        return out

    def linear(self, x: Buffer, matrix: Matrix) -> Buffer:
        term = self.lora_of(matrix)
        if term is None:
            return self.multiply(x, matrix)
        if matrix.activation:  # the term must come before that
            terms = lora.apply(self, self.new(x, 2 * matrix.outputs), x, term, adding=False)
            return self.multiply(x, matrix, terms=terms)
        return lora.apply(self, self.multiply(x, matrix), x, term, matrix.scale)

    def multiply(
        self,
        x: Buffer,
        matrix: Matrix,
        jobs: Jobs | None = None,
        terms: Buffer | None = None,
        out: Buffer | None = None,
    ) -> Buffer:
        product = Product(matrix, x, out or self.new(x, matrix.outputs // (1 + matrix.gated)), jobs, terms)
        for segment in matrix.segments:
            segment.method.apply(self, segment, product)
        return product.out

    def head(self, x: Buffer, matrix: Matrix) -> Buffer:
        if matrix.estimate is None:
            return self.linear(x, matrix)
        term = self.lora_of(matrix)
        self._shortlist = Shortlist(term)
        out = self._shortlist.record(self, x, matrix, matrix.estimate)
        return lora.apply(self, out, x, term, matrix.scale) if term else out

    def linear_heads(self, x: Buffer, matrices: Matrix, heads: int) -> Buffer:
        rows, routes = moe.dispatch_by_head(self, x, heads)
        results = self.multiply(rows, matrices, routes.jobs)
        out = self.new(x, heads * results.width)
        self.gather(Buffer(out.tensor, rows.count), results, routes.slots.tensor, results.width)
        term = self.lora_of(matrices)
        return lora.apply(self, out, x, term) if term else out

    def gather(self, out: Buffer, x: Buffer, rows: Tensor, width: int) -> Buffer:
        return self.each_row(rowwise.gather, out, x=x.tensor, rows=rows, width=width)

    def concat(self, x: Buffer, y: Buffer, heads: int = 1) -> Buffer:
        return self.each_row(
            rowwise.concat, self.new(x, x.width + y.width), x=x.tensor, first=x.width // heads, y=y.tensor,
            second=y.width // heads, heads=heads,
        )  # fmt: skip

    def gate(self, x: Buffer, logits: Buffer) -> Buffer:
        out = self.new(x, x.width)
        return self.each_row(rowwise.gate, out, x=x.tensor, width=x.width, logits=logits.tensor, gates=logits.width)

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        return self.each_row(rowwise.add, self.new(x, x.width), x=x.tensor, y=y.tensor, width=x.width)

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return self.each_row(rowwise.scale, self.new(x, x.width), x=x.tensor, width=x.width, factor=factor)

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return self.each_row(rowwise.soft_cap, self.new(x, x.width), x=x.tensor, width=x.width, cap=cap)

    def largest(self, x: Buffer) -> Buffer:
        return self.each_row(rowwise.row_maxima, self.new(x, 1), x=x.tensor, width=x.width)

    def mean_squares(self, x: Buffer, layer: GroupNorm) -> Buffer:
        out = self.new(x, layer.shared or layer.groups)
        return self.each_row(
            rowwise.mean_squares, out, stride=out.width, first=layer.first, x=x.tensor, groups=layer.groups,
            length=x.width // layer.groups, size=layer.size,
        )  # fmt: skip

    def divide_by_roots(self, x: Buffer, squares: Buffer, layer: GroupNorm) -> Buffer:
        return self.each_row(
            rowwise.divide_by_roots, self.new(x, x.width), x=x.tensor, groups=layer.groups,
            length=x.width // layer.groups, squares=squares.tensor[:, layer.first :], stride=squares.width,
            weight=layer.norm.weight, eps=layer.norm.eps,
        )  # fmt: skip

    def add_norm(self, x: Buffer, residual: Buffer | None, norm: Norm) -> tuple[Buffer, Buffer]:
        out, total = self.new(x, x.width), residual or x
        self.each_row(
            rowwise.add_norm, out, x=x.tensor, residual=total.tensor, adding=residual is not None, width=x.width,
            weight=norm.weight, bias=NO_FLOATS if norm.bias is None else norm.bias, centred=norm.bias is not None,
            eps=norm.eps,
        )  # fmt: skip
        return out, total

    def rotary(self, rope: Rope) -> Buffer:
        positions, width = self.batch.rope_positions, len(rope.axes)
        return self.each_row(
            rowwise.rotary, self.new(self.wrap(positions.T), width), table=rope.table, width=width, axes=rope.axes,
            positions=positions, stride=positions.stride(0),
        )  # fmt: skip

    def store_kv(self, qkv: Buffer, layer: Attention, angles: Buffer | None) -> Buffer:
        backends.store_kv(self, qkv, layer, angles)
        return qkv

    def select_tokens(self, queries: Buffer, weights: Buffer | None, indexer: Attention) -> None:
        self.selection = sparse.record(self, queries, weights, indexer)

    def attend(self, queries: Buffer, layer: Attention) -> Buffer:
        if layer.listed and layer.window:
            self.selection = sparse.with_window(self, queries, layer, self.selection if layer.distant else None)
            layer = replace(layer, window=None, top_k=self.selection.slots.width)
        return super().attend(queries, layer)

    def compress(self, x: Buffer, layer: Compressor) -> Buffer:
        return compress.record(self, x, layer)

    def rotate_pairs(self, x: Buffer, angles: Buffer, heads: int, backwards: bool = False) -> Buffer:
        return self.each_row(
            rowwise.rotate_pairs, self.new(x, x.width), x=x.tensor, heads=heads, dim=x.width // heads,
            angles=angles.tensor, half=angles.width // 2, sign=-1.0 if backwards else 1.0,
        )  # fmt: skip

    def stream_shares(self, logits: Buffer, layer: StreamGates) -> Buffer:
        out = self.new(logits, logits.width)
        return self.each_row(streams.stream_shares, out, logits=logits.tensor, width=logits.width, **vars(layer))

    def mix_streams(self, x: Buffer, shares: Buffer, first: int, inputs: int, outputs: int) -> Buffer:
        return self.each_row(
            streams.mix_streams, self.new(x, x.width // inputs * outputs), x=x.tensor, dim=x.width // inputs,
            inputs=inputs, outputs=outputs, shares=shares.tensor[:, first:], stride=shares.width,
        )  # fmt: skip

    def delta_rule(self, x: Buffer, layer: DeltaRule) -> Buffer:
        return delta.record(self, x, layer)

    def pick(self, x: Buffer) -> Buffer:
        indices = self.batch.logits_indices
        return self.gather(self.new(self.wrap(indices[:, None]), x.width), x, indices, x.width)

    def wrap(self, buffer: Tensor) -> Buffer:
        return Buffer(buffer, self.rows)

    def call(self, function: Callable[..., object], *rows: Buffer) -> None:
        views = [each.live() for each in rows]
        self.recording.call(lambda: function(*(view() for view in views)))

    def all_reduce(self, rows: Buffer) -> Buffer:
        if not (self.peers and self.peers.summing):
            return super().all_reduce(rows)
        first, rank, size = self.peers.summing
        self.launch(
            collective.all_reduce,
            Grid(rows.count),
            rows=rows.tensor,
            width=rows.width,
            first=first,
            rank=rank,
            size=size,
        )
        return rows
