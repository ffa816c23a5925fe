"""Triton's kernels wherever torch would take several passes or read something back from the device, and else torch's.

It shares no operation with the reference kernels, which are its oracle.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels import torch_sampler
from halimede.kernels.formats import format_name, joined, segments
from halimede.kernels.gpu import attention, delta, matmul, rowwise, sampler
from halimede.kernels.gpu.flash import FlashAttention
from halimede.kernels.gpu.interpreter import mend_interpreter
from halimede.kernels.gpu.lora import add_rows, add_term
from halimede.kernels.gpu.packing import DeviceMatrix, to_device
from halimede.kernels.gpu.store import store_kv, store_latent
from halimede.kernels.interface import (
    Attention,
    Batch,
    DeltaRule,
    Experts,
    Linear,
    Matrix,
    Norm,
    Precision,
    Rope,
    Summing,
)
from halimede.kernels.paged import PagedKernels, TorchAttention
from halimede.kernels.sampling import SamplerOutput, SamplingRows


class GpuKernels(PagedKernels):
    """Unless `attn` is torch, a step takes padding rows, and its launches depend only on the batch's two counts."""

    def __init__(self, batch: Batch, precision: Precision, attn: str = "default") -> None:
        super().__init__(batch, precision)
        self.device = batch.token_ids.device
        if self.device.type == "cpu":
            mend_interpreter()
        interpreted = self.device.type == "cpu" and precision.weights == torch.bfloat16  # which it cannot multiply
        self.dtype = torch.float32 if interpreted else precision.weights
        self._sdpa, self._invariant = TorchAttention(), precision.batch_invariant
        own = partial(attention.attend, invariant=self._invariant)
        self._attend: Callable[..., Tensor] = self._sdpa if attn == "torch" else own
        if attn == "flash-attn":
            self._attend = FlashAttention(batch.block_size, precision)
        self.interrupt: Callable[[Callable[..., object], Sequence[Tensor]], None] | None = None  # takes over `call`
        self.piecewise = 0  # while attention is to be a `call`: the most tokens that such a step has
        self._handed: dict[tuple[object, ...], Tensor] = {}  # the rows of such calls, shared by all layers and graphs

    def prepare(self, dense: Linear) -> Matrix:
        return self._adaptable(self.prepare_experts([dense]), [dense.weight])

    def prepare_experts(self, experts: Sequence[Linear]) -> DeviceMatrix:
        first, dtype, prepared = experts[0], self.precision.weights, []
        for parts in zip(*segments([expert.weight for expert in experts], len(experts) > 1, dtype), strict=True):
            prepared.append(weights := to_device(joined(list(parts), dtype), self.device, self.dtype))
            self.weight_bytes += weights.nbytes
            self.formats[format_name(parts[0])] += len(weights.low) * weights.inputs
        biases = [expert.bias for expert in experts if expert.bias is not None]
        bias = self.constant(torch.cat(biases), self.dtype) if biases else None
        return DeviceMatrix(prepared, replace(first, weight=torch.empty(0), bias=bias))

    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Tensor:
        table, lora = self._terms(table)
        rows, (weights,) = ids[: self.batch.num_tokens] - first, table.segments
        held = (rows >= 0) & (rows < len(weights.low))
        found = matmul.lookup(rows * held, weights, self.dtype)
        found = add_rows(found, rows * held, lora, self.adapters_of(found)) if lora else found
        return found.mul_(scale).masked_fill_(~held[:, None], 0)

    def reserve(self, layer: Attention) -> Attention:
        if isinstance(self._attend, FlashAttention):
            self._attend.check(layer)
        return super().reserve(layer)

    def linear_heads(self, x: Tensor, matrices: Matrix, heads: int) -> Tensor:
        matrices, lora = self._terms(matrices)
        y = matmul.by_head(x, matrices, heads, self._invariant)
        return add_term(y, x, lora, self.adapters_of(x)) if lora else y

    def concat(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([x.unflatten(1, (heads, -1)), y.unflatten(1, (heads, -1))], dim=2).flatten(1)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return rowwise.gate(x, logits)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def rotary(self, rope: Rope) -> Tensor:
        positions = self.batch.rope_positions[:, : self.batch.num_tokens]
        if len(positions) == 1:
            return rope.table.index_select(0, positions[0])
        return torch.take_along_dim(rope.table, positions.T.index_select(1, rope.axes).long(), dim=0)

    def pick(self, x: Tensor) -> Tensor:
        rows = self.batch.logits_indices[: self.batch.num_logits]
        self._picked = self.batch.adapters.index_select(0, rows) if self.loras else None
        return x.index_select(0, rows)

    def wrap(self, buffer: Tensor, picked: bool = False) -> Tensor:
        return buffer.narrow(0, 0, min(self.batch.num_logits if picked else self.batch.num_tokens, len(buffer)))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        matrix, lora = self._terms(matrix)
        if len(matrix.segments) == 1 and matrix.segments[0].format is None and not self._invariant:
            y = F.linear(x, matrix.segments[0].low, matrix.dense.bias)
        else:
            y = matmul.matmul(x, matrix, self._invariant)
        return rowwise.activate(add_term(y, x, lora, self.adapters_of(x)) if lora else y, matrix.dense)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, norm)

    def attention(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        cache, q = self.cache_views(layer), self._rows("input", len(qkv), layer.heads, layer.head_dim)
        angles = None if angles is None else angles.contiguous()
        (store_latent if layer.latent else store_kv)(q, qkv, layer, angles, self.batch, *cache)
        if not self.piecewise:
            return self._attend(q, layer, self.batch, *cache).flatten(1).contiguous()
        out = self._rows("output", len(qkv), layer.heads, layer.value_dim)
        self.call(lambda q, out: out.copy_(self._attend(q, layer, self.batch, *cache)), q, out)
        return out.flatten(1)

    def delta_rule(self, x: Tensor, layer: DeltaRule) -> Tensor:
        out = self._rows("output", len(x), layer.shape.value_heads * layer.shape.value_dim)
        run = partial(delta.delta_rule, layer, self.batch, self.cache.view(torch.float32))
        if self.piecewise:
            self.call(run, self._rows("input", *x.shape).copy_(x), out)
        else:
            run(x, out)
        return out

    def _rows(self, use: str, count: int, *shape: int) -> Tensor:
        """New rows, or those that are handed to a `call`."""
        if not self.piecewise:
            return torch.empty(count, *shape, dtype=self.dtype, device=self.device)
        if (key := (use, *shape)) not in self._handed:
            self._handed[key] = torch.zeros(self.piecewise, *shape, dtype=self.dtype, device=self.device)
        return self._handed[key][:count]

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        return matmul.moe(x, router_logits, experts, self._invariant)

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        if self.interrupt:
            self.interrupt(function, rows)
        else:
            function(*rows)

    def all_reduce(self, rows: Tensor, communicator: Summing) -> None:
        communicator.all_reduce(rows)  # not through `call`: a graph holds NCCL's kernels like any others

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def replay() -> Tensor:
            self._sdpa.new_step()
            self._picked = None
            return step()

        return replay

    def sample(self, logits: Tensor, rows: SamplingRows) -> SamplerOutput:
        return torch_sampler.sample(logits, rows, sampler.draw)
